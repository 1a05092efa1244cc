"""Taking one `fit` through the schedule's phases."""

import dataclasses
import math
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from qat_plugin.config.schedule import Phase, Schedule, Time
from qat_plugin.lightning import distributed
from qat_plugin.lightning.aids import Aids, Options
from qat_plugin.report.errors import read_errors
from qat_plugin.report.plan import describe_plan
from qat_plugin.training import tree
from qat_plugin.training.accuracy.flips import WINDOW, FlipTracker
from qat_plugin.training.context import Context
from qat_plugin.training.learned import ScaleOptimizer
from qat_plugin.training.placement import apply_plan
from qat_plugin.training.ranges import Ranges
from qat_plugin.training.record import Recorder, eagerly, recording
from qat_plugin.training.verify import Verifier


class Run:
    """All that outlasts a fit is in the model's `Context`, so a resumed run starts like any other."""

    def __init__(
        self,
        trainer: Trainer,
        schedule: Schedule,
        batch_idx: int,
        options: Options,
        teacher: dict[str, Tensor],
    ) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.context: Context = tree.context_of(self.module)
        self._freezes_norms, self._verify = schedule.freeze_bn is not None, options.verify
        self.aids = Aids(trainer, options, teacher)
        self._flips = FlipTracker(self.module)
        self._now_in_run = Time(0, 0)
        if self.context.origin is None or trainer.global_step == 0:
            self.context.origin = self._now(batch_idx)
        limits = (
            math.inf if limit in (None, -1) else limit for limit in (trainer.max_steps, trainer.max_epochs)
        )
        optimizers = 1 if self.module.automatic_optimization else max(1, len(trainer.optimizers))
        self._timeline = schedule.resolve(
            Time(*limits).since(self.context.origin), self._updates_per_epoch() * optimizers
        )  # type: ignore[arg-type]
        self._norms = [m for m in self.module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        self._entered: tuple[Phase, int] | None = None
        self._ranges = Ranges(self.module, distributed.reducer(trainer, "MAX"))
        if all(quantizer.dynamic for quantizer in self._ranges.activations):
            # With no range to find, one float step is enough: it records the data flow.
            self._timeline = dataclasses.replace(self._timeline, calibration_steps=1)
        self._optimizer = ScaleOptimizer([])
        self._batch = ExitStack()  # undoes all that holds for one training batch only
        self._recorder: Recorder | None = None
        self._loss_scale: Tensor | float = 1.0
        self._step = trainer.global_step
        self._logs = self._printed = False

    def start_batch(self, batch_idx: int) -> None:
        self._batch.close()
        context, trainer = self.context, self.trainer
        phase = context.phase
        if batch_idx % trainer.accumulate_grad_batches == 0 or self._entered is None:
            self._now_in_run = self._now(batch_idx).since(context.origin or Time(0, 0))
            phase = self._timeline.phase(self._now_in_run, context.observed_steps)
        # A model that has been fake-quantized stays so, whatever the schedule of a later fit.
        phase = max(phase, min(context.phase, Phase.FAKE_QUANT))
        changed = self._entered != (phase, context.generation)
        if changed:
            self._enter(phase)
        self._step = trainer.global_step
        self._logs = bool(trainer.loggers and (changed or self._steps_to_log() == 0))
        self._set(
            in_step=True, measure=changed or self._logs, observe=Phase.FLOAT < phase < Phase.QPARAMS_FROZEN
        )
        # StochasticWeightAveraging's last epoch has no backward: it only estimates BatchNorm's statistics anew.
        if self._freezes_norms and phase >= Phase.BN_FROZEN and not trainer.fit_loop._skip_backward:
            self._freeze_norms()
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            self._loss_scale = scaler.scale(torch.ones((), device=self.module.device))
        self.aids.start_batch(self._batch, batch_idx, self._steps_to_freeze_norms())
        if phase > Phase.FLOAT and not context.planned:
            self._recorder = self._batch.enter_context(recording(self.module))
        elif self._verify and changed:
            self._batch.enter_context(eagerly())
            self._set(probe=Verifier())

    def before_backward(self, loss: Tensor) -> None:
        self.aids.before_backward(loss, self._loss_scale)

    def end_batch(self) -> None:
        self._batch.close()
        self.aids.end_batch()
        if self._recorder is not None:
            records = distributed.gather(self.trainer, self._recorder.record)
            apply_plan(self.module, records, self._recorder.samples)
            self.aids.equalize(records)
            self._recorder = None
            self._enter(self.context.phase)
        if self.trainer.global_step != self._step:
            self._end_step()

    def _end_step(self) -> None:
        context = self.context
        if Phase.FLOAT < context.phase < Phase.QPARAMS_FROZEN:
            self._optimizer.step(self._loss_scale)
            self._ranges.commit()
            self._follow_learned()
        if 0 < self._steps_to_freeze_norms() <= self.trainer.global_step - self._step:
            self.aids.reestimate([norm for norm in self._norms if norm.training])
        if context.planned and not self._printed:
            self._printed = True
            self.module.print(describe_plan(self.module))
        if self.trainer.loggers and context.quantize and self._steps_to_log() < WINDOW:
            self._flips.note()
        if self._logs:
            self._log()

    def stop(self) -> None:
        self._batch.close()
        self._optimizer.stop()
        self._ranges.discard()
        self._ranges.warn_of_odd_batches()

    def _enter(self, phase: Phase) -> None:
        context = self.context
        self._ranges = Ranges(self.module, distributed.reducer(self.trainer, "MAX"))
        for quantizer in self._ranges.quantizers:
            quantizer.move(self.module.device)
        context.quantize = False
        if phase >= Phase.FAKE_QUANT:
            self._ranges.end_calibration()
            (self._ranges.freeze_weights if phase == Phase.QPARAMS_FROZEN else self._ranges.thaw_weights)()
        context.phase = phase
        self._entered = (phase, context.generation)
        self._follow_learned()
        self._ranges.warn_of_odd_batches()

    def _follow_learned(self) -> None:
        """Keep the optimizer on the scales that learn now. A layer that first runs late joins late."""
        learning = Phase.FAKE_QUANT <= self.context.phase < Phase.QPARAMS_FROZEN
        wanted = [q for q in self._ranges.quantizers if q.learned and q.scale is not None] if learning else []
        if wanted != self._optimizer.quantizers or self._optimizer.is_stale:
            self._optimizer.stop()
            self._optimizer = ScaleOptimizer(wanted, distributed.reducer(self.trainer, "SUM"))

    def _freeze_norms(self) -> None:
        """For this batch only, so that between batches every module is in the mode that its owner chose."""
        for norm in self._norms:
            if norm.training and norm.track_running_stats:
                vars(norm)["training"] = False
                self._batch.callback(vars(norm).__setitem__, "training", True)

    def _set(self, **switches: Any) -> None:
        self._batch.callback(vars(self.context).update, {key: getattr(self.context, key) for key in switches})
        vars(self.context).update(switches)

    def _log(self) -> None:
        metrics = {"qat/phase": float(self.context.phase)}
        if errors := read_errors(self._ranges.quantizers).values():
            decibels, clipped = zip(*errors, strict=True)
            metrics |= {"qat/sqnr_db": fmean(decibels), "qat/sqnr_db_worst": min(decibels)}
            metrics |= {"qat/clipped": fmean(clipped), "qat/clipped_worst": max(clipped)}
        metrics |= {f"qat/flipping/{name}": share for name, share in self._flips.shares().items()}
        for logger in self.trainer.loggers:
            logger.log_metrics(metrics, step=self._logger_step())
        self._ranges.warn_of_odd_batches()

    def _steps_to_log(self) -> float:
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return -(self._logger_step() + 1) % every if every else math.inf

    def _steps_to_freeze_norms(self) -> float:
        return self._timeline.steps_until(self._timeline.freeze_bn, self._now_in_run)

    def _logger_step(self) -> int:
        return self.trainer.fit_loop.epoch_loop._batches_that_stepped

    def _now(self, batch_idx: int) -> Time:
        updates = batch_idx // self.trainer.accumulate_grad_batches
        return Time(
            self.trainer.global_step, self.trainer.current_epoch + updates / self._updates_per_epoch()
        )

    def _updates_per_epoch(self) -> float:
        updates = self.trainer.num_training_batches / self.trainer.accumulate_grad_batches
        return updates if math.isinf(updates) else max(1, math.ceil(updates))
