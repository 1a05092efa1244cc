"""Integer arithmetic in plain torch ops: exact, on any device, and always there."""

import torch
from torch import Tensor

from qat_plugin.inference.kernels.interface import Grid, IntegerProduct
from qat_plugin.numerics.products import Linear

Pair = tuple[int, int]

# Floats near 1.5 * 2**23 lie one apart, so adding it rounds half to even and leaves the integer in the
# lowest bits. With the cast from int32, that is three times faster than `round` and a cast from float.
_ROUNDER = 1.5 * 2**23


def largest_sums(product: IntegerProduct) -> Tensor:
    """For each output channel, a bound on the size of any partial sum of codes times weights."""
    # In slices, since summing widens every byte to eight.
    rows = product.weight.flatten(1).split(max(1, 2**18 // product.weight[0].numel()))
    return torch.cat([part.short().abs_().sum(1) for part in rows]) * 255


def multipliers(product: IntegerProduct, output: Grid | None) -> Tensor:
    """For each output channel, what one unit of the sum is worth in output codes, or in real value."""
    return product.weight_scale.double() * (product.input.scale / (output.scale if output else 1.0))


class ReferenceKernel:
    """Sums integers in a float type that is wide enough to hold every sum exactly."""

    integer = False

    def __init__(self, product: IntegerProduct, output: Grid | None, name: str = "reference") -> None:
        self.name, self._product, self._output = name, product, output
        spatial = () if isinstance(product.op, Linear) else (1,) * len(product.op.stride)
        largest = int((largest_sums(product) + product.bias.abs()).max())
        # GPUs may run a float32 product in TF32, or through a transform that rounds.
        self._dtype = torch.float32 if largest < 2**24 and product.weight.is_cpu else torch.float64
        self._multiplier = multipliers(product, output).to(self._dtype).view(-1, *spatial)

    def __call__(self, codes: Tensor) -> Tensor:
        product, dtype = self._product, self._dtype
        with torch.autocast(codes.device.type, enabled=False):
            x = codes.to(dtype).sub_(product.input.zero_point)
            y = product.op(x, product.weight.to(dtype), product.bias.to(dtype)).mul_(self._multiplier)
        if self._output is None:
            return y.float()
        return _round_to_codes(y.float(), self._output.zero_point, 0, 255)


def quantize(x: Tensor, grid: Grid) -> Tensor:
    """Divide, round half to even, add the zero point and saturate. The layout is kept."""
    # Other devices turn a division by a Python number into a product, which rounds differently.
    scale = grid.scale if x.is_cpu else torch.full((), grid.scale, dtype=torch.float32, device=x.device)
    return _round_to_codes(x.detach().float() / scale, grid.zero_point, grid.low, grid.high)


def dequantize(codes: Tensor, grid: Grid) -> Tensor:
    x = codes.float()
    return (x.sub_(grid.zero_point) if grid.zero_point else x).mul_(grid.scale)


def add(a: Tensor, a_grid: Grid, b: Tensor, b_grid: Grid, output: Grid) -> Tensor:
    return quantize(dequantize(a, a_grid).add_(dequantize(b, b_grid)), output)


def look_up(codes: Tensor, table: Tensor) -> Tensor:
    return table[codes.int()]


def average(codes: Tensor, table: Tensor) -> Tensor:
    return look_up(codes, table).mean((2, 3), keepdim=True)


def gate(codes: Tensor, table: Tensor, gates: Tensor, output: Grid) -> Tensor:
    return quantize(look_up(codes, table).mul_(gates), output)


def max_pool(
    codes: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool
) -> Tensor:
    """One axis after the other, since `max_pool2d` raises on large channels-last bytes."""
    settings = (kernel_size, stride, padding, dilation)
    for axis, (size, step, pad, gap) in enumerate(zip(*settings, strict=True), start=codes.ndim - 2):
        length, reach = codes.shape[axis], gap * (size - 1) + 1
        count = (length + 2 * pad - reach + (step - 1) * ceil_mode) // step + 1
        count -= ceil_mode and (count - 1) * step >= length + pad
        if count < 1:
            raise ValueError(f"A pooling window of {reach} does not fit an input of size {length}.")
        # Zero is the lowest code, so windows can simply leave out what lies in the padding.
        result = torch.empty(
            (*codes.shape[:axis], count, *codes.shape[axis + 1 :]),
            dtype=torch.uint8,
            device=codes.device,
            memory_format=torch.channels_last if codes.ndim == 4 else torch.contiguous_format,
        ).zero_()
        for offset in range(-pad, reach - pad, gap):
            first, last = max(0, -(offset // step)), min(count - 1, (length - 1 - offset) // step)
            if first <= last:
                taps = slice(first * step + offset, last * step + offset + 1, step)
                part = result.narrow(axis, first, last - first + 1)
                torch.maximum(part, codes[(slice(None),) * axis + (taps,)], out=part)
        codes = result
    return codes


def _round_to_codes(steps: Tensor, zero_point: int, low: int, high: int) -> Tensor:
    """Round float32 distances from the zero point to codes. Overwrites `steps`."""
    steps = steps.clamp_(low - zero_point, high - zero_point).add_(_ROUNDER)
    codes = steps.view(torch.int32).to(torch.uint8)
    return codes.add_(zero_point) if zero_point else codes
