"""Keeping the moving averages of a model quantized like their source, while that trains."""

import warnings
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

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
_fitted: WeakSet[ModelState] = WeakSet()  # a copy with a fit of its own follows no other model


class Copies:
    """The copies that a model and some other objects hold. Call `update` between steps."""

    def __init__(self, model: nn.Module, holders: Iterable[object] = (), *, equalizes: bool = False) -> None:
        self._model, self._holders, self._equalizes = model, list(holders), equalizes
        self._state = tree.state_of(model)
        self._followers: dict[nn.Module, _Follower] = {}
        self._searched: tuple[int, bool] | None = None
        self._loose: WeakKeyDictionary[nn.Module, _Sample | None] = WeakKeyDictionary()
        _fitted.add(self._state)

    def update(self, *, search: bool = False, strict: bool = True) -> None:
        """Hand on the sources' state. A `deepcopy` announces itself; a model built anew needs `search`.

        Without `strict`, a copy that cannot follow is warned of, and not refused.
        """
        state = self._state
        with torch.inference_mode(False), torch.no_grad():
            if (
                self._hold_loose_copies()
                or search
                or self._searched != (state.times_copied, state.progress.planned)
            ):
                adopt_saved_copies(self._model)
                self._searched = state.times_copied, state.progress.planned
                known = {copy: follower.match for copy, follower in self._followers.items()}
                self._followers = {
                    match.copy: self._followers.get(match.copy) or _Follower(match, self._equalizes)
                    for match in find_copies(self._model, self._holders, known)
                }
            current = [follower for follower in self._followers.values() if follower.update(strict)]
        # Only now, since restoring one that shares the model's state counts as a generation.
        for follower in current:
            follower.generations = state.generation, tree.state_of(follower.match.copy).generation

    def finish(self) -> None:
        """Leave each average ready to convert, also if training ended while it calibrated."""
        self.update(search=True, strict=False)  # an error now would cost the trained model
        for copy, follower in self._followers.items():
            calibrating = follower.generations is not None and self._state.progress.phase == Phase.CALIBRATE
            if calibrating and tree.state_of(copy) is not self._state:
                start_quantizing(copy)

    def _hold_loose_copies(self) -> bool:
        """Take up the deep copies that no holder has, once their weights move. Return whether one has.

        Until then they are not kept alive, since a loop may make a new copy in every epoch.
        """
        held = len(self._holders)
        for copy in tree.deep_copies(self._state):
            if copy not in self._loose:
                self._loose[copy] = _Sample(self._trained_in(copy))
            elif (sample := self._loose[copy]) is not None:
                found = not self._followers.keys().isdisjoint(copy.modules())
                if found or sample.is_trained or _has_own_fit(copy):
                    self._loose[copy] = None
                elif sample.has_moved():
                    self._loose[copy] = None
                    self._holders.append({f"copy {held}": copy})
        return len(self._holders) > held

    def _trained_in(self, copy: nn.Module) -> list[Tensor]:
        """The weights of a copy that are named as one that trains, within whichever part was copied."""
        trained = [name for name, weight in weights_of(self._model).items() if weight.requires_grad]
        suffixes = {name.split(".", cut)[-1] for name in trained for cut in range(name.count(".") + 1)}
        return [weight for name, weight in weights_of(copy).items() if name.lstrip(".") in suffixes]


def _has_own_fit(copy: nn.Module) -> bool:
    return any(attached.state in _fitted for *_, attached in tree.attachments(copy) if attached.state)


class _Sample:
    """Some values of some weights, since an update through `.data` leaves a tensor's version as it is."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = [weight for weight in weights if not is_sharded(weight)][-_WATCHED_TENSORS:]
        self._values = self._take()

    @property
    def is_trained(self) -> bool:
        return any(weight.grad is not None for weight in self._weights)

    def has_moved(self) -> bool:
        """Since the last call."""
        before = self._values
        self._values = self._take()
        return before.dtype == self._values.dtype and not torch.equal(
            before.to(self._values.device), self._values
        )

    def _take(self) -> Tensor:
        parts = [w.detach().flatten()[:: w.numel() // _WATCHED_VALUES + 1] for w in self._weights]
        return torch.cat([part.to(parts[0].device) for part in parts]) if parts else torch.empty(0)


class _Follower:
    """A copy that is named as an average always follows. Any other follows each time its weights move.

    So a frozen teacher, or the best model so far, stays what it was.
    """

    def __init__(self, match: Match, equalizes: bool) -> None:
        self.match = match
        self.generations: tuple[int, int] | None = None  # of source and copy, when they were paired
        self._state = tree.state_of(match.source)
        self._own: ModelState | None = None
        self._awaits_plan = equalizes
        self._predates_equalizing = False
        self._pairs: list[tuple[Quantizer, Quantizer]] = []
        self._progress: dict[str, Any] = {}
        self._stopped = False
        own = weights_of(match.copy)
        trained = [own[name] for name, weight in weights_of(match.source).items() if weight.requires_grad]
        self._sample = _Sample(trained)
        _remove_watching_hooks(match.copy)

    def update(self, strict: bool) -> bool:
        """Return whether the copy was given anything."""
        if self._awaits_plan and self._state.progress.planned:
            self._awaits_plan = False
            self._predates_equalizing = self._state.progress.observed_steps <= 1  # and no resumed fit
        if self._stopped or not (self.match.named or self._has_moved()):
            return False
        if self._predates_equalizing:
            self._predates_equalizing = False
            self._restart_average()
        progress = {key: getattr(self._state.progress, key) for key in _PROGRESS}
        if self._own is None or self.generations != (self._state.generation, self._own.generation):
            self._restore(strict)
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

    def _restore(self, strict: bool) -> None:
        name, copy, source, _ = self.match
        try:
            snapshot.restore(copy, snapshot.take(source) | {"moved": {}})  # its weights are its own
        except ValueError as error:
            self._stopped = True
            problem = (
                f"{name} follows the weights of its source, but cannot be quantized like it. Give both the "
                "same rules and layers, or make it with copy.deepcopy in on_train_start. To keep a submodule "
                f"float, give it a Rule with the scheme None. ({error})"
            )
            if strict:
                raise ValueError(problem) from error
            warnings.warn(problem, stacklevel=2)
            return
        own = self._own = tree.state_of(copy)
        if own is self._state:
            for *_, op in tree.weight_ops(copy, FakeQuantOp):
                op.multiply_adds = 0  # it has no share in the recorded step
        else:
            own.copy_depth = max(own.copy_depth, self._state.copy_depth + 1)
        self._pairs = list(zip(Ranges(copy).quantizers, Ranges(source).quantizers, strict=True))

    def _restart_average(self) -> None:
        """Equalization has rescaled the source's weights, so earlier ones must not stay in an average."""
        own = tree.named_modules(self.match.copy)
        for name, module, attached in tree.attachments(self.match.source):
            for key, weight in module.named_parameters(recurse=False) if attached.moved else ():
                own[name].get_parameter(key).copy_(weight)

    def _has_moved(self) -> bool:
        if not self._sample.has_moved():
            return False
        if not self._sample.is_trained:
            return True
        if tree.is_prepared(self.match.copy):
            raise ValueError(
                f"{self.match.name} was copied from a quantized part and is now trained, but no ranges are "
                "kept for it. Copy it before prepare or fit, such as in __init__ or setup."
            )
        self._stopped = True  # a float model with an optimizer of its own
        return False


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
