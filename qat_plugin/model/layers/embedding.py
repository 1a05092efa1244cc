"""Lookup tables."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from qat_plugin.model.layers.base import Layer, runs_forward_of
from qat_plugin.model.layout import WeightLayout


class Embedding(Layer):
    """Only the rows that are looked up are quantized, or unpacked."""

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return runs_forward_of(module, nn.Embedding)

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return None if module.max_norm is None else "max_norm rewrites its weight in every forward"

    def layouts(self: Any) -> list[WeightLayout]:
        return [WeightLayout(input_axis=None)]

    def forward(self, input: Tensor) -> Tensor:
        op = self._qat.ops["weight"]
        return op.run(lambda: op.rows(self, input), None)

    def look_up(self: Any, indices: Tensor, weight: Tensor) -> Tensor:
        return F.embedding(indices, weight, self.padding_idx, None, 2.0, self.scale_grad_by_freq, self.sparse)
