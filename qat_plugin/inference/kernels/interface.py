"""What a kernel is given and what it returns."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from qat_plugin.numerics.products import Product

Shape = tuple[int, ...]


class NaNError(ValueError):
    """Floats that were to become codes hold NaN, for which there is no code."""


class Grid(NamedTuple):
    """What uint8 codes mean: `(code - zero_point) * scale`, for codes from `low` to `high`.

    Every static integer activation of 8 bits or fewer travels as uint8; signed codes are shifted up.
    """

    scale: float
    zero_point: int
    low: int = 0
    high: int = 255


@dataclass(frozen=True)
class IntegerProduct:
    """One layer's integer product. Its real value is `(op(x - zero_point, weight) + bias) * step`,
    where `step` is `input.scale * weight_scale`, one for each output channel.
    """

    op: Product
    weight: Tensor  # int8 [out, in / groups, *kernel], with zero point 0
    weight_scale: Tensor  # float32 [out], positive
    bias: Tensor  # int32 [out], at most 2**30 in size
    input: Grid


class Kernel(Protocol):
    """A product with its weight packed for one engine. Safe to call from several threads."""

    @property
    def name(self) -> str:
        """What has run it so far. An input of a new shape may add to that."""
        ...

    @property
    def integer(self) -> bool:
        """Whether all of that multiplies integers, as opposed to floats that hold integers."""
        ...

    def __call__(self, codes: Tensor) -> Tensor:
        """Map batched uint8 codes of any layout to uint8 codes saturated to 0..255, or to float32."""
        ...
