"""Fake-quant in one pass, for the commonest case: float32 on the CPU, and integer codes.

Values and gradients are those of `plain.py`, which takes every other case.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat_plugin.numerics.fake_quant import plain
from qat_plugin.numerics.formats import Format
from qat_plugin.numerics.interception import is_plain
from qat_plugin.numerics.native import library
from qat_plugin.numerics.scales import MIN_SCALE
from qat_plugin.numerics.tiling import WHOLE, Tiling

_CHUNK = 2048  # as in native.h


class Compact(NamedTuple):
    """A smaller tensor from which a fake-quantized one can be made again."""

    tensor: Tensor
    expand: Callable[[Tensor], Tensor]


class Fused(NamedTuple):
    result: Tensor
    codes: Compact | None = None
    ends: tuple[float, float] | None = None  # the input's extremes, widened to hold zero


class _Scratch(threading.local):
    """Memory for floats that one op reads and nothing keeps. Fresh pages cost more than a pass over them."""

    def __init__(self) -> None:
        self._storage = torch.UntypedStorage(0, device="cpu")

    def like(self, x: Tensor) -> Tensor:
        if self._storage.nbytes() < 4 * x.numel():
            self._storage = torch.UntypedStorage(4 * x.numel(), device="cpu")
        return x.new_empty(0, dtype=torch.float32).set_(self._storage, 0, x.shape, x.stride())


_scratch = _Scratch()


def row_width(x: Tensor, fmt: Format, tiling: Tiling) -> int:
    """How many neighbours in memory share a scale, or 0 if the kernels cannot take `x`."""
    if fmt.is_float or not _are_plain_floats(x):
        return 0
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    contiguous = x.is_contiguous()
    dense = contiguous or (x.ndim in formats and x.is_contiguous(memory_format=formats[x.ndim]))
    if not dense or not x.numel() or library() is None:
        return 0
    if tiling.axis is None:
        return x.numel()
    if tiling.block_size is None:
        return x.numel() // len(x) if tiling.axis % x.ndim == 0 else 0
    width = x.shape[-1] if tiling.block_size == WHOLE else tiling.block_size
    return width if contiguous and tiling.axis % x.ndim == x.ndim - 1 and x.shape[-1] % width == 0 else 0


def fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    fmt: Format,
    width: int,
    *,
    with_codes: bool = False,
    with_ends: bool = False,
    private: bool = False,
) -> Fused:
    """With one scale, the same pass can also give one-byte codes and the input's extremes.

    `private` promises that one product reads the result at once, and saves the codes in its place. The result
    then lasts until the next call only, and its gradient is overwritten.
    """
    if scale.ndim and scale.numel() * width != x.numel():
        raise ValueError(
            f"A tensor of shape {tuple(x.shape)} needs {x.numel() // width} scales, but its quantizer has "
            f"{scale.numel()}. Give a layer its final shape before prepare, and inputs of that width."
        )
    if not _are_plain_floats(scale, zero_point):
        return Fused(plain.fake_quantize(x, scale, zero_point, fmt, _tiling(x, scale, width)))
    if scale.ndim:
        scale, zero_point = scale.contiguous(), None if zero_point is None else zero_point.contiguous()
        y = torch.empty_like(x)
        _run("rows_forward", x, y, scale, zero_point, x.numel(), width, fmt.min, fmt.max)
        return Fused(_FromInput.apply(x, scale, zero_point, fmt, width, [y]))
    step, shift = scale.item(), 0 if zero_point is None else zero_point.item()
    low, high, count = fmt.min - shift, fmt.max - shift, x.numel()
    learned = torch.is_grad_enabled() and (scale.requires_grad or getattr(zero_point, "requires_grad", False))
    masked = torch.is_grad_enabled() and x.requires_grad and not learned
    private = private and not torch._C._len_torch_function_stack()  # a mode sees it too, and may keep it
    ends = (ctypes.c_float * 2)() if with_ends else None
    codes = torch.empty_like(x, dtype=torch.uint8) if with_codes and fmt.bits <= 8 else None
    y = _scratch.like(x) if private and codes is not None else torch.empty_like(x)
    mask = x.new_empty(math.ceil(count / _CHUNK) * _CHUNK // 8, dtype=torch.uint8) if masked else None
    _run("tensor_forward", x, y, codes, mask, ends, count, step, low, high)
    if learned:
        y = _FromInput.apply(x, scale, zero_point, fmt, _CHUNK, [y])
    elif masked:
        y = _FromMask.apply(x, mask, private, [y])

    def expand(codes: Tensor) -> Tensor:
        if not is_plain(codes):
            return (codes.float() + low) * step
        # A second backward pass would keep these values.
        values = (
            torch.empty_like(codes, dtype=torch.float32) if torch.is_grad_enabled() else _scratch.like(codes)
        )
        _run("tensor_decode", codes, values, count, step, low)
        return values

    return Fused(y, None if codes is None else Compact(codes, expand), (ends[0], ends[1]) if ends else None)


def fake_quantize_min_max(
    x: Tensor, fmt: Format, tiling: Tiling, width: int, *, symmetric: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the result, scale and zero point, each row's taken from its own range, so that none clips."""
    y, scale = torch.empty_like(x), x.new_empty(tiling.scale_shape(x.shape))
    zero_point = None if symmetric else torch.empty_like(scale)
    _run("rows_min_max", x, y, scale, zero_point, x.numel(), width, fmt.min, fmt.max, MIN_SCALE)
    return _Unmasked.apply(x, [y]), scale, zero_point


