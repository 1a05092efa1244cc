"""Quantizer state in Lightning's checkpoints, under its own key: each is a valid float checkpoint too."""

import os
import pickle
import zipfile
from typing import TYPE_CHECKING, Any, TypeVar

import fsspec
import torch
from torch import nn

from qat_plugin.config.schedule import Phase
from qat_plugin.training import snapshot, tree
from qat_plugin.training.context import Context
from qat_plugin.training.ranges import Ranges
from qat_plugin.training.snapshot import KEY

if TYPE_CHECKING:
    from qat_plugin.lightning.setup import Setup

Model = TypeVar("Model", bound=nn.Module)
Checkpoint = dict[str, Any]


def load_checkpoint(model: Model, path: str | os.PathLike[str]) -> Model:
    """Make a fresh float module the fake-quantized one in a Lightning checkpoint, and return it.

    The checkpoint names its own scheme and rules. Nothing in it is imported or run.
    """
    checkpoint = read(path)
    if not began_quantizing(checkpoint):
        raise ValueError(
            f"{os.fspath(path)} holds no trained quantizers: it was saved without QATCallback, or before the "
            "schedule's start. Load it with load_from_checkpoint, or resume it with QATCallback."
        )
    if hasattr(model, "configure_model"):
        model.configure_model()  # type: ignore[operator]
    load(model, checkpoint)
    return model


def load(model: nn.Module, checkpoint: Checkpoint) -> None:
    keys = {tree.plain_name(key): key for key in model.state_dict()}
    saved = {tree.plain_name(key): tensor for key, tensor in checkpoint["state_dict"].items()}
    # Checked first, so that a misfit leaves the model as it was.
    if getattr(model, "strict_loading", True) and (difference := sorted(keys.keys() ^ saved.keys())):
        owner = "model" if difference[0] in keys else "checkpoint"
        raise ValueError(
            f"The checkpoint does not fit this model: only the {owner} has {difference[0]!r}"
            f" ({len(difference)} keys differ). Pass the model that was trained."
        )
    snapshot.restore(model, checkpoint[KEY])
    context: Context = tree.context_of(model)
    in_trainer, context.in_trainer = context.in_trainer, True
    model.load_state_dict({keys[key]: saved[key] for key in keys.keys() & saved.keys()}, strict=False)
    context.in_trainer = in_trainer
    Ranges(model).end_calibration()
    keep_state(model, None)


def read(path: str | os.PathLike[str]) -> Checkpoint:
    with fsspec.open(os.fspath(path), "rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError(
                f"{os.fspath(path)} is truncated, or is no checkpoint. Use an earlier one, or copy it again."
            )
        file.seek(0)
        # Hyperparameters may hold any object. They are not needed, so each class gets a harmless stand-in.
        stand_ins = [(_StandIn, name) for name in torch.serialization.get_unsafe_globals_in_checkpoint(file)]
        file.seek(0)
        try:
            with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
                return torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise ValueError(
                f"{os.fspath(path)} is damaged, or holds objects that cannot be read without running their code. "
                "If you trust it, pass it to the Trainer as ckpt_path with weights_only=False."
            ) from error


def began_quantizing(checkpoint: Checkpoint, phase: Phase = Phase.CALIBRATE) -> bool:
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        return False
    snapshot.check_version(checkpoint[KEY], snapshot.VERSION, "checkpoint's quantizer state")
    with snapshot.damage_reported("The checkpoint's quantizer state"):
        return Phase[checkpoint[KEY]["phase"]] >= phase


def keep_state(module: nn.Module, setup: "Setup | None") -> None:
    """Extend the module's own checkpoint hooks: weights-only checkpoints skip those of callbacks."""
    hooks = _hooks(module)
    if hooks is None and hasattr(module, "on_save_checkpoint"):
        hooks = _Hooks(module)
        vars(module).update(on_save_checkpoint=hooks.save, on_load_checkpoint=hooks.load)
    if hooks is not None and setup is not None:
        hooks.setup = setup


def release(module: nn.Module) -> None:
    """End a Trainer's hold. The hooks stay, so that a later `save_checkpoint` keeps the scales."""
    if (hooks := _hooks(module)) is not None:
        hooks.setup = None
    if tree.is_prepared(module):
        tree.context_of(module).in_trainer = False


def _hooks(module: nn.Module) -> "_Hooks | None":
    owner = getattr(vars(module).get("on_save_checkpoint"), "__self__", None)
    return owner if isinstance(owner, _Hooks) else None


class _Hooks:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.setup: Setup | None = None
        self.patched = {
            key: vars(module)[key]
            for key in ("on_save_checkpoint", "on_load_checkpoint")
            if key in vars(module)
        }

    def save(self, checkpoint: Checkpoint) -> None:
        if tree.is_prepared(self.module):
            checkpoint[KEY] = snapshot.take(self.module)
            # An averaging callback may have put in the state_dict of its own, older copy of the model.
            for name, metadata in getattr(checkpoint["state_dict"], "_metadata", {}).items():
                metadata.pop(KEY, None)
                metadata.update({} if name else {KEY: checkpoint[KEY]})
        self._call_own("on_save_checkpoint", checkpoint)

    def load(self, checkpoint: Checkpoint) -> None:
        self._call_own("on_load_checkpoint", checkpoint)
        module, began = self.module, began_quantizing(checkpoint)
        if began and self.setup is not None:
            with snapshot.damage_reported("The checkpoint's quantizer state"):
                snapshot.check_fits(module, checkpoint[KEY])
                self.setup.check(module, checkpoint[KEY])
        for metadata in getattr(checkpoint.get("state_dict"), "_metadata", {}).values():
            metadata.pop(KEY, None)
        if began:
            snapshot.restore(module, checkpoint[KEY])
        elif tree.is_prepared(module):
            snapshot.reset(module)
        elif KEY in checkpoint and self.setup is not None:
            self.setup.prepare(module)
        if tree.is_prepared(module):
            context: Context = tree.context_of(module)
            context.origin = snapshot.origin_in(checkpoint[KEY]) if KEY in checkpoint else None
            context.quantize, context.in_trainer = context.phase >= Phase.FAKE_QUANT, True

    def _call_own(self, name: str, checkpoint: Checkpoint) -> None:
        own = self.patched.get(name) or getattr(type(self.module), name).__get__(self.module)
        own(checkpoint)


class _StandIn:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass
