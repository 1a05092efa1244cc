"""Having autograd keep codes for backward, instead of the floats that they stand for."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat_plugin.numerics.fake_quant import api, plain
from qat_plugin.numerics.fake_quant.backend import Compact, Qparams, Wants
from qat_plugin.numerics.formats import Format
from qat_plugin.numerics.tiling import Tiling


def rounded_again(x: Tensor, qparams: Qparams, fmt: Format, tiling: Tiling) -> Compact | None:
    """Stand in for a value by the input that it came from, if rounding that takes only one pass."""
    if api.choose(x, qparams, fmt, tiling, Wants()) is plain:
        return None
    version, original = x._version, weakref.ref(x)

    def expand(saved: Tensor) -> Tensor:
        if (current := original()) is not None and current._version != version:
            raise RuntimeError(
                "A weight that backward needs was changed in place after forward, as by an optimizer's step."
            )
        with torch.no_grad():
            return api.run(saved, qparams, fmt, tiling, Wants()).value

    return Compact(x, expand)


def saving_compactly(compute: Callable[[], Tensor], *stand_ins: tuple[Tensor, Compact | None]) -> Tensor:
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
