"""Exact rewrites of a product into one that the backends run, each wrapped around that kernel."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from qat_plugin.inference.kernels.interface import Grid, IntegerProduct, Kernel, Shape
from qat_plugin.numerics.products import Conv, ConvTranspose, Linear

Select = Callable[[IntegerProduct, Shape], Kernel]


class Wrapper:
    """Goes by what the kernel inside it has run on so far."""

    _kernel: Kernel

    @property
    def name(self) -> str:
        return self._kernel.name

    @property
    def integer(self) -> bool:
        return self._kernel.integer


class Checked(Wrapper):
    """Keeps empty and misshapen inputs from a backend, which may crash on them."""

    def __init__(self, kernel: Kernel, product: IntegerProduct, output: Grid | None) -> None:
        self._kernel = kernel
        self._op, self._weight_shape = product.op, tuple(product.weight.shape)
        self._dtype = torch.uint8 if output else torch.float32
        self._last_good_shape: Shape | None = None

    def __call__(self, codes: Tensor) -> Tensor:
        if codes.shape != self._last_good_shape:
            shape = self._output_shape(tuple(codes.shape))
            if 0 in shape:
                return codes.new_empty(shape, dtype=self._dtype)
            self._last_good_shape = codes.shape
        return self._kernel(codes)

    def _output_shape(self, x: Shape) -> Shape:
        op, weight = self._op, self._weight_shape
        if isinstance(op, Linear):
            if x[-1:] != weight[1:]:
                raise ValueError(f"Expected an input with {weight[1]} features, got the shape {x}.")
            return op.output_shape(x, weight)
        channels = weight[1] * op.groups
        if len(x) != len(weight) or x[1] != channels:
            raise ValueError(f"Expected a {len(weight)}-d input with {channels} channels, got the shape {x}.")
        shape = op.output_shape(x, weight)
        if min(*shape[2:], *x[2:]) < 1:
            raise ValueError(f"An input of shape {x} is too small for a kernel of size {weight[2:]}.")
        return shape


class Rows(Wrapper):
    """A linear product on an input of any rank, as one on a contiguous matrix."""

    def __init__(self, product: IntegerProduct, shape: Shape, select: Select) -> None:
        self._kernel = select(product, (math.prod(shape[:-1]), shape[-1]))

    def __call__(self, codes: Tensor) -> Tensor:
        if codes.ndim == 2:
            return self._kernel(codes.contiguous())
        return self._kernel(codes.reshape(-1, codes.shape[-1]).contiguous()).view(*codes.shape[:-1], -1)


class OneRowImage(Wrapper):
    """A 1-d convolution as a 2-d one."""

    def __init__(self, product: IntegerProduct, shape: Shape, select: Select) -> None:
        op = product.op
        assert isinstance(op, Conv)
        flat = Conv((1, *op.stride), (0, *op.padding), (1, *op.dilation), op.groups)
        product = replace(product, op=flat, weight=product.weight.unsqueeze(2))
        self._kernel = select(product, (*shape[:2], 1, shape[2]))

    def __call__(self, codes: Tensor) -> Tensor:
        return self._kernel(codes.unsqueeze(2)).squeeze(2)


class Padded:
    """Leaves padding to a backend only in the ordinary case, as they crash or return garbage in others.

    That is where, along each axis, the padding is under half the kernel's reach and some window lies wholly
    inside the input. Then every window and every tap meets the input. Otherwise the padding is written out.
    """

    def __init__(self, product: IntegerProduct, shape: Shape, select: Select) -> None:
        op = product.op
        assert isinstance(op, Conv)
        self._product, self._select = product, select
        self._unpadded = replace(product, op=replace(op, padding=(0,) * len(op.padding)))
        reach = [
            gap * (size - 1) + 1 for size, gap in zip(product.weight.shape[2:], op.dilation, strict=True)
        ]
        self._is_narrow = all(2 * pad < size for pad, size in zip(op.padding, reach, strict=True))
        self._least = [
            -pad % step + size for pad, step, size in zip(op.padding, op.stride, reach, strict=True)
        ]
        self._kernels: dict[bool, Kernel] = {}  # by whether they pad
        self._last = shape, self._plan(shape)

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(kernel.name for kernel in list(self._kernels.values())))

    @property
    def integer(self) -> bool:
        return all(kernel.integer for kernel in list(self._kernels.values()))

    def __call__(self, codes: Tensor) -> Tensor:
        shape, run = self._last
        if codes.shape != shape:
            _, run = self._last = codes.shape, self._plan(tuple(codes.shape))
        return run(codes)

    def _plan(self, shape: Shape) -> Callable[[Tensor], Tensor]:
        product, op = self._product, self._product.op
        assert isinstance(op, Conv)
        missing = [max(0, least - size) for least, size in zip(self._least, shape[2:], strict=True)]
        # fbgemm's depthwise kernel exists only with padding. It gets a larger input, and its result is cut.
        pads = self._is_narrow and (not any(missing) or (op.groups > 1 and product.weight.shape[1] == 1))
        margins = [(0, n) for n in missing] if pads else [(pad, pad) for pad in op.padding]
        if pads not in self._kernels:
            grown = (*shape[:2], *(size + sum(ends) for size, ends in zip(shape[2:], margins, strict=True)))
            self._kernels[pads] = self._select(product if pads else self._unpadded, grown)
        kernel, zero_point = self._kernels[pads], product.input.zero_point
        if pads and not any(missing):
            return kernel
        widths = [0, 0, *(n for ends in reversed(margins) for n in ends)]
        kept = [slice(n) for n in op.output_shape(shape, tuple(product.weight.shape))[2:]]

        def run(codes: Tensor) -> Tensor:
            y = kernel(F.pad(codes.movedim(1, -1), widths, value=zero_point).movedim(-1, 1))
            return y.movedim(1, -1)[:, *kept].contiguous().movedim(-1, 1) if pads else y

        return run


class Halves(Wrapper):
    """8-bit weights as two 7-bit halves, each with its own copy of the input, in one sum."""

    def __init__(self, product: IntegerProduct, shape: Shape, select: Select) -> None:
        self._groups = 1 if isinstance(product.op, Linear) else product.op.groups
        half = product.weight >> 1
        product = replace(product, weight=torch.cat([half, product.weight - half], 1))
        self._kernel = select(product, (shape[0], 2 * shape[1], *shape[2:]))

    @property
    def name(self) -> str:
        return f"{self._kernel.name} (weights split in two)"

    def __call__(self, codes: Tensor) -> Tensor:
        grouped = codes.movedim(1, -1).unflatten(-1, (self._groups, -1))
        return self._kernel(torch.cat([grouped, grouped], -1).flatten(-2).movedim(-1, 1))


class Phases(Wrapper):
    """A transposed convolution as a plain one with an output channel for each position within a stride.

    Along one axis, `y[stride * i + phase]` is the sum over `t` of `x[i - t] * w[stride * t + phase]`.
    """

    def __init__(self, product: IntegerProduct, shape: Shape, select: Select) -> None:
        op = product.op
        assert isinstance(op, ConvTranspose)
        self._op, self._weight_shape, dims = op, tuple(product.weight.shape), len(op.stride)
        sizes = zip(self._weight_shape[2:], op.dilation, strict=True)
        reach = [gap * (size - 1) + 1 for size, gap in sizes]
        sizes_padded = zip(reach, op.stride, op.padding, op.output_padding, strict=True)
        taps = [math.ceil((size + max(0, more - pad)) / step) for size, step, pad, more in sizes_padded]
        spread = product.weight.new_zeros(
            *self._weight_shape[:2], *map(math.prod, zip(taps, op.stride, strict=True))
        )
        spread[:, :, *(slice(0, n, gap) for n, gap in zip(reach, op.dilation, strict=True))] = product.weight
        # [out, in, tap, phase, tap, phase, ...] becomes [out * phases, in, *taps].
        split = spread.view(
            *spread.shape[:2], *(n for pair in zip(taps, op.stride, strict=True) for n in pair)
        )
        weight = split.permute(0, *range(3, 2 + 2 * dims, 2), 1, *range(2, 2 + 2 * dims, 2))
        weight = weight.flatten(0, dims).flip(list(range(2, 2 + dims)))
        phases = math.prod(op.stride)
        self._margins = [n - 1 for n in reversed(taps) for _ in range(2)]
        self._zero_point = product.input.zero_point
        plain = IntegerProduct(
            Conv((1,) * dims, (0,) * dims, (1,) * dims, op.groups),
            weight,
            product.weight_scale.repeat_interleave(phases),
            product.bias.repeat_interleave(phases),
            product.input,
        )
        self._kernel = select(
            plain, (*shape[:2], *(n + 2 * t - 2 for n, t in zip(shape[2:], taps, strict=True)))
        )

    def __call__(self, codes: Tensor) -> Tensor:
        op, dims = self._op, len(self._op.stride)
        shape = op.output_shape(tuple(codes.shape), self._weight_shape)
        y = self._kernel(F.pad(codes, self._margins, value=self._zero_point)).unflatten(1, (-1, *op.stride))
        # [batch, out, *phases, *places] becomes [batch, place, phase, place, phase, ..., out].
        order = (axis for dim in range(dims) for axis in (2 + dims + dim, 2 + dim))
        sizes = map(math.prod, zip(y.shape[-dims:], op.stride, strict=True))
        y = y.permute(0, *order, 1).reshape(len(y), *sizes, -1)
        y = y[:, *(slice(pad, pad + n) for pad, n in zip(op.padding, shape[2:], strict=True))]
        return y.contiguous().movedim(-1, 1)


class Subsampled(Wrapper):
    """A strided pointwise convolution, as a plain one on the pixels that it reads.

    On several threads, oneDNN's own way of picking them gives wrong codes for some channel counts, such as
    8, 24 or 72. Those that fill its widest vectors, of 64 bytes, are left to it.
    """

    @staticmethod
    def fits(product: IntegerProduct) -> bool:
        op = product.op
        at_risk = set(product.weight.shape[2:]) == {1} and product.weight.shape[1] % 64 != 0
        return isinstance(op, Conv) and at_risk and max(op.stride) > 1 and not any(op.padding)

    def __init__(self, product: IntegerProduct, shape: Shape, build: Select) -> None:
        op = product.op
        assert isinstance(op, Conv)
        self._pixels = tuple(slice(None, None, step) for step in (1, 1, *op.stride))
        self._layout = torch.channels_last if len(op.stride) == 2 else torch.channels_last_3d
        picked = (*shape[:2], *op.output_shape(shape, tuple(product.weight.shape))[2:])
        plain = replace(op, stride=(1,) * len(op.stride))
        self._kernel = build(replace(product, op=plain), picked)

    def __call__(self, codes: Tensor) -> Tensor:
        return self._kernel(codes[self._pixels].contiguous(memory_format=self._layout))
