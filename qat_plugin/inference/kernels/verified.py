"""Holds a backend against exact arithmetic on this CPU, at each input shape, before trusting it there."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from qat_plugin.inference.kernels.interface import Grid, IntegerProduct, Kernel, Shape
from qat_plugin.inference.kernels.reference import ReferenceKernel, largest_sums, multipliers
from qat_plugin.numerics.products import Linear

# A probe repeats after this many images, rows or strides. Backends work in blocks of even sizes.
_PERIOD = 3
# A backend has a kernel for each of the smallest row counts, and works through more rows in blocks.
_FEW_ROWS = 16
_MOST_SHAPES = 4096


class Verified:
    """A matrix product or a 2-d or 3-d convolution, on the first candidate that is right for each shape.

    Candidates are packed when first needed. After the last comes the reference, whose name gives the
    `reasons` for there being no more. Inputs must be no smaller than the kernel's reach.
    """

    def __init__(
        self,
        product: IntegerProduct,
        output: Grid | None,
        shape: Shape,
        candidates: Sequence[Callable[[], Kernel]],
        reasons: Sequence[str],
    ) -> None:
        self._product, self._output, self._reasons = product, output, reasons
        self._candidates, self._probes = [cache(pack) for pack in candidates], _Probes(product, output)
        self._chosen: dict[tuple[Shape, int], Kernel] = {}
        self._used: dict[str, Kernel] = {}
        # `shape` may be a guess, so a long product waits for the input that really has it.
        if product.weight.numel() * shape[0] * math.prod(shape[2:]) < 2**30 or not candidates:
            self._choose(shape, warn=False)

    @property
    def name(self) -> str:
        return ", ".join(self._used) or self._candidates[0]().name

    @property
    def integer(self) -> bool:
        return all(kernel.integer for kernel in list(self._used.values()))

    def __call__(self, codes: Tensor) -> Tensor:
        return (self._chosen.get(_key(codes.shape)) or self._choose(tuple(codes.shape), warn=True))(codes)

    def _choose(self, shape: Shape, warn: bool) -> Kernel:
        faults: list[str] = []
        for pack in self._candidates:
            try:
                kernel = pack()
            except RuntimeError:  # as when oneDNN finds no implementation
                faults.append("a backend cannot pack it on this CPU")
                continue
            if self._probes.passes(kernel, shape):
                name = f"{kernel.name} ({'; '.join(faults)})" if faults else kernel.name
                break
            faults.append(f"{kernel.name} is wrong on this CPU")
        else:
            name = f"float ({'; '.join(dict.fromkeys([*faults, *self._reasons]))})"
            kernel = self._used.get(name) or ReferenceKernel(self._product, self._output)
        if len(self._chosen) >= _MOST_SHAPES:
            self._chosen.clear()
        is_new = name not in self._used
        self._chosen[_key(shape)] = self._used[name] = kernel
        if warn and faults and is_new:
            weight = tuple(self._product.weight.shape)
            warnings.warn(f"A weight of shape {weight} runs as {name} on inputs of {shape}.", stacklevel=2)
        return kernel


def _key(shape: Shape) -> tuple[Shape, int]:
    """What a verdict holds for. A language model's rows differ at every call, so many count as one."""
    if len(shape) == 2 and shape[0] > _FEW_ROWS:
        shape = (1 << (shape[0] - 1).bit_length(), shape[1])
    return shape, torch.get_num_threads()  # backends divide the work by it


