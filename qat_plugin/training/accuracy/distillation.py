"""Pulling the quantized model's outputs towards those of the float model that it began as."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qat_plugin.training import tree
from qat_plugin.training.calls import Call, aside, main_output

Target = Literal["logits", "outputs"]


def teacher_of(model: nn.Module) -> dict[str, Tensor]:
    """The teacher is only tensors: the model itself runs them, with quantization off."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    return {tree.plain_name(name): tensor.detach().clone() for name, tensor in tensors}


def distillation_loss(
    model: nn.Module, teacher: Mapping[str, Tensor], caught: Sequence[tuple[Call, Any]], target: Target
) -> Tensor | None:
    """Sum the distance to the teacher over the calls whose outputs have a gradient."""
    # Pruning renames a weight.
    names = {
        tensor: tree.plain_name(name)
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
    }
    stand_ins = {
        tensor: teacher.get(name, teacher.get(name.removesuffix("_orig"))) for tensor, name in names.items()
    }
    losses = []
    for call, output in caught:
        if (student := main_output(output)) is None or not student.requires_grad:
            continue
        module = tree.named_modules(model)[call.name]
        own = chain(module.named_parameters(), module.named_buffers())
        tensors = {
            name: old
            for name, tensor in own
            if (old := stand_ins[tensor]) is not None and old.shape == tensor.shape
        }
        with aside(model, quantize=False):
            wanted = main_output(torch.func.functional_call(module, tensors, call.args, call.kwargs))
        assert wanted is not None
        # Masked classes are -inf on both sides, and their difference would be NaN.
        losses.append(_distance(student.float().clamp(min=-1e9), wanted.float().clamp(min=-1e9), target))
    return torch.stack(losses).sum() if losses else None


def _distance(student: Tensor, teacher: Tensor, target: Target) -> Tensor:
    if target == "outputs":
        return F.mse_loss(student, teacher)
    axis = 1 if student.ndim > 3 else -1  # classes of an image's pixels, else of a sample or token
    return (
        F.kl_div(student.log_softmax(axis), teacher.log_softmax(axis), reduction="none", log_target=True)
        .sum(axis)
        .mean()
    )
