"""Measuring the parts of an activation on their own, to find those that one range for all would erase."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from qat_plugin.numerics.sampling import thin

_ERASING_RATIO = 32  # a part this much narrower than the range has fewer than 8 of 256 codes
_DEAD = 1e-3  # what varies less is no signal; weight decay leaves many such channels
_KEEPS_OPERANDS = ("view", "copy", "max_pool", "clamp", "dropout", "average")


class Span(NamedTuple):
    low: float
    high: float

    @property
    def width(self) -> float:
        """Of the range that covers it, which includes zero."""
        return max(self.high, 0) - min(self.low, 0)

    def within(self, bounds: tuple[float, float] | None) -> "Span":
        return self if bounds is None else Span(*(min(max(end, bounds[0]), bounds[1]) for end in self))

    def erases(self, part: "Span", bits: int = 8) -> bool:
        """Fewer bits are coarse for every part, so they are judged as 8 are."""
        ratio = _ERASING_RATIO * 2 ** max(bits - 8, 0)
        return part.high - part.low > _DEAD and part.width * ratio < self.width

    def __str__(self) -> str:
        return f"{self.low:.3g} to {self.high:.3g}"


class Part(NamedTuple):
    name: str
    span: Span
    minor: bool = False  # so few channels that they may be nearly dead ones
    outliers: float = 1.0  # the share of the tensor that a range must clip to suit this part


class Signal(NamedTuple):
    span: Span
    parts: tuple[Part, ...]  # those that stand apart from the rest of the tensor


def union(spans: Iterable[Span]) -> Span:
    lows, highs = zip(*spans, strict=True)
    return Span(min(lows), max(highs))


class Meter:
    """Measures tensors, and follows concatenations so that it can name their operands."""

    def __init__(self) -> None:
        self._sources = WeakTensorKeyDictionary()  # the last module that each tensor came out of
        self._operands = WeakTensorKeyDictionary()  # the parts that each tensor was concatenated from

    def note_return(self, module: str, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._sources[tensor] = module

    def note_op(self, kind: str, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        source = next((self._sources[tensor] for tensor in tensors if tensor in self._sources), None)
        operands = self._operands.get(tensors[0], ()) if tensors and kind in _KEEPS_OPERANDS else ()
        if kind == "cat":
            operands = tuple(part for place in enumerate(tensors) for part in self._as_operand(*place))
        for output in outputs:
            is_slice = operands and kind == "view" and output.numel() < tensors[0].numel()
            self._sources[output], self._operands[output] = source, () if is_slice else operands

    def measure(self, x: Tensor, channel_axes: Sequence[int]) -> Signal | None:
        if (span := _span(x)) is None:
            return None
        operands, x = self._operands.get(x, ()), x.detach()
        axes = sorted({axis % x.ndim for axis in channel_axes}) if x.ndim > 1 else []
        found = (_beside_mask(x, span), *(_quiet_channels(x, axis, span) for axis in axes))
        return Signal(span, (*operands, *filter(None, found)))

    def _as_operand(self, index: int, x: Tensor) -> tuple[Part, ...]:
        source, span = self._sources.get(x), _span(x)
        name = f"operand {index} of a cat" + (f", from {source!r}" if source else "")
        return (*self._operands.get(x, ()), *([Part(name, span)] if span else []))


def _span(x: Tensor) -> Span | None:
    """None if there are no values to read, or if they overflowed. Only -inf is taken for a mask."""
    unusual = x.is_meta or x.is_nested or x.layout != torch.strided
    if unusual or torch._C._functorch.is_functorch_wrapped_tensor(x) or not x.numel():
        return None
    span = Span(*torch.stack(x.detach().aminmax()).tolist())
    return span if span.high < math.inf else None


def _beside_mask(x: Tensor, whole: Span) -> Part | None:
    """The small values, if all others are huge. A tail, however long, has values in between."""
    extreme = max(whole, key=abs)
    sample = thin(x.flatten(), 2**14).cpu().double()
    small = sample[sample.abs() < abs(extreme) / 4]
    if small.count_nonzero() < 4 or not whole.erases(span := Span(float(small.min()), float(small.max()))):
        return None
    return Part(f"the values beside {extreme:.3g}", span, outliers=1 - len(small) / len(sample))


def _quiet_channels(x: Tensor, axis: int, whole: Span) -> Part | None:
    """The channels below a wide gap in size. Those of a trained layer fade out without one."""
    others = [dim for dim in range(x.ndim) if dim != axis]
    low, high = torch.stack([x.amin(others), x.amax(others)]).cpu().double()
    widths = (high.clamp(min=0) - low.clamp(max=0)).where(high - low > _DEAD, math.nan)
    ordered = widths[~widths.isnan()].sort().values
    below, above = ordered[:-1], ordered[1:]
    gaps = (above > 8 * below) & (above * 2 * _ERASING_RATIO > whole.width)
    edges = below[gaps & (below * _ERASING_RATIO < whole.width)]
    if not len(edges):
        return None
    quiet = (widths <= edges[-1]).nonzero().flatten()
    values = x.index_select(axis, quiet.to(x.device))
    if 4 * values.count_nonzero() < values.numel():  # behind a ReLU, they are small because they seldom fire
        return None
    listed = ", ".join(map(str, quiet[:4].tolist())) + (
        f" and {len(quiet) - 4} more" if quiet[4:].numel() else ""
    )
    span = Span(float(low[quiet].min()), float(high[quiet].max()))
    return Part(f"the channels {listed} on axis {axis}", span, minor=6 * len(quiet) < len(widths))
