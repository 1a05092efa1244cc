"""Saying what a prepared model quantizes, and what it leaves in float."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from qat_plugin.numerics import native
from qat_plugin.report.text import table
from qat_plugin.training import tree
from qat_plugin.training.context import Context
from qat_plugin.training.folding import is_foldable
from qat_plugin.training.layers import kind_of
from qat_plugin.training.quantizer import Quantizer
from qat_plugin.training.sites import Site
from qat_plugin.training.unit import FakeQuantUnit


@dataclass(frozen=True)
class Coverage:
    """How much of a model is quantized."""

    weights: float  # as a share of the values in all its parameters
    multiply_adds: float | None  # as a share of those in the recorded step
    float_layers: dict[str, str]  # with the reason for each
    float_products: dict[str, int]  # multiply-adds outside any layer, by module and function
    range_notes: tuple[str, ...] = ()  # ranges that were left out, or that erase something

    def __str__(self) -> str:
        lines = [f"{name or '(model)'} stays float: {reason}" for name, reason in self.float_layers.items()]
        alike = defaultdict(list)  # the same product in numbered blocks gets one line
        for where in self.float_products:
            alike[re.sub(r"(?<![^.])\d+(?=[.:])", "*", where)].append(where)
        for pattern, places in alike.items():
            module, _, function = (pattern if places[1:] else places[0]).rpartition(":")
            count = sum(self.float_products[where] for where in places)
            spread = f" in {len(places)} modules" if places[1:] else ""
            lines.append(f"{function} in {module or '(model)'} stays float: {count:,} multiply-adds{spread}")
        products = "" if self.multiply_adds is None else f" and {self.multiply_adds:.1%} of the multiply-adds"
        return "\n".join(
            [*lines, *self.range_notes, f"Quantized: {self.weights:.1%} of the weights{products}."]
        )


def coverage(model: nn.Module) -> Coverage:
    context: Context = tree.context_of(model)
    units = [(layer, unit) for _, layer, unit in tree.units(model) if unit.weight_quantizer]
    # A tied weight counts once.
    sizes = {
        (id(layer._parameters.get(unit.slot.weight, unit)), unit.slot.rows): math.prod(unit.shape)
        for layer, unit in units
    }
    quantized = sum(unit.multiply_adds for _, unit in units)
    total = sum(unit.multiply_adds for *_, unit in tree.units(model)) + sum(context.float_products.values())
    reasons = {name: it.float_reason for name, _, it in tree.attachments(model) if it.float_reason}
    modules = tree.named_modules(model)
    listed = {name for name in reasons if kind_of(modules[name])}
    parameters = {p for module in tree.own_modules(model).values() for p in module.parameters(recurse=False)}
    return Coverage(
        weights=min(1.0, sum(sizes.values()) / max(1, sum(p.numel() for p in parameters))),
        multiply_adds=quantized / total if total else None,
        float_layers=reasons | _float_copies(model) | (_unfolded_norms(model) if context.planned else {}),
        float_products={
            where: count
            for where, count in context.float_products.items()
            if count and where.rpartition(":")[0] not in listed
        },
        range_notes=context.range_notes,
    )


def _float_copies(model: nn.Module) -> dict[str, str]:
    names = [name for name, copy in tree.copies(model).items() if not tree.context_of(copy).quantize]
    return dict.fromkeys(names, "a copy from before fake quantization, until its weights move")


def _unfolded_norms(model: nn.Module) -> dict[str, str]:
    """Why each BatchNorm that conversion keeps is not folded, unless a rule asked for that."""
    folded = {unit.norm for *_, unit in tree.units(model)}
    reasons = {}
    for name, module in tree.own_modules(model).items():
        # By name, since the frozen ones of torchvision and timm have no common base.
        is_norm = any("BatchNorm" in cls.__name__ for cls in type(module).__mro__)
        if not is_norm or module in folded or getattr(tree.attachment(module), "excluded", False):
            continue
        if getattr(module, "running_mean", None) is None:
            reasons[name] = "not folded, as it has no running statistics"
        elif not is_foldable(module):
            reasons[name] = "not folded, as it has a forward of its own"
        else:
            reasons[name] = (
                "not folded, as in the first step it was not the sole reader of an integer product"
            )
    return reasons


def describe_plan(model: nn.Module) -> str:
    context: Context = tree.context_of(model)
    names = tree.names_of(model)
    rows = []
    for name, layer, attached in tree.attachments(model):
        for key, unit in attached.units.items():
            formats = describe_format(unit.weight_quantizer), describe_input(unit)
            rows.append([tree.unit_name(name, key) or "(model)", *formats, _notes(layer, unit, names)])
        if attached.output is not None:
            rows.append([name or "(model)", "", "", _describe_output(name, attached.output)])
    heading = f"Quantization plan for the engine {context.limits.engine}"
    lines = [
        heading,
        table(["Layer", "Weight", "Input", "Notes"], rows),
        *context.notes,
    ]
    if any(parameter.is_cpu for parameter in model.parameters()) and native.library() is None:
        lines.append(f"Training uses plain torch ops: the faster fused kernel needs {native.NEEDS}.")
    return "\n".join([*lines, str(coverage(model))])


def describe_format(quantizer: Quantizer | None) -> str:
    if quantizer is None:
        return "float"
    narrowed = quantizer.codes.max < quantizer.spec.codes.max
    return f"{quantizer.spec}, within 7 bits" if narrowed else str(quantizer.spec)


def describe_input(unit: FakeQuantUnit) -> str:
    if unit.input is not None and not unit.input.quantizer.ready:
        return "float: no training batch has given it a range"
    return describe_format(unit.input.quantizer if unit.input else None)


def _describe_output(module: str, site: Site) -> str:
    shared = "" if site.quantizer.name == f"{module}:output" else f", range of {site.quantizer.name}"
    return f"output {describe_format(site.quantizer)}{shared}"


def _notes(layer: Any, unit: FakeQuantUnit, names: dict[nn.Module, str]) -> str:
    notes = [layer.note] if layer.note else []
    if unit.norm is not None:
        notes.append(f"folds {names.get(unit.norm, 'BatchNorm')}")
    if unit.fused:
        notes.append(f"fuses {unit.fused}")
    if unit.input is not None and unit.input.follows:
        notes.append(f"range of {unit.input.quantizer.name}")
    return ", ".join(notes)
