"""Finding, freezing and folding BatchNorm, and the int32 bias that it is folded into."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from qat_plugin.model import tree
from qat_plugin.model.sharding import whole

# Half of int32's range, which leaves the other half to the sum of products.
BIAS_LIMIT = 2**30


def is_foldable(module: nn.Module) -> bool:
    """Whether this is a BatchNorm with running statistics, which at most calls its children afterwards."""
    forward = type(module).forward
    stock = forward in (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward) and not module._modules
    timms = getattr(forward, "__qualname__", "") == "BatchNormAct2d.forward" and "timm." in forward.__module__
    return (stock or timms) and module.running_mean is not None


def norm_affine(norm: nn.Module, param_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Return the gain and shift that a BatchNorm applies in eval mode, its weight cast to `param_dtype`."""
    mean, variance, gamma, beta = (
        None if t is None else whole(t).detach().float()
        for t in (getattr(norm, key) for key in ("running_mean", "running_var", "weight", "bias"))
    )
    assert mean is not None and variance is not None
    gain = torch.rsqrt(variance + norm.eps)  # type: ignore[operator]
    gain = gain if gamma is None else gain * gamma.to(param_dtype or gamma.dtype).float()
    return gain, -mean * gain if beta is None else beta - mean * gain


def fold_bias(bias: Tensor | None, gain: Tensor, shift: Tensor) -> Tensor:
    return shift if bias is None else bias.detach().float() * gain + shift


def rounded_bias(
    bias: Tensor | None,
    step: Tensor,
    affine: tuple[Tensor, Tensor] | None,
    holds_gain: bool,
    dtype: torch.dtype,
) -> Tensor | None:
    """Move a layer's bias so that, with BatchNorm's `affine` folded in, it is a whole number of int32 steps.

    `step` is the input's scale times the weight's; `holds_gain` says that the latter has the gain in it.
    """
    if affine is None:
        return None if bias is None else bias + _rounding(bias.detach().float(), step).to(bias.dtype)
    gain, shift = affine
    change = _rounding(fold_bias(bias, gain, shift), step if holds_gain else step * gain.abs())
    change = torch.where(gain == 0, 0, change / gain).to(dtype)
    return change if bias is None else bias + change


def _rounding(bias: Tensor, step: Tensor) -> Tensor:
    steps = bias / step
    # A bias beyond the limit has a step far below float32's precision; so does NaN, from a zero step.
    return torch.where(steps.abs() < BIAS_LIMIT, steps.round() * step - bias, 0)


def find(model: nn.Module) -> dict[str, _BatchNorm]:
    """The BatchNorms that keep running statistics."""
    return {
        name: module
        for name, module in tree.named_modules(model).items()
        if isinstance(module, _BatchNorm) and module.running_mean is not None
    }


@contextmanager
def frozen(norms: Iterable[_BatchNorm]) -> Iterator[None]:
    """For one batch only, so that between batches every module is in the mode that its owner chose."""
    live = [norm for norm in norms if norm.training]
    for norm in live:
        vars(norm)["training"] = False
    try:
        yield
    finally:
        for norm in live:
            vars(norm)["training"] = True
