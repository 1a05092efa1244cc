"""The search of `MSE`: how far to pull in a range's ends, for the least squared error."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from qat_plugin.config.specs import QuantSpec
from qat_plugin.numerics.fake_quant.api import fake_quantize
from qat_plugin.numerics.formats import Format
from qat_plugin.numerics.scales import qparams_around_zero
from qat_plugin.numerics.signed_scales import SIGNED_FLOAT16
from qat_plugin.numerics.tensor import constant
from qat_plugin.numerics.tiling import Tiling

_RATIOS = tuple(0.9**power for power in range(24))  # 1 down to 0.09, as 2 bits need
# The best ratio is applied as this, which differs from it in its last bits.
_APPLIED = tuple((torch.arange(24, dtype=torch.float32, device="cpu") * math.log(0.9)).exp().tolist())
_SEARCHED_AT_ONCE = 2**22  # values


def least_error(
    rows: Tensor, low: Tensor, high: Tensor, spec: QuantSpec, codes: Format
) -> tuple[Tensor, Tensor]:
    """`rows` has values for each pair of ends. No ratio helps a range with inf or NaN, so that stays."""
    ratios, applied = constant(_RATIOS, rows)[:, None], constant(_APPLIED, rows)
    # The CPU is fastest on what fits its cache, and a GPU with few launches.
    at_once = 1 if rows.is_cpu else max(1, _SEARCHED_AT_ONCE // max(1, rows.numel()))

    def errors(lows: Tensor, highs: Tensor) -> Tensor:
        """All three are [ratio, row]."""
        qparams = qparams_around_zero(lows, highs, codes, spec.symmetric, _scale_format(spec))
        scale, zero_point = qparams[0].flatten(), None if qparams[1] is None else qparams[1].flatten()
        copies = rows.expand(len(lows), -1, -1).flatten(0, 1)
        rounded = fake_quantize(copies, scale, zero_point, codes, Tiling(0))
        return F.mse_loss(rounded, copies, reduction="none").sum(1).view(lows.shape)

    def best(below: Tensor, above: Tensor, moves_above: bool) -> Tensor:
        found = [errors(it * below, it * above if moves_above else above) for it in ratios.split(at_once)]
        return applied[(torch.cat(found) if found[1:] else found[0]).argmin(0)].view_as(low)

    below = low.flatten().clamp(max=0)
    ratio = best(below, high.flatten().clamp(min=0), True)
    high = high * ratio
    if not spec.symmetric:
        # The two tails of an activation such as SiLU have nothing to do with each other.
        ratio = best(below, high.flatten().clamp(min=0), False)
    return low * ratio, high


def _scale_format(spec: QuantSpec) -> str:
    return SIGNED_FLOAT16 if spec.scale_format == SIGNED_FLOAT16 else "float32"
