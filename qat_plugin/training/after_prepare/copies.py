"""Keeping the moving averages of a model quantized like their source, while that trains."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qat_plugin.config.schedule import Phase
from qat_plugin.model import tree
from qat_plugin.model.hooks import is_temporary
from qat_plugin.model.layers.adoption import adopt_saved_copies
from qat_plugin.model.sharding import is_sharded
from qat_plugin.model.state import ModelState
from qat_plugin.training import snapshot
from qat_plugin.training.after_prepare.copy_search import Match, find_copies, weights_of
from qat_plugin.training.fake_quant_op import FakeQuantOp
from qat_plugin.training.quantizers.quantizer import Quantizer
from qat_plugin.training.quantizers.ranges import Ranges
from qat_plugin.training.transitions import start_quantizing

_PROGRESS = ("phase", "observed_steps", "origin")
_WATCHED_TENSORS, _WATCHED_VALUES = 8, 256


class Copies:
    """The copies that a model and some other objects hold. Call `update` between steps."""

    def __init__(self, model: nn.Module, holders: Iterable[object] = (), *, equalizes: bool = False) -> None:
        self._model, self._holders, self._equalizes = model, list(holders), equalizes
        self._state = tree.state_of(model)
        self._followers: dict[nn.Module, _Follower] = {}
        self._searched: tuple[int, bool] | None = None

    def update(self, *, search: bool = False) -> None:
        """Hand on the sources' state. A `deepcopy` announces itself; a model built anew needs `search`."""
        state = self._state
        with torch.inference_mode(False), torch.no_grad():
            if search or self._searched != (state.times_copied, state.progress.planned):
                adopt_saved_copies(self._model)
                self._searched = state.times_copied, state.progress.planned
                known = {copy: follower.match for copy, follower in self._followers.items()}
                self._followers = {
                    match.copy: self._followers.get(match.copy) or _Follower(match, self._equalizes)
                    for match in find_copies(self._model, self._holders, known)
                }
            current = [follower for follower in self._followers.values() if follower.update()]
        # Only now, since restoring one that shares the model's state counts as a generation.
        for follower in current:
            follower.generations = state.generation, tree.state_of(follower.match.copy).generation

    def finish(self) -> None:
        """Leave each average ready to convert, also if training ended while it calibrated."""
        self.update(search=True)
        for copy, follower in self._followers.items():
            calibrating = follower.generations is not None and self._state.progress.phase == Phase.CALIBRATE
            if calibrating and tree.state_of(copy) is not self._state:
                start_quantizing(copy)


class _Follower:
    """A copy that is named as an average always follows. Any other follows each time its weights move.

    So a frozen teacher, or the best model so far, stays what it was.
    """

    def __init__(self, match: Match, equalizes: bool) -> None:
        self.match = match
        self.generations: tuple[int, int] | None = None  # of source and copy, when they were paired
        self._state = tree.state_of(match.source)
        self._own: ModelState | None = None
        self._predates_equalizing = equalizes and not self._state.progress.planned
        self._pairs: list[tuple[Quantizer, Quantizer]] = []
        self._progress: dict[str, Any] = {}
        self._stopped = False
        own = weights_of(match.copy)
        trained = [own[name] for name, weight in weights_of(match.source).items() if weight.requires_grad]
        self._watched = [weight for weight in trained if not is_sharded(weight)][-_WATCHED_TENSORS:]
        self._sample = self._take_sample()
        _remove_watching_hooks(match.copy)

    def update(self) -> bool:
        """Return whether the copy was given anything."""
        if self._stopped or not (self.match.named or self._has_moved()):
            return False
        progress = {key: getattr(self._state.progress, key) for key in _PROGRESS}
        if self._own is None or self.generations != (self._state.generation, self._own.generation):
            self._restore()
        elif progress == self._progress:
            return False
        else:
            _mirror(self._pairs)
        self._progress = progress
        if self._own is not None:
            vars(self._own.progress).update(progress)
            self._own.switch(quantize=self._state.mode.quantize)
            self._own.saved_apart = self._state.saved_apart
        return not self._stopped

    def _restore(self) -> None:
        name, copy, source, _ = self.match
        try:
            snapshot.restore(copy, snapshot.take(source) | {"moved": {}})  # its weights are its own
        except ValueError as error:
            self._stopped = True
            warnings.warn(
                f"{name} is a copy that cannot be quantized like its source. Make it with copy.deepcopy in "
                f"on_train_start, and leave its layers as they are. ({error})",
                stacklevel=2,
            )
            return
        own = self._own = tree.state_of(copy)
        if own is self._state:
            for *_, op in tree.weight_ops(copy, FakeQuantOp):
                op.multiply_adds = 0  # it has no share in the recorded step
        else:
            own.copy_depth = max(own.copy_depth, self._state.copy_depth + 1)
        self._pairs = list(zip(Ranges(copy).quantizers, Ranges(source).quantizers, strict=True))
        if self._predates_equalizing and self._state.first_time("average across equalizing"):
            warnings.warn(
                f"equalize rescales weights, and {name} averages them with earlier ones. Equalize before "
                "the fit, with calibrate(prepare(model), batches, equalize=True).",
                stacklevel=2,
            )

    def _has_moved(self) -> bool:
        before, self._sample = self._sample, self._take_sample()
        if before.dtype != self._sample.dtype or torch.equal(before.to(self._sample.device), self._sample):
            return False
        if all(weight.grad is None for weight in self._watched):
            return True
        if tree.is_prepared(self.match.copy):
            raise ValueError(
                f"{self.match.name} was copied from a quantized part and is now trained, but no ranges are "
                "kept for it. Copy it before prepare or fit, such as in __init__ or setup."
            )
        self._stopped = True  # a float model with an optimizer of its own
        return False

    def _take_sample(self) -> Tensor:
        """Values, since an update through `.data` leaves a tensor's version as it is."""
        parts = [w.detach().flatten()[:: w.numel() // _WATCHED_VALUES + 1] for w in self._watched]
        return torch.cat([part.to(parts[0].device) for part in parts]) if parts else torch.empty(0)


def _remove_watching_hooks(copy: nn.Module) -> None:
    """A copy made during a batch has the hooks that watched that batch, and nothing else removes them."""
    for module in copy.modules():
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(table.items()):
                if is_temporary(hook):
                    del table[key]


def _mirror(pairs: list[tuple[Quantizer, Quantizer]]) -> None:
    """Copy each second quantizer's state into the first, without waiting for the device."""
    targets, sources = [], []
    for target, source in pairs:
        for key, value in vars(source).items():
            held = getattr(target, key, None)
            if isinstance(value, Tensor) and held is not None:
                targets.append(held)
                sources.append(value)
            elif isinstance(value, Tensor):
                setattr(target, key, value.detach().to(target.error.device, copy=True))
            elif value is None or isinstance(value, bool):
                setattr(target, key, value)
    if targets:
        torch._foreach_copy_(targets, sources)
