"""Opening models that were stored whole with `torch.save` by the first release.

Such a pickle names that release's modules, classes and fields. Checkpoints and saved folders name none.
"""

import dataclasses
import importlib
import sys
from functools import cache, partial
from types import ModuleType
from typing import Any

from qat_plugin.model.state import Mode, ModelState, Progress

_LAYERS = ("attention", "base", "conv", "embedding", "linear", "lora", "own_forward")
# Each module that is gone, and the one that has its classes and functions now.
_MODULES = {
    "config.engines": "config.targets",
    "export.onnx.engine": "deploy.ort",
    "inference.engines.interface": "inference.kernels.interface",
    "inference.unit": "inference.integer_op",
    "lightning.aids": "fit.options",
    "lightning.setup": "fit.setup",
    "numerics.ops": "numerics.products",
    "report.plan": "report.summary",
    "training.context": "model.state",
    "training.quantizer": "training.quantizers.quantizer",
    "training.sites": "training.quantizers.points",
    "training.slots": "model.layout",
    "training.tree": "model.tree",
    "training.unit": "training.fake_quant_op",
    **{f"training.layers.{name}": f"model.layers.{name}" for name in _LAYERS},
}
# Each class that has another name or other fields now.
_CLASSES = {
    "Context": "ModelState",
    "FakeQuantUnit": "FakeQuantOp",
    "GraphUnit": "IntegerOp",
    "IntegerUnit": "IntegerOp",
    "Limits": "Target",
    "Site": "QuantizationPoint",
    "Slot": "WeightLayout",
    **{name: name for name in ("ActivationQuantizer", "Attachment", "GraphForward", "Quantizer", "Setup")},
}
_FIELDS = {
    "context": "state",
    "fused": "activation",
    "in_trainer": "saved_apart",
    "limits": "target",
    "op": "product",
    "settled": "pinned",
    "slot": "layout",
    "unit": "op",
    "units": "ops",
}


def serve_old_names() -> None:
    for old, new in _MODULES.items():
        module = sys.modules[f"qat_plugin.{old}"] = ModuleType(f"qat_plugin.{old}")
        vars(module)["__getattr__"] = partial(_find, f"qat_plugin.{new}")


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):  # tools that look through all modules must not import anything
        raise AttributeError(name)
    found = getattr(importlib.import_module(module), _CLASSES.get(name, name))
    return _reader(found) if name in _CLASSES else found


@cache
def _reader(cls: type) -> type:
    """A subclass whose instances turn into `cls` as they are given their old fields."""

    def set_state(self: Any, old: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", cls)
        fields = {_FIELDS.get(key, key): value for key, value in old.items()}
        fields = _split_context(fields) if cls is ModelState else fields
        if "observes" in fields:  # an activation's quantizer
            fields["pinned"] = not fields.pop("observes")
        getattr(self, "__setstate__", vars(self).update)(fields)

    return type(cls.__name__, (cls,), {"__setstate__": set_state})


def _split_context(old: dict[str, Any]) -> dict[str, Any]:
    def known(cls: type) -> dict[str, Any]:
        return {field.name: old[field.name] for field in dataclasses.fields(cls) if field.name in old}

    mode = Mode(quantize=old["quantize"])
    return vars(ModelState(**known(ModelState), mode=mode, progress=Progress(**known(Progress))))
