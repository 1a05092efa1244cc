"""Convolutions."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from qat_plugin.numerics import ops
from qat_plugin.training.layers.base import Layer, runs_forward_of
from qat_plugin.training.slots import Slot


class Conv(Layer):
    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return runs_forward_of(module, nn.Conv1d, nn.Conv2d, nn.Conv3d, methods=("forward", "_conv_forward"))

    def slots(self: Any) -> list[Slot]:
        dims = len(self.kernel_size)
        padding = (0,) * dims if _pads_first(self) else tuple(self._reversed_padding_repeated_twice[::-2])
        op = ops.Conv(tuple(self.stride), padding, tuple(self.dilation), self.groups)
        return [Slot(bias="bias", op=op, input_axis=-dims - 1, groups=self.groups)]

    def forward(self: Any, input: Tensor) -> Tensor:
        if _pads_first(self):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input = F.pad(input, self._reversed_padding_repeated_twice, mode=mode)
        return self._qat.units["weight"](self, input)


class ConvTranspose(Layer):
    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return runs_forward_of(module, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

    def slots(self: Any) -> list[Slot]:
        op = ops.ConvTranspose(self.stride, self.padding, self.output_padding, self.dilation, self.groups)
        axis = -len(self.kernel_size) - 1
        return [Slot(bias="bias", op=op, input_axis=axis, groups=self.groups, transposed=True)]

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        unit, dims = self._qat.units["weight"], len(self.kernel_size)
        if output_size is None:
            return unit(self, input)
        sizes = (self.stride, self.padding, self.kernel_size, dims, self.dilation)
        wanted = self._output_padding(input, output_size, *sizes)
        if all(more <= have for more, have in zip(wanted, self.output_padding, strict=True)):
            return unit(self, input)[(..., *map(slice, output_size[-dims:]))]
        # The kernel is packed for one output padding. More zeros in give more out, and the rest is cut off.
        return unit(self, F.pad(input, (0, 1) * dims))[(..., *map(slice, output_size[-dims:]))]


def _pads_first(conv: Any) -> bool:
    """Integer kernels pad with zeros, equally on both sides; any other padding is done before them."""
    sides = conv._reversed_padding_repeated_twice
    return conv.padding_mode != "zeros" or (conv.padding == "same" and sides[::2] != sides[1::2])
