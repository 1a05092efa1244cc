"""Telling where a `fit` stands in its schedule."""

import dataclasses
import math
import warnings

from lightning.pytorch import Trainer

from qat_plugin.config.schedule import Phase, Schedule, Time
from qat_plugin.model.state import ModelState


class Clock:
    """Counts from the context's origin: the start of the fit, or the step at which it resumed a float one."""

    def __init__(self, trainer: Trainer, state: ModelState, schedule: Schedule, batch_idx: int) -> None:
        self._trainer, self._state = trainer, state
        if state.origin is None or trainer.global_step == 0:
            state.origin = self._trainer_time(batch_idx)
        self._origin, self._now = state.origin, Time(0, 0)
        # A smoke test should reach conversion, and its few batches leave the real marks no room.
        if trainer.fast_dev_run and schedule.start is not None:  # type: ignore[attr-defined]
            schedule = Schedule(0, None) if schedule.freeze_bn is None else Schedule()
        steps, epochs = (
            math.inf if n is None or n < 0 else n for n in (trainer.max_steps, trainer.max_epochs)
        )
        length = self._length = Time(steps, epochs).since(self._origin)
        optimizers = 1 if trainer.lightning_module.automatic_optimization else max(1, len(trainer.optimizers))
        self._timeline = schedule.resolve(length, self._updates_per_epoch() * optimizers)
        self._freezes_by_default = schedule.freeze_bn == "auto"
        self.freezes_norms = schedule.freeze_bn is not None
        if schedule.start is not None and state.phase < Phase.FAKE_QUANT:
            self._warn_of_late_start(schedule, length)

    @property
    def calibration_steps(self) -> int:
        return self._timeline.calibration_steps

    def calibrate_in(self, steps: int) -> None:
        self._timeline = dataclasses.replace(self._timeline, calibration_steps=steps)

    def phase_at(self, batch_idx: int) -> Phase:
        """Move on to this batch, and return the phase that the schedule gives it."""
        self._now = self._trainer_time(batch_idx).since(self._origin)
        return self._timeline.phase(self._now, self._state.observed_steps)

    def steps_to_start(self) -> float:
        return self._timeline.steps_until(self._timeline.start, self._now)

    def steps_to_reestimate(self) -> float:
        """Until BatchNorm's statistics stop moving: at their freeze, or else at the run's end."""
        if self._freezes_by_default:  # so much training follows that the running average serves better
            return math.inf
        marks = (self._timeline.freeze_bn, self._length)
        return min(self._timeline.steps_until(mark, self._now) for mark in marks)

    def _warn_of_late_start(self, schedule: Schedule, length: Time) -> None:
        start, per_epoch = self._timeline.start, self._timeline.steps_per_epoch
        if math.inf > start.in_steps(per_epoch) > length.in_steps(per_epoch):
            end = f"{length.in_steps(per_epoch):.0f} steps"
        elif math.inf > start.epochs > length.epochs:
            end = f"{length.epochs:g} epochs"
        else:
            return
        warnings.warn(
            f"Schedule(start={schedule.start!r}) lies beyond this run's end, after {end}, so nothing is "
            "trained fake-quantized. Start earlier, or train for longer.",
            stacklevel=2,
        )

    def _trainer_time(self, batch_idx: int) -> Time:
        trainer = self._trainer
        updates = batch_idx // trainer.accumulate_grad_batches
        return Time(trainer.global_step, trainer.current_epoch + updates / self._updates_per_epoch())

    def _updates_per_epoch(self) -> float:
        updates = self._trainer.num_training_batches / self._trainer.accumulate_grad_batches
        return updates if math.isinf(updates) else max(1, math.ceil(updates))
