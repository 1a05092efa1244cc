"""PEFT's LoRA around a Linear."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qat_plugin.model import tree
from qat_plugin.model.layers import wrappers
from qat_plugin.model.layers.base import Layer, runs_forward_of, swap_class
from qat_plugin.model.layers.linear import Linear, TransposedLinear
from qat_plugin.model.layout import WeightLayout
from qat_plugin.numerics import products
from qat_plugin.numerics.fake_quant.saving import recomputed


class Lora(Layer):
    """Quantizes the base weight with the adapter merged in, since that sum is what is deployed."""

    merged_parts = ("lora_A", "lora_B")
    parts = ("base_layer", *merged_parts)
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
        if wrappers.is_wrapped(module.base_layer):
            return (
                "the layer under its adapter has a forward on the instance, which a merged weight would skip"
            )
        return None

    def layouts(self: Any) -> list[WeightLayout]:
        return [WeightLayout(bias="bias", product=products.Linear(), channel_axis=int(self.fan_in_fan_out))]

    def read_weight(self: Any, layout: WeightLayout) -> Tensor:
        weight = Layer.read_weight(self, layout)
        for name in self.active_adapters:
            if name in self.lora_A and not self.disable_adapters and name not in self.merged_adapters:
                merge = partial(_merged, layout, self.scaling[name])
                weight = recomputed(merge, weight, self.lora_A[name].weight, self.lora_B[name].weight)
        return weight

    def forward(self: Any, x: Tensor) -> Tensor:
        if self.disable_adapters and self.merged:  # as PEFT's own forward does
            self.unmerge()
        return self._qat.ops["weight"](self, x)

    def unload_and_optionally_merge_module(self: Any, merge: bool, **options: Any) -> nn.Module:
        """PEFT asks this for the layer that takes the wrapper's place, which so inherits the quantizers."""
        if merge:
            self.merge(**options)
        base, attached = self.base_layer, self._qat
        swap_class(base, (Linear if Linear.accepts(base) else TransposedLinear,))
        vars(tree.attach(base)).update(vars(attached))
        if attached.output is not None:
            base.register_forward_hook(attached.output.on_output)
        return base

    def deployed_state(self: Any, state: dict[str, Any]) -> dict[str, Any]:
        base = nn.Module()
        base.register_parameter("bias", self.bias)
        kept = {"base_layer": base, "lora_A": nn.ModuleDict(), "lora_B": nn.ModuleDict()}
        return {**state, "_modules": {**state["_modules"], **kept}}


def _merged(layout: WeightLayout, scaling: float, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(weight.device.type, enabled=False):
        change = b @ a * scaling
    return weight + layout.as_stored(change).to(weight.dtype)
