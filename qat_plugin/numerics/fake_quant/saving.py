"""Having autograd keep codes for backward, instead of the floats that they stand for."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from qat_plugin.numerics.fake_quant.cpu import Compact


def saving_compactly(compute: Callable[[], Tensor], stand_ins: Iterable[tuple[Tensor, Compact]]) -> Tensor:
    """Run `compute`, saving each stand-in where it would save that tensor, or a view of all of it."""
    # By address, since the hooks live as long as the graph, and must not keep the floats alive.
    waiting = {(tensor.data_ptr(), tensor.numel(), tensor.dtype): compact for tensor, compact in stand_ins}
    # Only the innermost hooks run, so those of activation checkpointing or offloading are called from here.
    outer_pack, outer_unpack = outer_hooks() or (Tensor.detach, lambda tensor: tensor)

    def pack(tensor: Tensor) -> tuple[Any, ...]:
        compact = waiting.get((tensor.data_ptr(), tensor.numel(), tensor.dtype))
        if compact is None:
            return outer_pack(tensor), None
        return outer_pack(compact.tensor), (compact.expand, tensor.shape, tensor.stride())

    def unpack(packed: tuple[Any, ...]) -> Tensor:
        tensor, recipe = outer_unpack(packed[0]), packed[1]
        return tensor if recipe is None else recipe[0](tensor).as_strided(*recipe[1:])

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return compute()
    finally:
        waiting.clear()


def outer_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)
