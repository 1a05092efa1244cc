"""The plugin."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from qat_plugin.config.presets import resolve_scheme
from qat_plugin.config.rules import Rule, check_rules
from qat_plugin.config.schedule import Phase, Schedule
from qat_plugin.config.specs import Scheme
from qat_plugin.config.targets import target_of
from qat_plugin.config.values import check_flags
from qat_plugin.extras import require
from qat_plugin.fit.setup import Setup
from qat_plugin.inference.kernels import resolve_engine
from qat_plugin.lightning import hooks, host, results, spawn
from qat_plugin.lightning.aids import Options
from qat_plugin.model import tree
from qat_plugin.report.report import Report
from qat_plugin.training.after_prepare.copies import Copies
from qat_plugin.training.driver import Run
from qat_plugin.training.snapshot_checks import check_version
from qat_plugin.training.techniques.distillation import teacher_of

# These put their average into the module itself, whenever it is used.
_SWAP_WEIGHTS = {"WeightAveraging", "StochasticWeightAveraging"}


class QATCallback(spawn.KeepsResults, Callback):
    """Trains a LightningModule fake-quantized, and converts it to an integer model when `fit` ends.

    Args:
        scheme: A scheme or a preset's name, for every layer that no rule matches.
        rules: Exceptions by name and type. The first that matches wins.
        engine: Where the integer model will run; its limits shape training.
        schedule: When fake quantization begins, and when BatchNorm and the scales freeze.
        dirpath: Where the integer model and its report go. By default `quantized`, beside the checkpoints.
        convert_from: `"best"` converts ModelCheckpoint's best checkpoint since quantization began.
        full_range_weights: Use all 8 bits on engines whose CPUs may overflow beyond 7.
        distill: Add to the loss the distance from the float model as it was when fit began: the KL
            divergence of `"logits"`, or the mean squared error of `"outputs"`.
        equalize: Before calibrating, even out ranges between neighbouring layers.
        compensate: When fake quantization starts, move the weights of Linears so that their rounding
            errors cancel on the inputs of the steps before.
        verify: At each change of phase, check every quantizer against a NumPy reference.
    """

    _copies: Copies | None = None

    def __init__(
        self,
        scheme: str | Scheme = "w8a8",
        *,
        rules: Sequence[Rule] = (),
        engine: str = "auto",
        schedule: Schedule = Schedule(),  # noqa: B008 (frozen)
        dirpath: str | os.PathLike[str] | None = None,
        convert_from: Literal["last", "best"] = "last",
        full_range_weights: bool = False,
        distill: Literal["logits", "outputs"] | None = None,
        equalize: bool = False,
        compensate: bool = False,
        verify: bool = False,
    ) -> None:
        _join_lightning()
        check_flags(equalize=equalize, compensate=compensate, verify=verify)
        target = target_of(engine, full_range_weights=full_range_weights)
        self._setup = Setup(resolve_scheme(scheme), check_rules(rules), target)
        if target.engine == "onnxruntime":
            require("onnxruntime", extra="onnx")
        else:
            resolve_engine(target.engine)
        if not rules:
            target.check(self._setup.scheme)
        if not isinstance(schedule, Schedule):
            raise TypeError(f"schedule is {schedule!r}; give a Schedule, such as Schedule(0, '60%', '80%').")
        if convert_from not in ("last", "best"):
            raise ValueError(f"convert_from is {convert_from!r}; use 'last' or 'best'.")
        if distill not in (None, "logits", "outputs"):
            raise ValueError(f"distill is {distill!r}; use 'logits' for a classifier, 'outputs', or None.")
        self._schedule, self._dirpath, self._best = schedule, dirpath, convert_from == "best"
        self._options = Options(verify, distill, equalize, compensate)
        self._teacher: dict[str, Tensor] = {}
        self._run: Run | None = None

    @property
    def quantized_model(self) -> nn.Module:
        """A copy of the module on integer kernels: float in, float out."""
        return self._finished().model

    @property
    def report(self) -> Report:
        """What became of each layer."""
        if (report := self._finished().report) is None:
            raise RuntimeError("There is no report: making it failed, as the error at the fit's end said.")
        return report

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._teacher, self._results = {}, None
            _check_only_one(trainer)
            host.check_strategy(trainer)
            results.check_can_finish(trainer, pl_module, self._dirpath, self._best)
        hooks.hold(pl_module, self._setup)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        results.check_can_save(trainer, self._dirpath)
        self._options.check(trainer)
        host.check_layers(trainer)
        hooks.follow_swaps(pl_module)
        self._setup.prepare(pl_module)
        if self._options.distill and not self._teacher:
            self._teacher = teacher_of(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # First in line, so that what other callbacks run or save after a batch finds it complete.
        others = [it for it in trainer.callbacks if it is not self]  # type: ignore[attr-defined]
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]
        self._copies = Copies(pl_module, _holders(trainer), equalizes=self._options.equalize)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._run is None:
            self._run = Run(trainer, self._schedule, batch_idx, self._options, self._teacher)
        if self._copies is not None:
            self._copies.update(search=batch_idx == 0)
        before = self._run.state.phase
        self._run.start_batch(batch_idx)
        if self._best and before < Phase.FAKE_QUANT <= self._run.state.phase:
            results.forget_best(trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._run is not None:
            self._run.before_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.gradients.after_backward()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._run is not None:
            self._run.gradients.before_step(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run is not None:
            self._run.end_batch()
        if self._copies is not None:
            self._copies.update()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.leave_batch()
        self._update_copies(trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update_copies(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update_copies(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.end_epoch()
        self._update_copies(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        hooks.follow_swaps(pl_module)  # note the BatchNorms of new copies, before they are swapped back

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, copies = self._run, self._copies
        self._stop()
        hooks.follow_swaps(pl_module)
        if copies is not None:
            copies.finish()
        if tree.state_of(pl_module).phase == Phase.FLOAT:
            warnings.warn(
                f"fit ended before Schedule(start={self._schedule.start!r}), so there is no quantized model. "
                "Start earlier, or train for longer.",
                stacklevel=2,
            )
        else:
            self._finish(trainer, self._dirpath, run)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()
        hooks.release(pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        hooks.release(pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1, "teacher": self._teacher} if self._teacher else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, 1, "checkpoint's QATCallback state")
        self._teacher = state_dict["teacher"] if self._options.distill else {}

    def _stop(self) -> None:
        if self._run is not None:
            self._run.stop()
        self._run = self._copies = None

    def _update_copies(self, trainer: Trainer) -> None:
        if tree.is_prepared(module := trainer.lightning_module):
            (self._copies or Copies(module, _holders(trainer))).update(search=True)

    def _finished(self) -> results.Results:
        if self._results is None:
            raise RuntimeError(
                "There is no quantized model yet: it is made at the end of a fit that reached the schedule's "
                "start. If a fit broke off, use convert(model) or convert(load_checkpoint(model, path))."
            )
        return self._results

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_copies": None, "_results": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _join_lightning()  # a spawned worker is a new program
        vars(self).update(state)


def _holders(trainer: Any) -> list[Callback]:
    """The callbacks that may keep a copy of the model, and evaluate it."""
    return [
        callback
        for callback in trainer.callbacks
        if not isinstance(callback, QATCallback)
        and _SWAP_WEIGHTS.isdisjoint(cls.__name__ for cls in type(callback).__mro__)
    ]


def _check_only_one(trainer: Any) -> None:
    if sum(isinstance(callback, QATCallback) for callback in trainer.callbacks) > 1:
        raise ValueError("The Trainer has several QATCallbacks. Keep one, and give it rules.")


def _join_lightning() -> None:
    """Serve each copy of Lightning that the program has imported: `pytorch_lightning` has its own classes."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if (lightning := sys.modules.get(package)) is not None:
            spawn.extend_launcher(lightning)
            if not issubclass(QATCallback, lightning.Callback):
                QATCallback.__bases__ += (lightning.Callback,)


_join_lightning()  # now too, since `configure_callbacks` may make the callback in the workers only