class _Probes:
    """Random inputs of any shape with their exact results.

    A probe repeats along the batch and the image, and so does its result away from the borders. So a
    small input gives the exact value of every output, however large the shape.
    """

    def __init__(self, product: IntegerProduct, output: Grid | None) -> None:
        self._product, self._output, op = product, output, product.op
        geometry = () if isinstance(op, Linear) else (op.stride, op.padding, op.dilation)
        self._axes = list(zip(product.weight.shape[2:], *geometry, strict=True))
        self._groups = 1 if isinstance(op, Linear) else op.groups
        self._last: tuple[Shape, list[tuple[Tensor, Tensor]]] = ((), [])
        if output is None:
            # Float32 rounds the sum, the bias and their scale, by 2**-24 each time, and underflows.
            largest = (largest_sums(product) + product.bias.abs()) * multipliers(product, None)
            self._tolerance = (largest * 2**-20 + 1e-30).float()

    def passes(self, kernel: Kernel, shape: Shape) -> bool:
        device, output_shape = self._product.weight.device, self._output_shape(shape)
        images = torch.arange(shape[0], device=device) % _PERIOD
        # A matrix always gets a whole period, so that one pass over its weight serves every row count.
        small, inputs, outputs = [min(shape[0], _PERIOD) if self._axes else _PERIOD], [images], [images]
        for size, length, (_, step, pad, _) in zip(shape[2:], output_shape[2:], self._axes, strict=True):
            border = math.ceil(pad / step)
            dropped = max(0, (length - 2 * border) // _PERIOD - 1)
            small.append(size - dropped * _PERIOD * step)
            places = torch.arange(length, device=device)
            inputs.append(torch.arange(size, device=device) % (_PERIOD * step))
            outputs.append(places - ((places - border) // _PERIOD).clamp(0, dropped) * _PERIOD)
        sizes, samples = self._last
        if sizes != tuple(small):
            _, samples = self._last = tuple(small), list(self._samples(small))
        for tile, y in samples:
            x = _spread(tile, inputs).movedim(-1, 1)
            try:
                got = kernel(x)
            except RuntimeError:
                return False
            if got.shape != output_shape or not self._close(got.movedim(1, -1), _spread(y, outputs)):
                return False
        return True

    def _output_shape(self, shape: Shape) -> Shape:
        return self._product.op.output_shape(shape, tuple(self._product.weight.shape))

    def _close(self, got: Tensor, expected: Tensor) -> bool:
        if self._output is None:
            return bool((expected.sub_(got).abs_() <= self._tolerance).all())
        return int(torch.maximum(got, expected).sub_(torch.minimum(got, expected)).max()) <= 1

    def _samples(self, sizes: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """One period of codes, and the result of repeating it to `sizes`, both channels-last.

        While most results saturate and so hide faults, another follows with codes nearer the zero point.
        """
        product, device = self._product, self._product.weight.device
        periods = [_PERIOD, *(_PERIOD * step for _, step, _, _ in self._axes)]
        places = [torch.arange(n, device=device) % p for n, p in zip(sizes, periods, strict=True)]
        shape, zero_point = (*periods, product.weight.shape[1] * self._groups), product.input.zero_point
        generator = torch.Generator().manual_seed(0)
        for spread in (255, 32, 4):
            low, high = max(0, zero_point - spread), min(255, zero_point + spread)
            tile = torch.randint(low, high + 1, shape, dtype=torch.uint8, device=device, generator=generator)
            y = self._sums(_spread(tile, places)).mul_(multipliers(product, self._output))
            if self._output is None:
                yield tile, y.float()
                return
            y = y.round_().add_(self._output.zero_point).clamp_(0, 255)
            yield tile, y.byte()
            if 4 * int(((y > 0) & (y < 255)).sum()) >= y.numel():
                return

    def _sums(self, codes: Tensor) -> Tensor:
        """In float64 and with no convolution kernel, which could share the backend's faults."""
        product = self._product
        margins = [pad for _, _, pad, _ in reversed(self._axes) for _ in range(2)]
        x = F.pad(codes.double() - product.input.zero_point, [0, 0, *margins])
        for axis, (size, step, _, gap) in enumerate(self._axes, start=1):
            x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
        places, weight = x.shape[: codes.ndim - 1], product.weight.flatten(1).unflatten(0, (self._groups, -1))
        windows = x.reshape(-1, self._groups, weight.shape[2]).permute(1, 2, 0)
        parts = weight.split(max(1, 2**18 // weight[:, 0].numel()), 1)  # no whole copy in float
        sums = torch.cat([part.double() @ windows for part in parts], 1)
        return (sums.flatten(0, 1).T + product.bias).reshape(*places, -1)


def _spread(values: Tensor, indices: list[Tensor]) -> Tensor:
    """Pick `indices` along the leading axes. The outermost comes last, when it copies the longest runs."""
    for axis, index in reversed(list(enumerate(indices))):
        values = values.index_select(axis, index)
    return values
