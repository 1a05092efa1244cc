"""The matrix products that weight layers compute, as plain data."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSED_CONVOLUTIONS = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`, with a weight of shape [out, in]."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def output_shape(self, x: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
        return (*x[:-1], weight[0])


@dataclass(frozen=True)
class Conv:
    """A convolution padded with zeros, with a weight of shape [out, in / groups, *kernel]."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = _CONVOLUTIONS[len(self.stride)]
        return convolve(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def output_shape(self, x: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
        dims = len(self.stride)
        sizes = zip(x[-dims:], weight[2:], self.stride, self.padding, self.dilation, strict=True)
        spatial = [(n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in sizes]
        return (*x[: -dims - 1], weight[0], *spatial)


@dataclass(frozen=True)
class ConvTranspose:
    """A transposed convolution. Its weight is laid out as `Conv`'s is: [out, in / groups, *kernel]."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve = _TRANSPOSED_CONVOLUTIONS[len(self.stride)]
        weight = swap_channels(weight, self.groups)
        return convolve(
            x, weight, bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )

    def output_shape(self, x: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, ...]:
        dims = len(self.stride)
        sizes = zip(
            x[-dims:], weight[2:], self.stride, self.padding, self.dilation, self.output_padding, strict=True
        )
        spatial = [
            (n - 1) * stride - 2 * pad + gap * (k - 1) + more + 1 for n, k, stride, pad, gap, more in sizes
        ]
        return (*x[: -dims - 1], weight[0], *spatial)


Product = Linear | Conv | ConvTranspose


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Turn [in, out / groups, *kernel] into [out, in / groups, *kernel], or back."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
