"""The strategies that work, and the little that ranks must exchange."""

from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from qat_plugin.training.quantizers.ranges import Reduce

_SUPPORTED = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
# These derive from supported ones, but flatten parameters or trace the step.
_REFUSED = {"DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"}


def strategy_names(trainer: Trainer) -> set[str]:
    """By name, since `lightning` and `pytorch_lightning` each have their own classes."""
    return {cls.__name__ for cls in type(trainer.strategy).__mro__}


def check_strategy(trainer: Trainer) -> None:
    names, name = strategy_names(trainer), type(trainer.strategy).__name__
    if names & _REFUSED or not names & _SUPPORTED:
        raise ValueError(
            f"QATCallback cannot keep its scales right under {name}. Use one device, DDP, or "
            "ModelParallelStrategy with fully_shard (FSDP2)."
        )


def check_layers(trainer: Trainer) -> None:
    """Refuse tensor parallelism, which shows in the hooks that it puts on the layers that it splits."""
    for name, module in trainer.lightning_module.named_modules():
        origins = (getattr(hook, "__module__", None) or "" for hook in module._forward_hooks.values())
        if any(origin.startswith("torch.distributed.tensor") for origin in origins):
            raise ValueError(
                f"QATCallback cannot work with tensor parallelism, and {type(trainer.strategy).__name__} "
                f"splits {name!r} that way. Set tensor_parallel_size=1, and shard with fully_shard (FSDP2)."
            )


def reducer(trainer: Trainer, op: str) -> Reduce | None:
    return partial(dist.all_reduce, op=getattr(dist.ReduceOp, op)) if trainer.world_size > 1 else None


def gather(trainer: Trainer, item: Any) -> list[Any]:
    items = [item] * trainer.world_size
    if trainer.world_size > 1:
        dist.all_gather_object(items, item)
    return items
