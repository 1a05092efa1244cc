"""Bringing the trained state back from `ddp_spawn` and `ddp_fork` workers.

Lightning returns only weights and metrics to the parent, and calls no hook there. So this extends the pair
of launcher methods that carry the metrics; they do nothing more for a Trainer without a QATCallback.
"""

import functools
import pickle
from types import ModuleType
from typing import Any

from lightning.pytorch import Trainer

from qat_plugin.lightning import results
from qat_plugin.training import snapshot, tree


@functools.cache
def hand_back_results(lightning: ModuleType) -> None:
    launcher = lightning.strategies.launchers._MultiProcessingLauncher
    collect, deliver = launcher.get_extra_results, launcher.update_main_process_results

    @functools.wraps(collect)
    def collect_ours_too(self: Any, trainer: Trainer) -> dict[str, Any]:
        return {**collect(self, trainer), **_collect(trainer)}

    @functools.wraps(deliver)
    def deliver_ours_too(self: Any, trainer: Trainer, extra: dict[str, Any]) -> None:
        deliver(self, trainer, extra)
        if snapshot.KEY in extra:
            _deliver(trainer, *pickle.loads(extra[snapshot.KEY]))

    launcher.get_extra_results, launcher.update_main_process_results = collect_ours_too, deliver_ours_too


def _callback(trainer: Any) -> Any:
    return next(
        (it for it in trainer.callbacks if hasattr(type(it), "quantized_model") and hasattr(it, "_best")),
        None,
    )


def _collect(trainer: Trainer) -> dict[str, bytes]:
    callback = _callback(trainer)
    if callback is None or trainer.state.fn != "fit":
        return {}
    report = callback._results and callback._results.report
    # As bytes, because tensors in a queue live in the memory of a worker that is about to exit.
    return {snapshot.KEY: pickle.dumps((snapshot.take(trainer.lightning_module), report))}


def _deliver(trainer: Trainer, state: snapshot.Snapshot, report: Any) -> None:
    module, callback = trainer.lightning_module, _callback(trainer)
    snapshot.restore(module, state)
    tree.context_of(module).quantize = report is not None
    if callback is not None and report is not None:
        with results.weights_to_convert(trainer, callback._best):
            callback._results = results.Results(results.convert(module), report)
