"""Where a quantizer's scale and zero point come from."""

import math
from dataclasses import dataclass

from qat_plugin.config.values import as_number


class _Kind:
    """LightningCLI saves a pure dataclass by its fields alone, and would read `MSE()` back as `MinMax()`."""

    def _take_numbers(self, **examples: float) -> None:
        for key, example in examples.items():
            number = as_number(f"{type(self).__name__}'s {key}", getattr(self, key), example)
            object.__setattr__(self, key, number)


@dataclass(frozen=True)
class MinMax(_Kind):
    """The smallest and largest value: of every training batch so far, or of a weight as it is now."""


@dataclass(frozen=True)
class EMA(_Kind):
    """A moving average of each step's smallest and largest value. On a weight it equals `MinMax`.

    A rare step whose range leaps is left out. `calibrate` averages over groups of samples, in no order.

    Args:
        decay: The share of the old range that each step keeps.
    """

    decay: float = 0.99

    def __post_init__(self) -> None:
        self._take_numbers(decay=0.99)
        if not 0 <= self.decay < 1:
            raise ValueError(f"EMA's decay is {self.decay!r}; give a number from 0 to below 1, such as 0.99.")


@dataclass(frozen=True)
class Percentile(_Kind):
    """The range from the `100 - q`th to the `q`th percentile, averaged over steps.

    Args:
        q: A percentage above 50. A lower one clips more outliers.
    """

    q: float = 99.99

    def __post_init__(self) -> None:
        self._take_numbers(q=99.9)
        if not 50 < self.q <= 100:
            raise ValueError(f"Percentile's q is {self.q!r}; give a percentage above 50, such as 99.9.")


@dataclass(frozen=True)
class MSE(_Kind):
    """The range with the least squared quantization error, averaged over steps."""


@dataclass(frozen=True)
class Dynamic(_Kind):
    """The smallest and largest value of each tensor as it arrives, in deployment too."""


@dataclass(frozen=True)
class Fixed(_Kind):
    """A given scale and zero point, so that a code stands for `(code - zero_point) * scale`.

    Args:
        scale: The distance between two neighbouring integer codes' values.
        zero_point: The code that stands for zero.
    """

    scale: float
    zero_point: int = 0

    def __post_init__(self) -> None:
        self._take_numbers(scale=0.1, zero_point=0)
        if not (math.isfinite(self.scale) and self.scale > 0):
            raise ValueError(f"Fixed's scale is {self.scale!r}; give a finite number above 0.")
        if self.zero_point % 1 != 0:
            raise ValueError(f"Fixed's zero_point is {self.zero_point!r}; give a whole number.")


Observed = MinMax | EMA | Percentile | MSE
Searched = Percentile | MSE  # all whose range is not simply the smallest and largest value


@dataclass(frozen=True)
class Learned(_Kind):
    """A scale that is trained by gradient, with an optimizer of its own. It suits 4 bits and below.

    Args:
        init: What sets it in calibration: `MinMax()`, `EMA()`, `Percentile()` or `MSE()`.
        lr: Its learning rate, as a relative change for each step.
    """

    init: Observed = MSE()
    lr: float = 3e-3

    def __post_init__(self) -> None:
        if not isinstance(self.init, Observed):
            raise TypeError(f"Learned's init is {self.init!r}; give MinMax(), EMA(), Percentile() or MSE().")
        self._take_numbers(lr=0.003)
        if not 0 < self.lr < 1:
            raise ValueError(f"Learned's lr is {self.lr!r}; give a number between 0 and 1, such as 0.003.")


QParams = MinMax | EMA | Percentile | MSE | Dynamic | Fixed | Learned


def observer_of(qparams: QParams) -> QParams:
    """What finds the range, which for a learned scale is only its start."""
    return qparams.init if isinstance(qparams, Learned) else qparams
