"""Fully connected layers."""

from typing import Any

from torch import Tensor, nn

from qat_plugin.numerics import ops
from qat_plugin.training.layers.base import Layer, runs_forward_of
from qat_plugin.training.slots import Slot


class Linear(Layer):
    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return runs_forward_of(module, nn.Linear)

    def slots(self: Any) -> list[Slot]:
        return [Slot(bias="bias", op=ops.Linear())]

    def forward(self, input: Tensor) -> Tensor:
        return self._qat.units["weight"](self, input)
