"""Taking one `fit` through the schedule's phases."""

import math
import warnings
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from qat_plugin.config.schedule import Phase, Schedule
from qat_plugin.lightning import host, norms
from qat_plugin.lightning.aids import Aids, Options
from qat_plugin.lightning.clock import Clock
from qat_plugin.model import sharding, tree
from qat_plugin.model.flow.record import Recorder, eagerly, recording
from qat_plugin.model.state import ModelState
from qat_plugin.report.errors import read_errors
from qat_plugin.report.history import History
from qat_plugin.report.summary import describe_plan
from qat_plugin.training.placement import apply_plan
from qat_plugin.training.quantizers.learned import ScaleOptimizer
from qat_plugin.training.quantizers.ranges import Ranges
from qat_plugin.training.quantizers.scale_gradients import ScaleGradients
from qat_plugin.training.quantizers.verify import Verifier
from qat_plugin.training.techniques.flips import WINDOW, FlipTracker


class Run:
    """All that outlasts a fit is in the model's `ModelState`, so a resumed run starts like any other."""

    def __init__(
        self,
        trainer: Trainer,
        schedule: Schedule,
        batch_idx: int,
        options: Options,
        teacher: dict[str, Tensor],
    ) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.state: ModelState = tree.state_of(self.module)
        self._verify = options.verify
        self.aids = Aids(trainer, options, teacher)
        self._flips = FlipTracker(self.module)
        self.history = History()
        self._clock = Clock(trainer, self.state, schedule, batch_idx)
        # With nothing quantized, training goes exactly as it would without the plugin.
        self._norms = list(norms.find(self.module).values()) if any(tree.weight_ops(self.module)) else []
        self._entered: tuple[Phase, int] | None = None
        self._ranges = Ranges(self.module, host.reducer(trainer, "MAX"))
        if options.compensate:
            # It sees no inputs on the step that records the data flow.
            self._clock.calibrate_in(max(2, self._clock.calibration_steps))
        elif all(quantizer.dynamic for quantizer in self._ranges.activations):
            # With no range to find, one float step is enough: it records the data flow.
            self._clock.calibrate_in(1)
        self._optimizer, self.gradients = ScaleOptimizer([]), ScaleGradients(self.module)
        self._batch = ExitStack()  # undoes all that holds for one training batch only
        self._recorder: Recorder | None = None
        self._loss_scale: Tensor | float = 1.0
        self._step = trainer.global_step
        self._logs = self._printed = False
        # Each phase has graphs of its own, and past its limit torch.compile would go on eagerly.
        limit = torch._dynamo.config.recompile_limit * len(Phase)
        self._fit = ExitStack()
        self._fit.enter_context(torch._dynamo.config.patch(recompile_limit=limit))

    def start_batch(self, batch_idx: int) -> None:
        self._batch.close()
        state, trainer = self.state, self.trainer
        phase = state.phase
        if batch_idx % trainer.accumulate_grad_batches == 0 or self._entered is None:
            phase = self._clock.phase_at(batch_idx)
        # A model that has been fake-quantized stays so, whatever the schedule of a later fit.
        phase = max(phase, min(state.phase, Phase.FAKE_QUANT))
        changed = self._entered != (phase, state.generation)
        if changed:
            self._enter(phase)
        self.gradients.follow(trainer.optimizers)
        self._step = trainer.global_step
        self._logs = bool(trainer.loggers and (changed or self._steps_to_log() == 0))
        self._set(
            in_step=True, measure=changed or self._logs, observe=Phase.FLOAT < phase < Phase.QPARAMS_FROZEN
        )
        if self._clock.freezes_norms and phase >= Phase.BN_FROZEN and not self._only_estimates_norms:
            norms.freeze(self._norms, self._batch)
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            self._loss_scale = scaler.scale(torch.ones((), dtype=torch.float32, device=self.module.device))
        self.aids.start_batch(self._batch, batch_idx, self._clock.steps_to_reestimate())
        self.aids.watch_inputs(self._batch, self._clock.steps_to_start())
        if phase > Phase.FLOAT and not state.planned:
            self._recorder = self._batch.enter_context(recording(self.module))
        elif self._verify and changed:
            self._batch.enter_context(eagerly())
            self._set(probe=Verifier())

    def before_backward(self, loss: Tensor) -> None:
        self.aids.before_backward(loss, self._loss_scale)
        self.gradients.before_backward()

    def end_batch(self) -> None:
        self._batch.close()
        self.aids.end_batch()
        if self._recorder is not None:
            self._plan(self._recorder)
        if self.trainer.global_step != self._step:
            self._end_step()

    def leave_batch(self) -> None:
        """A module can end an epoch from `on_train_batch_start`, and then the batch has no end."""
        self._batch.close()
        self._recorder = None

    def end_epoch(self) -> None:
        self.leave_batch()
        if self.state.planned and not self.state.observed_steps and self._ranges.activations:
            warnings.warn(
                "A whole epoch went by without an optimizer step that the Trainer counts, and the schedule "
                "counts those. Step the optimizers from self.optimizers(), without use_pl_optimizer=False.",
                stacklevel=2,
            )
            self._ranges.commit()

    def _plan(self, recorder: Recorder) -> None:
        self._recorder = None
        records = host.gather(self.trainer, recorder.record)
        # A step may skip its batch before it calls any layer. The next one is then recorded.
        if any(record.calls or record.nodes for record in records):
            apply_plan(self.module, records, recorder.samples)
            self.aids.equalize(records)
            self._enter(self.state.phase)

    def _end_step(self) -> None:
        state = self.state
        if Phase.FLOAT < state.phase < Phase.QPARAMS_FROZEN:
            if not self._only_estimates_norms:
                self._optimizer.step(self._loss_scale, self.gradients.take())
            self._ranges.commit()
            self._follow_learned()
        if 0 < self._clock.steps_to_reestimate() <= self.trainer.global_step - self._step:
            self.aids.reestimate([norm for norm in self._norms if norm.training])
        self.history.note(self.trainer.global_step, self._ranges)
        if state.planned and not self._printed:
            self._printed = True
            self.module.print(describe_plan(self.module))
        if self.trainer.loggers and state.quantize and self._steps_to_log() < WINDOW:
            self._flips.note()
        else:
            self._flips.forget()
        if self._logs:
            self._log()

    def stop(self) -> None:
        self._batch.close()
        self._fit.close()
        self.gradients.stop()
        self._optimizer.stop()
        self._ranges.discard()
        self._ranges.warn_of_odd_batches()

    def _enter(self, phase: Phase) -> None:
        state = self.state
        self._ranges = Ranges(self.module, host.reducer(self.trainer, "MAX"))
        for quantizer in self._ranges.quantizers:
            quantizer.move(self.module.device)
        sharding.note_param_dtypes(self.module)
        state.quantize = False
        if state.phase < Phase.BN_FROZEN <= phase:
            norms.share_statistics(self.trainer)
        if phase >= Phase.FAKE_QUANT:
            self.aids.compensate()
            self._ranges.end_calibration()
            (self._ranges.freeze_weights if phase == Phase.QPARAMS_FROZEN else self._ranges.thaw_weights)()
        state.phase = phase
        self._entered = (phase, state.generation)
        self._follow_learned()
        self._ranges.warn_of_odd_batches()

    def _follow_learned(self) -> None:
        """Keep the optimizer on the scales that learn now. A layer that first runs late joins late."""
        learning = Phase.FAKE_QUANT <= self.state.phase < Phase.QPARAMS_FROZEN
        wanted = [q for q in self._ranges.quantizers if q.learned and q.scale is not None] if learning else []
        if wanted != self._optimizer.quantizers or self._optimizer.is_stale:
            self.gradients.stop()
            self._optimizer.stop()
            self._optimizer = ScaleOptimizer(wanted, host.reducer(self.trainer, "SUM"))
            self.gradients = ScaleGradients(self.module, wanted)

    @property
    def _only_estimates_norms(self) -> bool:
        """StochasticWeightAveraging's last epoch has no backward: it finds BatchNorm's statistics anew."""
        return self.trainer.fit_loop._skip_backward

    def _set(self, **switches: Any) -> None:
        self._batch.callback(vars(self.state).update, {key: getattr(self.state, key) for key in switches})
        vars(self.state).update(switches)

    def _log(self) -> None:
        metrics = {"qat/phase": float(self.state.phase)}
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

    def _logger_step(self) -> int:
        return self.trainer.fit_loop.epoch_loop._batches_that_stepped
