"""Opening models that were stored whole with `torch.save` by the first release.

Such a pickle names that release's modules, classes and fields, which `storage/upgrade.py` lists.
"""

import dataclasses
import importlib
import sys
from functools import cache, partial
from types import ModuleType
from typing import Any

from qat_plugin.model.state import Mode, ModelState, Progress
from qat_plugin.storage import upgrade


def serve_old_names() -> None:
    for old, new in upgrade.PICKLED_MODULES.items():
        module = sys.modules[f"qat_plugin.{old}"] = ModuleType(f"qat_plugin.{old}")
        vars(module)["__getattr__"] = partial(_find, f"qat_plugin.{new}")


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):  # tools that look through all modules must not import anything
        raise AttributeError(name)
    found = getattr(importlib.import_module(module), upgrade.PICKLED_CLASSES.get(name, name))
    return _reader(found) if name in upgrade.PICKLED_CLASSES else found


@cache
def _reader(cls: type) -> type:
    """A subclass whose instances turn into `cls` as they are given their old fields."""

    def set_state(self: Any, old: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", cls)
        fields = upgrade.pickled_fields(old)
        if cls is ModelState:
            fields = _split_context(upgrade.progress(fields))
        getattr(self, "__setstate__", vars(self).update)(fields)

    return type(cls.__name__, (cls,), {"__setstate__": set_state})


def _split_context(old: dict[str, Any]) -> dict[str, Any]:
    def known(cls: type) -> dict[str, Any]:
        return {field.name: old[field.name] for field in dataclasses.fields(cls) if field.name in old}

    mode = Mode(quantize=old["quantize"])
    return vars(ModelState(**known(ModelState), mode=mode, progress=Progress(**known(Progress))))
