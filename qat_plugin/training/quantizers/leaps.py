"""Keeping a rare leap, such as one bad pixel, out of the ranges of a fit, and following a lasting one.

Each quantizer keeps the ranges of its last steps. Its usual size is their upper quartile, so a change that
shows in more than a quarter of them belongs to the data. Nothing here waits for the device.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qat_plugin.training.quantizers.quantizer import ActivationQuantizer

RECENT_STEPS = 16
LEAP = 4  # times the usual size
_REPORTED = 32  # times the usual size. Training itself makes smaller leaps, mostly in its first steps.
_YOUNG = 64  # steps. An average over so few may still be ruled by a leap in its first ones.
_WINDOW_VALUES = 2**12  # the extremes of fewer values would clip more than 8 bits lose


def window_for(values: int) -> int:
    """Return how many steps of so many values must be taken together for their extremes to mean much."""
    return min(RECENT_STEPS, math.ceil(_WINDOW_VALUES / values)) if values else 1


def recent_of(quantizer: ActivationQuantizer) -> Tensor:
    """Return the last steps' ranges, [steps, 2, *channels], oldest first. Zeros stand for no step."""
    if quantizer.recent is None:
        with torch.inference_mode(False):
            quantizer.recent = quantizer.range.new_zeros(RECENT_STEPS, *quantizer.range.shape)
    return quantizer.recent


def screen(group: Sequence[ActivationQuantizer]) -> None:
    """Rewrite what quantizers of one spec and shape have seen in a step, before it is merged.

    A leap becomes -inf, as if nothing had been seen, or inf, which is also reported. Any other step becomes
    the widest range within the quantizer's window. Where the kept range is far from the usual size,
    its average starts anew.
    """
    seen = torch.stack([it.seen for it in group])
    kept = torch.stack([it.range for it in group])
    count = torch.stack([it.count for it in group])
    recent = torch.stack([recent_of(it) for it in group])

    size = seen.flatten(1).amax(1)
    usable = (size > 0) & (size < math.inf)
    with_this_step = torch.cat([recent[:, 1:], seen[:, None]], 1)
    recent = with_this_step.where(_spread(usable, recent), recent)

    sizes = recent.flatten(2).amax(2)
    larger = ((sizes > 0).sum(1, keepdim=True) + 2) // 4  # how many steps lie above the upper quartile
    usual = sizes.sort(1, descending=True).values.gather(1, larger)
    ordinary = sizes <= LEAP * usual
    merges = usable & ordinary[:, -1]

    last_steps = sizes.new_ones(RECENT_STEPS, RECENT_STEPS).triu()  # row -n marks the last n
    counted = ordinary * torch.stack([last_steps[-it.window] for it in group])
    widest = (recent * _spread(counted, recent)).amax(1)
    leap = torch.where(size > _REPORTED * usual[:, 0], math.inf, -math.inf)
    skipped = leap.where(usable, size)
    seen = widest.where(_spread(merges, seen), _spread(skipped, seen))

    ratio = kept.flatten(1).amax(1) / usual[:, 0]
    is_far = (ratio < 1 / LEAP) | ((ratio > LEAP) & (count < _YOUNG))
    count = count.masked_fill(merges & is_far, 0)

    olds = [tensor for it in group for tensor in (it.seen, it.count, recent_of(it))]
    news = [row for rows in zip(seen, count, recent, strict=True) for row in rows]
    torch._foreach_copy_(olds, news)


def _spread(flags: Tensor, like: Tensor) -> Tensor:
    """Give `flags` trailing axes, so that it broadcasts along the leading ones of `like`."""
    return flags.view(*flags.shape, *[1] * (like.ndim - flags.ndim))
