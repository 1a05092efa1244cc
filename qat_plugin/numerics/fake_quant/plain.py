"""Quantize and dequantize in one differentiable step: the hot path of training.

With `v = x / scale`, and `steps` the code less the zero point, the value is `steps * scale`. Its gradients:

    with respect to    v rounds into the range    v clips
    x                  1                          0
    scale              steps - v                  steps     (LSQ, Esser et al., arXiv 1902.08153)
    zero point         0                          -scale    (LSQ+, Bhalgat et al., arXiv 2004.09576)

The cost is passes over memory, so each function allocates as little as it can and then works in place.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qat_plugin.numerics.arithmetic import bound_, cast_qparams, divide, round_to_codes_, working_dtype
from qat_plugin.numerics.formats import Format
from qat_plugin.numerics.interception import is_plain, is_transformed
from qat_plugin.numerics.tiling import Tiling

# Passes its first argument where the second lies strictly between two numbers, in one vectorized pass.
_gate = torch.ops.aten.hardtanh_backward


def fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    fmt: Format,
    tiling: Tiling,
    *,
    clips: bool = True,
    saturate: bool = True,
) -> Tensor:
    """`dequantize(quantize(x))` in the dtype and layout of `x`, except that a zero may be -0.0.

    `clips=False` promises that the range covers `x`. The gradient then passes unmasked and nothing is saved.
    """
    tiles, scale, zero_point = tiling.align(x, *cast_qparams(scale, zero_point, working_dtype(x)))
    learned = scale.requires_grad or (zero_point is not None and zero_point.requires_grad)
    if is_transformed():
        y = _composed(tiles, scale, zero_point, fmt, saturate, clips)
    elif not torch.is_grad_enabled() or not (learned or x.requires_grad):
        y = _value(tiles, scale, zero_point, fmt, saturate)
    elif learned:
        y = _Learned.apply(tiles, scale, zero_point, fmt, saturate)
    elif not clips:
        y = _Unmasked.apply(tiles, scale, zero_point, fmt, saturate)
    elif _has_host_limits(scale, fmt) and x.dtype == scale.dtype and _is_kept_anyway(x):
        y = _MaskedByInput.apply(tiles, scale, zero_point, fmt, saturate)
    else:
        y = _Masked.apply(tiles, scale, zero_point, fmt, saturate)
    return y if tiles is x else y.reshape(x.shape)


def value_and_slopes(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, saturate: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The value and the three rows of the table above for each element, by ops that any transform takes."""
    scale = scale.detach()
    shift = torch.zeros_like(scale) if zero_point is None else zero_point.detach()
    quotient = x.detach().to(scale.dtype) / scale
    codes = round_to_codes_(quotient + shift, None, fmt) if fmt.is_float else quotient.round() + shift
    bounded = codes.clamp(fmt.min, fmt.max)
    inside, steps = codes == bounded, bounded - shift
    value = (steps if saturate else bound_(codes.clone(), fmt, saturate) - shift) * scale
    return value, inside, torch.where(inside, steps - quotient, steps), torch.where(inside, 0.0, -scale)


def _composed(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, saturate: bool, clips: bool
) -> Tensor:
    """Each gradient comes from a term that is zero. A trace is checked without grad, and must not differ."""
    value, inside, by_scale, by_zero_point = value_and_slopes(x, scale, zero_point, fmt, saturate)
    passed = torch.where(inside if clips else x.isfinite(), x, 0.0)
    value = value + (passed - passed.detach())
    for qparam, slope in ((scale, by_scale), (zero_point, by_zero_point)):
        if qparam is not None:
            value = value + slope * (qparam - qparam.detach())
    return value.to(x.dtype)


