"""Values on their way between converted layers.

An integer kernel needs its output's grid before it runs, and only the consumer knows that grid. So a value
waits until it is asked: for `codes(grid)` by a quantizer, or for `real()` by an op with no integer kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from qat_plugin.inference import engines
from qat_plugin.inference.engines.interface import Grid


class Value(Protocol):
    def codes(self, grid: Grid) -> Tensor:
        """As uint8 codes on `grid`. The caller must not write to them."""
        ...

    def real(self) -> Tensor: ...


class Real(NamedTuple):
    """Floats, in whatever memory layout the kernels left them."""

    tensor: Tensor

    def codes(self, grid: Grid) -> Tensor:
        return engines.quantize(self.tensor, grid)

    def real(self) -> Tensor:
        return self.tensor


class Codes(NamedTuple):
    tensor: Tensor
    grid: Grid
    engine: str

    def codes(self, grid: Grid) -> Tensor:
        if grid == self.grid:
            return self.tensor
        if grid[:2] != self.grid[:2]:
            return engines.quantize(self.real(), grid)
        within = grid.low <= self.grid.low and self.grid.high <= grid.high
        return self.tensor if within else self.tensor.clamp(grid.low, grid.high)

    def real(self) -> Tensor:
        return engines.dequantize(self.tensor, self.grid)


class LayerOutput(NamedTuple):
    """A layer's product, not yet computed, with or without its BatchNorm."""

    unit: Any
    layer: Any
    input: Tensor
    folded: bool

    def codes(self, grid: Grid) -> Tensor:
        return _narrow_(self.unit.multiply(self.layer, self.input, self.folded, grid), grid)

    def real(self) -> Tensor:
        return self.unit.multiply(self.layer, self.input, self.folded, None)


class Sum(NamedTuple):
    a: Codes
    b: Codes

    def codes(self, grid: Grid) -> Tensor:
        a, b = self
        return _narrow_(engines.add(a.engine, a.tensor, a.grid, b.tensor, b.grid, grid), grid)

    def real(self) -> Tensor:
        return self.a.real().add_(self.b.real())


class Clamped(NamedTuple):
    """Rounding keeps order, so a ReLU is only a narrower range of codes; usually it is the whole range."""

    value: Value
    low: float
    high: float

    def codes(self, grid: Grid) -> Tensor:
        return self.value.codes(_between(self.low, self.high, grid))

    def real(self) -> Tensor:
        return self.value.real().clamp_(self.low, self.high)


class Picked(NamedTuple):
    """Values rearranged or picked from others, which gives the same before or after rounding."""

    values: tuple[Value, ...]
    pick: Callable[[list[Tensor], int], Tensor]  # takes the operands, and what stands for zero among them

    def codes(self, grid: Grid) -> Tensor:
        zero = min(max(grid.zero_point, grid.low), grid.high)
        return self.pick([value.codes(grid) for value in self.values], zero)

    def real(self) -> Tensor:
        return self.pick([value.real() for value in self.values], 0)


class Computed(NamedTuple):
    """Floats that are costly to make, and whose shape or dtype is often all that is wanted."""

    real: Callable[[], Tensor]

    def codes(self, grid: Grid) -> Tensor:
        return engines.quantize(self.real(), grid)


def clamp(value: Value, low: float, high: float) -> Value:
    if isinstance(value, Codes):
        grid = value.grid
        top = (grid.high - grid.zero_point) * grid.scale
        if low == 0 and top <= high * (1 + 2**-23):
            grid = _between(0.0, math.inf, grid)
            return Codes(value.codes(grid), grid, value.engine)
    return Clamped(value, low, high)


@functools.lru_cache(maxsize=4096)
def _between(low: float, high: float, grid: Grid) -> Grid:
    """The part of a grid that values from `low` to `high` round to."""
    least, most = grid.low - grid.zero_point, grid.high - grid.zero_point
    first, last = (round(min(max(end / grid.scale, least), most)) + grid.zero_point for end in (low, high))
    return grid._replace(low=first, high=last)


def _narrow_(codes: Tensor, grid: Grid) -> Tensor:
    return codes if grid.low == 0 and grid.high == 255 else codes.clamp_(grid.low, grid.high)
