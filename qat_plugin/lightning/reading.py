"""Reading a Lightning checkpoint without importing or running anything that it names."""

import os
import pickle
import zipfile
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from fsspec.core import url_to_fs
from torch.utils._pytree import tree_leaves

from qat_plugin.config.schedule import Phase
from qat_plugin.training.compatibility import check_version, damage_reported
from qat_plugin.training.snapshot import KEY, VERSION

Checkpoint = dict[str, Any]


def read_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    files, name = url_to_fs(path := os.fspath(path))
    if files.isdir(name):
        raise ValueError(
            f"{path} is a folder. If it is a sharded checkpoint, make one file of it first: "
            f"python -m lightning.pytorch.utilities.consolidate_checkpoint {path}"
        )
    damaged = f"{path} is truncated or damaged, or is no checkpoint. Use an earlier one, or copy it again."
    with files.open(name, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(damaged)
        try:
            checkpoint = _load(file)
        except Exception as error:  # a broken pickle can raise anything
            raise ValueError(damaged) from error
    weights = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
    if any(isinstance(leaf, _StandIn) for leaf in tree_leaves(weights)):
        raise ValueError(
            f"The state_dict in {path} holds objects that cannot be read without running their code. "
            "If you trust it, pass it to the Trainer as ckpt_path with weights_only=False."
        )
    return checkpoint


def phase_of(checkpoint: Checkpoint) -> Phase:
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        return Phase.FLOAT
    check_version(checkpoint[KEY], VERSION, "checkpoint's quantizer state")
    with damage_reported("The checkpoint's quantizer state"):
        return Phase[checkpoint[KEY]["phase"]]


def _load(file: Any) -> Any:
    try:
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # hyperparameters may hold any object, and are not needed
        file.seek(0)
        tensors_only = SimpleNamespace(__name__=__name__, Unpickler=_TensorsOnly)
        return torch.load(file, map_location="cpu", weights_only=False, pickle_module=tensors_only)


class _TensorsOnly(pickle.Unpickler):
    """Builds tensors and plain containers, and an inert stand-in for every other name in the file."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return partial(torch._utils._rebuild_tensor_v2)  # a pickle can set attributes on what it gets
        return type("StandIn", (_StandIn,), {})


class _StandIn:
    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_StandIn":
        return self

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore
