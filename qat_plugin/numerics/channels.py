"""Finding the channel that an error hurts most. Over a whole tensor, loud channels hide it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

WIPED_DB = 15.0  # under this, a channel is left with two bits or so
_STANDS_OUT_DB = 20.0  # the worst of a thousand like channels is about 15 dB under the whole
_FEWEST = 8  # values in one measurement; fewer can all be near zero by chance
_SILENT, _SILENT_PROBABILITY = 1e-3, 0.02


@dataclass(frozen=True)
class Channel:
    sqnr_db: float
    axis: int
    first: int
    last: int  # neighbours are measured together where each has few values

    def is_lost(self, whole_db: float) -> bool:
        """Whether it is wiped out in a tensor whose own SQNR does not show that."""
        return self.sqnr_db < min(WIPED_DB, whole_db - _STANDS_OUT_DB)

    def __str__(self) -> str:
        which = f"channel {self.first}" if self.first == self.last else f"channels {self.first}-{self.last}"
        return f"{self.sqnr_db:.1f} dB in {which} of axis {self.axis}"


def worst_channel(expected: Tensor, actual: Tensor) -> Channel | None:
    """Look along axis 1 and the last. Channels that are exact, dead, silent or constant are passed over."""
    if not expected.numel():
        return None
    expected, actual = torch.atleast_1d(expected.detach().cpu().double(), actual.detach().cpu().double())
    low, high = (float(end) for end in expected.nan_to_num(0, 0, 0).aminmax())
    # The lowest value is a mask's fill or a ReLU's zero, if there is either, and neither is signal.
    counts = expected.isfinite() & (expected > low + 0.01 * abs(low))
    signal, noise = expected.where(counts, 0), (actual - expected).where(counts, 0)
    terms = counts.double(), signal, signal.square(), noise.square().nan_to_num(math.inf)
    # An unlikely class loses nothing if its probability rounds to zero.
    silent = (
        _SILENT_PROBABILITY * high if low >= 0 and high <= 1 else _SILENT * min(1, float(signal.abs().max()))
    )
    axes = sorted({min(1, expected.ndim - 1), expected.ndim - 1})
    found = (_worst_along(axis, terms, float(silent)) for axis in axes)
    return min(filter(None, found), key=lambda it: it.sqnr_db, default=None)


def _worst_along(axis: int, terms: tuple[Tensor, ...], silent: float) -> Channel | None:
    channels = terms[0].shape[axis]
    each = terms[0].numel() // channels
    width = math.ceil(_FEWEST / each)
    sums = torch.stack(
        [term.reshape(-1, *term.shape[axis:]).transpose(0, 1).flatten(1).sum(1) for term in terms]
    )
    count, total, power, noise = F.pad(sums, (0, -channels % width)).view(len(terms), -1, width).sum(2)
    varies = total.square() < (1 - 1e-4) * power * count  # by 1% of its size
    live = (count >= max(_FEWEST / 2, each * width / 4)) & (power > count * silent**2) & varies & (noise > 0)
    if not live.any():
        return None
    ratio, index = (power / noise).where(live, math.inf).min(0)
    first = int(index) * width
    return Channel(float(10 * ratio.clamp(min=1e-15).log10()), axis, first, min(first + width, channels) - 1)