class _Unmasked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, saturate: bool
    ) -> Tensor:
        return _value(x, scale, zero_point, fmt, saturate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None


class _Masked(torch.autograd.Function):
    """Saves one byte an element."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, saturate: bool
    ) -> Tensor:
        steps, inside = _steps_and_mask(divide(x, scale), scale, zero_point, fmt, saturate)
        ctx.save_for_backward(inside.to(torch.int8))  # On CPU, bool and uint8 convert several times slower.
        return _rescale_(steps, scale, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inside,) = ctx.saved_tensors
        return _times_(inside.to(grad.dtype), grad), None, None, None, None


class _MaskedByInput(torch.autograd.Function):
    """Saves `x` and the two inputs at which clipping starts, so that no mask is ever built."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, saturate: bool
    ) -> Tensor:
        ctx.save_for_backward(x)
        low, high = _host_limits(zero_point, fmt)
        ctx.window = -_first_above(-low, scale), _first_above(high, scale)
        return _value(x, scale, zero_point, fmt, saturate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        return _gate(grad, x, *ctx.window), None, None, None, None


class _Learned(torch.autograd.Function):
    """Saves `x` and rounds it again in backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, saturate: bool
    ) -> Tensor:
        ctx.save_for_backward(x, scale, zero_point)
        ctx.fmt = fmt
        return _value(x, scale, zero_point, fmt, saturate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Detached so that a gradient penalty can differentiate the result, which is linear in `grad`.
        x, scale, zero_point = ctx.saved_tensors
        x, scale = x.detach(), scale.detach()
        zero_point = None if zero_point is None else zero_point.detach()
        grad = grad.to(scale.dtype)
        quotient = divide(x, scale)
        if _has_host_limits(scale, ctx.fmt):
            low, high = _host_limits(zero_point, ctx.fmt)
            steps = quotient.round()
            # A second derivative needs `steps` as it is now; it is overwritten below.
            grad_x = _gate(grad, steps.clone() if grad.requires_grad else steps, low - 0.5, high + 0.5)
            _gate(quotient, steps, low - 0.5, high + 0.5, grad_input=quotient)
            slope = steps.clamp_(low, high).sub_(quotient)
        else:
            steps, inside = _steps_and_mask(quotient.clone(), scale, zero_point, ctx.fmt, True)
            slope = steps.sub_(quotient.nan_to_num_().mul_(inside))  # A clipped infinity must not give NaN.
            grad_x = _times_(inside, grad)
        grad_scale = _times_(slope, grad).sum_to_size(scale.shape)
        del quotient, steps, slope  # Lets the allocator reuse their memory below.
        grad_zero_point = None
        if ctx.needs_input_grad[2]:
            grad_zero_point = (grad_x - grad).sum_to_size(scale.shape) * scale
        return grad_x.to(x.dtype), grad_scale, grad_zero_point, None, None


def _value(x: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, saturate: bool) -> Tensor:
    steps = divide(x, scale)
    if _has_host_limits(scale, fmt):
        steps.round_().clamp_(*_host_limits(zero_point, fmt))
    else:
        bound_(round_to_codes_(steps, zero_point, fmt), fmt, saturate)
        if zero_point is not None:
            steps.sub_(zero_point)
    return _rescale_(steps, scale, x.dtype)


def _steps_and_mask(
    quotient: Tensor, scale: Tensor, zero_point: Tensor | None, fmt: Format, saturate: bool
) -> tuple[Tensor, Tensor]:
    """The codes less the zero point, and a float mask, 1 inside the range, that overwrites `quotient`."""
    if _has_host_limits(scale, fmt):
        steps = quotient.round_().clamp(*_host_limits(zero_point, fmt))
        return steps, quotient.eq_(steps)
    codes = round_to_codes_(quotient, zero_point, fmt)
    steps = codes.clamp(fmt.min, fmt.max) if saturate else bound_(codes.clone(), fmt, saturate)
    inside = codes.eq_(steps)
    return steps if zero_point is None else steps.sub_(zero_point), inside


def _rescale_(steps: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    # Dynamo can lose the gradient of a Function whose output is also one of its intermediate values.
    return steps.mul_(scale).to(dtype, copy=torch.compiler.is_compiling())


def _times_(own: Tensor, grad: Tensor) -> Tensor:
    """In place, unless `grad` is a whole batch of gradients, as in a vectorized Jacobian."""
    functorch = torch._C._functorch
    if torch.compiler.is_compiling():
        return own * grad
    batched = functorch.is_batchedtensor(grad) or functorch.is_legacy_batchedtensor(grad)
    return own * grad if batched else own.mul_(grad)


def _has_host_limits(scale: Tensor, fmt: Format) -> bool:
    """Whether this is one integer grid whose qparams can be read with no wait for a device."""
    return not fmt.is_float and not scale.ndim and is_plain(scale) and 1e-30 < scale.item() < 1e30


def _host_limits(zero_point: Tensor | None, fmt: Format) -> tuple[float, float]:
    """Shifting the limits saves the two passes that add the zero point and take it off again."""
    offset = 0 if zero_point is None else zero_point.item()
    return fmt.min - offset, fmt.max - offset


def _is_kept_anyway(x: Tensor) -> bool:
    """Whether saving `x` costs no memory: ReLU keeps its own output for backward."""
    return x.grad_fn is None or x.grad_fn.name() == "ReluBackward0"


def _first_above(steps: float, scale: Tensor) -> float:
    """The smallest input that rounds to more than `steps`: within a few floats of the tie above it."""
    number = np.float64 if scale.dtype == torch.float64 else np.float32
    divisor = number(scale.item())
    x = number(steps + 0.5) * divisor
    candidates = x + np.arange(-8, 9, dtype=number) * (np.spacing(abs(x)) / 2)
    return float(candidates[np.rint(candidates / divisor) > steps].min(initial=math.inf))
