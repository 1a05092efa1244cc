"""Bringing the trained state back from `ddp_spawn` and `ddp_fork` workers.

Lightning returns only weights and metrics to the parent, and calls no hook there. So this extends the pair
of launcher methods that carry those; they do nothing more for a Trainer without a QATCallback.
"""

import functools
import pickle
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from qat_plugin.config.schedule import Phase
from qat_plugin.deploy.convert import convert
from qat_plugin.lightning import hooks
from qat_plugin.lightning.results import Dirpath, Results, finish, weights_to_convert
from qat_plugin.model import tree
from qat_plugin.report.report import Report
from qat_plugin.training import snapshot
from qat_plugin.training.driver import Run


class _Parcel(NamedTuple):
    state: snapshot.Snapshot
    converted: bool
    report: Report | None
    model: bytes | None  # the integer one, if it can be pickled
    failure: str | None


class KeepsResults:
    """The part of the callback that a worker hands to its twin in the parent."""

    _results: Results | None = None
    _failure: str | None = None
    _best = False

    def _finish(self, trainer: Trainer, dirpath: Dirpath, run: Run | None) -> None:
        self._results, failure = finish(trainer, dirpath, self._best, run)
        if failure is not None and type(trainer.strategy.launcher).__name__ != "_MultiProcessingLauncher":
            raise failure
        # A worker that raised would hand nothing back, so the parent raises. A full disk may stop that too.
        self._failure = None if failure is None else str(failure)
        if failure is not None:
            traceback.print_exception(failure)

    def _pack(self, trainer: Trainer) -> _Parcel:
        model, report = self._results or (None, None)
        pickled = None
        # Under fork, the module's class may be a local one. The parent then converts for itself.
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            pickled = None if model is None else pickle.dumps(model)
        state = snapshot.take(trainer.lightning_module)
        return _Parcel(state, model is not None, report, pickled, self._failure)

    def _unpack(self, trainer: Trainer, parcel: _Parcel, restored: bool) -> None:
        self._results = None
        if parcel.model is not None:
            self._results = Results(pickle.loads(parcel.model), parcel.report)
        elif parcel.converted and restored:
            with weights_to_convert(trainer, self._best):
                self._results = Results(convert(trainer.lightning_module), parcel.report)


@functools.cache
def extend_launcher(lightning: ModuleType) -> None:
    launcher = lightning.strategies.launchers._MultiProcessingLauncher
    collect, recover = launcher.get_extra_results, launcher._recover_results_in_main_process

    @functools.wraps(collect)
    def collect_ours_too(self: Any, trainer: Trainer) -> dict[str, Any]:
        return {**collect(self, trainer), **_send(trainer)}

    @functools.wraps(recover)
    def recover_ours_too(self: Any, output: Any, trainer: Trainer) -> None:
        if snapshot.KEY not in output.extra:
            return recover(self, output, trainer)
        path = Path(output.extra[snapshot.KEY])
        parcel = pickle.loads(path.read_bytes())
        path.unlink()
        # The layers must exist before their weights arrive. `_restore` warns if they cannot be built here.
        with suppress(Exception):
            trainer.lightning_module.configure_model()
        recover(self, output, trainer)
        restored = _restore(trainer, parcel)
        if (callback := _callback(trainer)) is not None:
            callback._unpack(trainer, parcel, restored)
        if parcel.failure is not None:
            raise RuntimeError(parcel.failure)

    launcher.get_extra_results = collect_ours_too
    launcher._recover_results_in_main_process = recover_ours_too


def _send(trainer: Trainer) -> dict[str, str]:
    if (callback := _callback(trainer)) is None or trainer.state.fn != "fit":
        return {}
    if not tree.is_prepared(trainer.lightning_module):  # a Tuner's run
        return {}
    # In a file: the parent reads the queue only once the workers have ended, and a full pipe stops them.
    with tempfile.NamedTemporaryFile(prefix="qat_plugin_", delete=False) as file:
        pickle.dump(callback._pack(trainer), file)
    return {snapshot.KEY: file.name}


def _restore(trainer: Trainer, parcel: _Parcel) -> bool:
    module = trainer.lightning_module
    try:
        snapshot.restore(module, parcel.state)
    except ValueError as error:
        warnings.warn(
            "The workers built layers that the module lacks in this process, so it does not get the trained "
            f"state. The checkpoints and the saved integer model have it. ({error})",
            stacklevel=2,
        )
        return False
    state = tree.state_of(module)
    state.quantize, state.in_trainer = state.phase >= Phase.FAKE_QUANT, False
    hooks.install(module)
    return True


def _callback(trainer: Any) -> KeepsResults | None:
    """A module's `configure_callbacks` has run in the workers only, but it may keep the callback."""
    candidates = (*trainer.callbacks, *vars(trainer.lightning_module).values())
    return next((it for it in candidates if isinstance(it, KeepsResults)), None)
