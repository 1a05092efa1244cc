"""What a Trainer's run asks of BatchNorm: freezing it, agreeing on it, and finding it after a swap."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from qat_plugin.model import tree
from qat_plugin.training.placement import set_output


def find(model: nn.Module) -> dict[str, _BatchNorm]:
    """The BatchNorms that keep running statistics."""
    return {
        name: module
        for name, module in tree.named_modules(model).items()
        if isinstance(module, _BatchNorm) and module.running_mean is not None
    }


def need_reestimating(model: nn.Module) -> bool:
    weights = (op.scheme.weight for *_, op in tree.weight_ops(model))
    return any(spec and spec.codes.bits <= 4 for spec in weights) and bool(find(model))


def freeze(norms: Iterable[_BatchNorm], batch: ExitStack) -> None:
    """For this batch only, so that between batches every module is in the mode that its owner chose."""
    for norm in norms:
        if norm.training:
            vars(norm)["training"] = False
            batch.callback(vars(norm).__setitem__, "training", True)


@torch.no_grad()
def share_statistics(trainer: Trainer) -> None:
    """Give every rank the first one's statistics. FSDP never does, and DDP only before a forward."""
    buffers = [b for norm in find(trainer.lightning_module).values() for b in norm.buffers(recurse=False)]
    if buffers and trainer.world_size > 1:
        torch._foreach_copy_(buffers, trainer.strategy.broadcast([buffer.cpu() for buffer in buffers]))


def follow_swaps(model: nn.Module, before: Mapping[str, _BatchNorm]) -> None:
    """Move folds and quantizers to the modules that `sync_batchnorm` puts in at a fit's start and end."""
    successors: dict[nn.Module, nn.Module] = {
        before[name]: norm for name, norm in find(model).items() if before.get(name, norm) is not norm
    }
    for old, new in successors.items():
        if (attached := tree.attachment(old)) is not None:
            vars(tree.attach(new)).update(vars(attached))
            set_output(new, attached.output)
    for _, _, op in tree.weight_ops(model, with_copies=True):
        op.norm = successors.get(op.norm, op.norm)
