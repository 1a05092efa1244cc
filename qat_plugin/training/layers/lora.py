"""PEFT's LoRA around a Linear."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from qat_plugin.numerics import ops
from qat_plugin.training.layers.base import Layer, runs_forward_of
from qat_plugin.training.layers.linear import Linear, TransposedLinear
from qat_plugin.training.slots import Slot


class Lora(Layer):
    """Quantizes the base weight with the adapter merged in, since that sum is what is deployed."""

    parts = ("base_layer", "lora_A", "lora_B")
    note = "adapter merged, so without lora_dropout"

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        lora = sys.modules.get("peft.tuners.lora.layer")
        return lora is not None and runs_forward_of(module, lora.Linear)

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        plain_base = Linear.accepts(module.base_layer) or TransposedLinear.accepts(module.base_layer)
        if not plain_base or module.lora_variant or any(module.lora_bias.values()):
            return "only plain LoRA on a Linear can be merged: no DoRA, other variant or adapter bias"
        return None

    def slots(self: Any) -> list[Slot]:
        return [Slot(bias="bias", op=ops.Linear(), channel_axis=int(self.fan_in_fan_out))]

    def read_weight(self: Any, slot: Slot) -> Tensor:
        weight = self.weight
        for name in self.active_adapters:
            if name in self.lora_A and not self.disable_adapters and name not in self.merged_adapters:
                with torch.autocast(weight.device.type, enabled=False):
                    change = self.lora_B[name].weight @ self.lora_A[name].weight * self.scaling[name]
                weight = weight + slot.as_stored(change).to(weight.dtype)
        return weight

    def forward(self, x: Tensor) -> Tensor:
        return self._qat.units["weight"](self, x)

    def deployed_state(self: Any, state: dict[str, Any]) -> dict[str, Any]:
        base = nn.Module()
        base.register_parameter("bias", self.bias)
        kept = {"base_layer": base, "lora_A": nn.ModuleDict(), "lora_B": nn.ModuleDict()}
        return {**state, "_modules": {**state["_modules"], **kept}}
