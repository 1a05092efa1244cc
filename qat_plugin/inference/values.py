"""Values on their way between converted layers.

An integer kernel needs its output's grid before it runs, and only the consumer knows that grid. So a value
waits until it is asked: for `codes(grid)` by a quantizer, or for `real()` by an op with no integer kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from qat_plugin.inference import kernels, tables
from qat_plugin.inference.deferred import Deferred
from qat_plugin.inference.kernel_cache import KernelCache
from qat_plugin.inference.kernels.interface import Grid, Shape


class Value(Protocol):
    def codes(self, grid: Grid) -> Deferred:
        """As uint8 codes on `grid`. The caller must not write to them.

        Floats that hold NaN raise NaNError here and now. What is made of codes never holds any.
        """
        ...

    def real(self) -> Tensor: ...


class Real(NamedTuple):
    """Floats, in whatever memory layout the kernels left them."""

    tensor: Tensor

    def codes(self, grid: Grid) -> Deferred:
        return Deferred(kernels.quantize(self.tensor, grid))  # at once, since the floats may be written to

    def real(self) -> Tensor:
        return self.tensor


class Codes(NamedTuple):
    tensor: Deferred
    grid: Grid
    engine: str

    def codes(self, grid: Grid) -> Deferred:
        if grid == self.grid:
            return self.tensor
        own = self.grid
        if grid.scale != own.scale or grid.zero_point != own.zero_point:
            return Deferred(lambda codes: kernels.quantize(kernels.dequantize(codes, own), grid), self.tensor)
        within = grid.low <= own.low and own.high <= grid.high
        return (
            self.tensor if within else Deferred(lambda codes: codes.clamp(grid.low, grid.high), self.tensor)
        )

    def real(self) -> Tensor:
        return kernels.dequantize(self.tensor.get(), self.grid)


class KernelSource(Protocol):
    """What a waiting product needs of its `IntegerOp`."""

    engine: str

    def folds(self, norm: nn.Module, ndim: int, cache: KernelCache) -> bool: ...

    def kernel_for(self, cache: KernelCache, shape: Shape, folded: bool, output: Grid | None) -> Callable: ...


class LayerOutput(NamedTuple):
    """A layer's product, not yet computed, with or without its BatchNorm."""

    op: KernelSource
    cache: KernelCache  # the weight op's, when the layer was called
    input: Deferred
    input_shape: tuple[int, ...]
    folded: bool

    def codes(self, grid: Grid) -> Deferred:
        codes = Deferred(self.op.kernel_for(self.cache, self.input_shape, self.folded, grid), self.input)
        if grid.low == 0 and grid.high == 255:
            return codes
        return Deferred(lambda tensor: tensor.clamp_(grid.low, grid.high), codes)

    def real(self) -> Tensor:
        return self.op.kernel_for(self.cache, self.input_shape, self.folded, None)(self.input.get())


class Sum(NamedTuple):
    a: Codes
    b: Codes

    def codes(self, grid: Grid) -> Deferred:
        (a, a_grid, engine), (b, b_grid, _) = self
        return Deferred(lambda x, y: kernels.add(engine, x, a_grid, y, b_grid, grid), a, b)

    def real(self) -> Tensor:
        return self.a.real().add_(self.b.real())


class Clamped(NamedTuple):
    """Rounding keeps order, so a ReLU is only a narrower range of codes; usually it is the whole range."""

    value: Value
    low: float
    high: float

    def codes(self, grid: Grid) -> Deferred:
        return self.value.codes(_between(self.low, self.high, grid))

    def real(self) -> Tensor:
        return self.value.real().clamp_(self.low, self.high)


class Picked(NamedTuple):
    """Values rearranged or picked from others, which gives the same before or after rounding."""

    values: tuple[Value, ...]
    pick: Callable[[list[Tensor], int], Tensor]  # takes the operands, and what stands for zero among them

    def codes(self, grid: Grid) -> Deferred:
        zero = min(max(grid.zero_point, grid.low), grid.high)
        pick = self.pick
        return Deferred(lambda *codes: pick(list(codes), zero), *[value.codes(grid) for value in self.values])

    def real(self) -> Tensor:
        return self.pick([value.real() for value in self.values], 0)


class Mapped(NamedTuple):
    """An elementwise function of codes, such as SiLU, as the table of its 256 values."""

    tensor: Deferred
    table: Tensor
    engine: str

    def codes(self, grid: Grid) -> Deferred:
        table = tables.on_grid(self.table, grid)
        return Deferred(lambda codes: kernels.look_up(codes, table), self.tensor)

    def real(self) -> Tensor:
        return self.floats().get()

    def floats(self) -> Deferred:
        table = self.table
        return Deferred(lambda codes: kernels.look_up(codes, table), self.tensor)


class Averaged(NamedTuple):
    """The float mean of each channel of some codes: the squeeze of squeeze-and-excite."""

    tensor: Deferred
    engine: str

    @staticmethod
    def of(image: Mapped, shape: Shape) -> "Averaged":
        source, table, engine = image
        return Averaged(Deferred(lambda codes: kernels.average(codes, table).view(shape), source), engine)

    def codes(self, grid: Grid) -> Deferred:
        return Deferred(lambda means: kernels.quantize(means, grid), self.tensor)

    def real(self) -> Tensor:
        return self.tensor.get().clone()


class Gated(NamedTuple):
    """Codes times a float for each image and channel: the excitation of squeeze-and-excite."""

    image: Mapped
    gates: Deferred

    def codes(self, grid: Grid) -> Deferred:
        source, table, _ = self.image
        return Deferred(lambda codes, gates: kernels.gate(codes, table, gates, grid), source, self.gates)

    def real(self) -> Tensor:
        return self.image.real().mul_(self.gates.get())


class Computed(NamedTuple):
    """Floats that are costly to make, and whose shape or dtype is often all that is wanted."""

    real: Callable[[], Tensor]

    def codes(self, grid: Grid) -> Deferred:
        return Deferred(kernels.quantize(self.real(), grid))


def engine_of(value: Value) -> str:
    """The engine of the layers that a waiting value comes from."""
    while isinstance(value, Clamped | Gated | Picked | Sum):
        value = value.values[0] if isinstance(value, Picked) else value[0]
    return value.op.engine if isinstance(value, LayerOutput) else getattr(value, "engine", "auto")


def as_mapped(value: Value | None) -> Mapped | None:
    """`value` as a function of codes, if it is one. The reference engine keeps to torch's float ops."""
    if isinstance(value, Codes) and value.engine != "reference":
        return Mapped(value.tensor, tables.of_grid(value.grid), value.engine)
    if isinstance(value, Clamped) and (inner := as_mapped(value.value)):
        return inner._replace(table=tables.after(torch.clamp, inner.table, value.low, value.high))
    return value if isinstance(value, Mapped) else None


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
