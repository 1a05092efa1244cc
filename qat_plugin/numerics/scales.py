"""From a range to a scale and a zero point, and the formats that scales are stored in."""

import torch
from torch import Tensor

from qat_plugin.numerics.arithmetic import float_spacing
from qat_plugin.numerics.formats import Format

MIN_SCALE = 2.0**-60  # A bias is scaled by a product of two scales, which must still be a normal float32.

# Mantissa bits, smallest normal number and largest number.
_GRIDS = {
    "float32": (23, 2.0**-126, torch.finfo(torch.float32).max),
    "float16": (10, 2.0**-14, torch.finfo(torch.float16).max),
    "bfloat16": (7, 2.0**-126, torch.finfo(torch.bfloat16).max),
    "e8m0": (0, 2.0**-126, 2.0**127),
    "e4m3": (3, 2.0**-6, 448.0),
}
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
SCALE_FORMATS = tuple(_GRIDS)


def qparams_from_range(
    low: Tensor, high: Tensor, fmt: Format, *, symmetric: bool, scale_format: str = "float32"
) -> tuple[Tensor, Tensor | None]:
    """The float32 scale and zero point that cover [low, high] and zero, element by element.

    Float formats and symmetric signed ones have no zero point. A symmetric unsigned one puts it at the
    lowest code where the range has no negative part, and mid-range elsewhere.
    """
    low = low.float().nan_to_num().clamp_(max=0)
    high = high.float().nan_to_num().clamp_(min=0)
    if fmt.is_float or (symmetric and fmt.signed):
        return round_scale(torch.maximum(high / fmt.max, low / fmt.min), scale_format), None
    if symmetric:
        middle = (fmt.min + fmt.max + 1) // 2
        two_sided = torch.maximum(high / (fmt.max - middle), low / (fmt.min - middle))
        scale = torch.where(low < 0, two_sided, high / (fmt.max - fmt.min))
        return round_scale(scale, scale_format), torch.where(low < 0, middle, fmt.min).float()
    scale = (high - low) / (fmt.max - fmt.min)
    if scale.ndim == 0:
        # DynamicQuantizeLinear gives an all-zero tensor the scale 1. An all-zero channel or block keeps
        # MIN_SCALE: 1 would coarsen its bias, and its neighbours under a shared tensor scale.
        scale = torch.where(high == low, 1.0, scale)
    scale = round_scale(scale, scale_format)
    return scale, (fmt.min - low / scale).round().clamp(fmt.min, fmt.max)


def round_scale(scale: Tensor, scale_format: str) -> Tensor:
    """The nearest positive scale that `scale_format` holds, as float32. Gradients pass straight through.

    It rounds up, so that a scale which covered a range still does.
    """
    _check(scale_format)
    rounded = scale.detach().float().nan_to_num().clamp_(min=MIN_SCALE)
    if scale_format == "e4m3":
        tensor_scale = _tensor_scale(rounded)
        rounded = _round_up(rounded.clamp_(max=2.0**127) / tensor_scale, "e4m3") * tensor_scale
    elif scale_format != "float32":
        rounded = _round_up(rounded, scale_format)
    return rounded + (scale - scale.detach()).float() if scale.requires_grad else rounded


def encode_scale(scale: Tensor, scale_format: str) -> dict[str, Tensor]:
    """The compact tensors that store a result of `round_scale`."""
    _check(scale_format)
    scale = scale.detach().float().contiguous()
    if scale_format == "e8m0":
        return {"scale": (scale.view(torch.int32) >> 23).to(torch.uint8)}
    if scale_format == "e4m3":
        tensor_scale = _tensor_scale(scale)
        blocks = (scale / tensor_scale).to(torch.float8_e4m3fn)
        return {"scale": blocks.view(torch.uint8), "tensor_scale": tensor_scale}
    return {"scale": scale.to(_DTYPES[scale_format], copy=True)}


def decode_scale(parts: dict[str, Tensor], scale_format: str) -> Tensor:
    """The float32 scale that `encode_scale` was given."""
    _check(scale_format)
    stored, dtype = parts["scale"], _DTYPES.get(scale_format, torch.uint8)
    if stored.dtype != dtype:
        raise ValueError(f"Scales in {scale_format} are stored as {dtype}, but these are {stored.dtype}.")
    if scale_format == "e8m0":
        return stored.view(torch.float8_e8m0fnu).float()
    if scale_format == "e4m3":
        return stored.view(torch.float8_e4m3fn).float() * parts["tensor_scale"]
    return stored.float()


def _round_up(scale: Tensor, scale_format: str) -> Tensor:
    mantissa_bits, smallest_normal, largest = _GRIDS[scale_format]
    step = float_spacing(scale, mantissa_bits, smallest_normal, largest)
    return (scale / step).ceil_().clamp_(min=1).mul_(step).clamp_(max=largest)


def _tensor_scale(scale: Tensor) -> Tensor:
    """NVFP4's second level: the power of two that puts the largest block scale in (128, 256].

    Rounding up cannot leave that interval, so the rounded scales give the same answer. Any subset of
    them gives a smaller power of two or the same, under which they are still exact.
    """
    largest = scale.amax() if scale.numel() else scale.new_ones(())
    return _round_up(largest, "e8m0") / 256


def _check(scale_format: str) -> None:
    if scale_format not in SCALE_FORMATS:
        raise ValueError(f"Unknown scale format {scale_format!r}. Use one of {', '.join(SCALE_FORMATS)}.")