def from_input(x: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, width: int) -> Compact:
    """Stand in for a result by the input that it came from, with a scale for each row."""
    version, original = x._version, weakref.ref(x)

    def expand(saved: Tensor) -> Tensor:
        if (current := original()) is not None and current._version != version:
            raise RuntimeError(
                "A weight that backward needs was changed in place after forward, as by an optimizer's step."
            )
        with torch.no_grad():
            return fake_quantize(saved, scale, zero_point, fmt, width).result

    return Compact(x, expand)


# Each Function only gives a gradient to a result that is already there. It comes in a list, where autograd
# does not take it for an input.


class _Unmasked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _FromMask(torch.autograd.Function):
    """Saves one bit an element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, private: bool, result: list[Tensor]) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.strides, ctx.private = result[0].stride(), private
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (mask,) = ctx.saved_tensors
        # A gradient penalty differentiates this step too.
        if torch.is_grad_enabled() or not _are_plain_floats(grad):
            bits = mask.view(-1, 1, _CHUNK // 8) >> torch.arange(8, dtype=mask.dtype, device="cpu")[:, None]
            return grad * (bits & 1).as_strided(grad.shape, ctx.strides), None, None, None
        upstream = _laid_out(grad, ctx.strides)
        # Fresh memory costs more than the pass itself.
        ours = ctx.private or upstream is not grad
        gated = upstream if ours else grad.new_empty_strided(grad.shape, ctx.strides)
        _run("tensor_backward", upstream, mask, gated, grad.numel())
        return gated, None, None, None


class _FromInput(torch.autograd.Function):
    """Saves `x`, which for a weight costs nothing, and rounds it again in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        zero_point: Tensor | None,
        fmt: Format,
        width: int,
        result: list[Tensor],
    ) -> Tensor:
        ctx.save_for_backward(x, scale, zero_point)
        ctx.fmt, ctx.width, ctx.strides = fmt, width, result[0].stride()
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, zero_point = ctx.saved_tensors
        if torch.is_grad_enabled() or not _are_plain_floats(grad, x, scale, zero_point):
            aligned = _tiling(x, scale, ctx.width).align(x, scale, zero_point)
            _, *slopes = plain.value_and_slopes(*aligned, ctx.fmt)
            grad_x, *shares = (grad * slope.reshape(grad.shape) for slope in slopes)
            grad_scale, grad_zero_point = (
                share.reshape(*scale.shape, -1).sum(-1).to(scale.dtype) for share in shares
            )
        else:
            x, upstream, count = _laid_out(x, ctx.strides), _laid_out(grad, ctx.strides), grad.numel()
            grad_x = grad.new_empty_strided(grad.shape, ctx.strides)
            sums = grad.new_empty(2, math.ceil(count / ctx.width))
            tensors = (x, upstream, grad_x, scale, zero_point, *sums)
            _run("rows_backward", *tensors, count, ctx.width, scale.ndim == 0, ctx.fmt.min, ctx.fmt.max)
            grad_scale, grad_zero_point = sums.view(2, *scale.shape) if scale.ndim else sums.sum(1)
        return grad_x, grad_scale, None if zero_point is None else grad_zero_point, None, None, None


def _are_plain_floats(*tensors: Tensor | None) -> bool:
    """A gradient may fail this too: it may be a batch of them, or zeros that have no memory."""
    return all(it is None or (is_plain(it) and it.dtype == torch.float32) for it in tensors)


def _tiling(x: Tensor, scale: Tensor, width: int) -> Tiling:
    """The tiling that `row_width` gave this width for."""
    if not scale.ndim:
        return Tiling()
    return Tiling(-1, width) if scale.ndim == x.ndim else Tiling(0)


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    same = all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))
    return tensor if same else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())


def _run(name: str, *args: Any) -> None:
    pointers = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
    getattr(library(), name)(*pointers, torch.get_num_threads())
