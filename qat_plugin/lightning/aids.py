"""The accuracy techniques' share of a fit: distillation, equalization, compensation and re-estimation."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from lightning.pytorch import Trainer
from torch import Tensor, nn

from qat_plugin.config.schedule import Phase
from qat_plugin.lightning import host, norms
from qat_plugin.model import tree
from qat_plugin.model.calls import Call, CallCatcher, aside
from qat_plugin.model.flow.record import Record, eagerly
from qat_plugin.model.state import ModelState
from qat_plugin.report.scores import ClassAxes, find_class_axes
from qat_plugin.training.quantizers.ranges import Ranges
from qat_plugin.training.techniques import compensation, reestimation
from qat_plugin.training.techniques.distillation import Distilled, distill
from qat_plugin.training.techniques.equalization import equalize


@dataclass(frozen=True)
class Options:
    verify: bool
    distill: Distilled | None
    equalize: bool
    compensate: bool

    def check(self, trainer: Trainer) -> None:
        sharded = "ModelParallelStrategy" in host.strategy_names(trainer)
        if sharded and (self.distill or self.equalize or self.compensate):
            raise ValueError(
                "distill, equalize and compensate need whole weights, which ModelParallelStrategy shards. "
                "Use DDP."
            )
        if self.distill and len(trainer.optimizers) > 1:
            raise ValueError(
                "distill adds to the loss, and with several optimizers there are several. Leave it out."
            )
        if self.distill and _is_compiled(trainer.lightning_module):
            warnings.warn("distill hooks into every step, so this fit runs uncompiled.", stacklevel=2)
        averages = {"WeightAveraging", "StochasticWeightAveraging"}
        kinds = {cls.__name__ for it in trainer.callbacks for cls in type(it).__mro__}  # type: ignore[attr-defined]
        if self.equalize and kinds & averages:
            raise ValueError(
                "equalize rescales weights, which must not be averaged with earlier ones. Equalize before "
                "the fit, with calibrate(prepare(model), batches, equalize=True)."
            )


def _is_compiled(model: nn.Module) -> bool:
    marks = ("_compiler_ctx", "_compiled_call_impl", "dynamo_ctx")
    return any(vars(module).get(mark) for module in model.modules() for mark in marks)


class Aids:
    def __init__(self, trainer: Trainer, options: Options, teacher: dict[str, Tensor]) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.state: ModelState = tree.state_of(self.module)
        self._options = options
        if options.equalize and self.state.planned and not self.state.notes:
            warnings.warn(
                "equalize has no effect on a model that has its ranges already. Use it on a float one.",
                stacklevel=2,
            )
        compensated = any(quantizer.pinned for quantizer in Ranges(self.module).quantizers)
        if options.compensate and self.state.phase >= Phase.FAKE_QUANT and not compensated:
            warnings.warn(
                "compensate has no effect on a model that is fake-quantized already. Use it on a float one.",
                stacklevel=2,
            )
        wanted = options.compensate and self.state.phase < Phase.FAKE_QUANT
        self._compensation = compensation.Compensation(self.module) if wanted else None
        self._teacher = {name: tensor.to(self.module.device) for name, tensor in teacher.items()}
        self._catcher = CallCatcher(self.module)
        self._recent: list[list[Call]] = []
        self._reestimates = norms.need_reestimating(self.module)
        self._keeps = False
        self.sample: list[Call] = []  # the calls of this fit's first batch with quantizers at work
        self.class_axes: ClassAxes = {}  # of the outputs of those calls

    def start_batch(self, batch: ExitStack, batch_idx: int, steps_to_reestimate: float) -> None:
        quantizing = self.state.phase >= Phase.FAKE_QUANT
        if batch_idx == 0:  # so that a run resumed at this epoch has the same batches
            self._recent = []
        self._keeps = self._reestimates and quantizing and 0 < steps_to_reestimate <= reestimation.BATCHES
        wants_sample = self.state.phase > Phase.FLOAT and not self.sample
        if self._keeps or wants_sample or (quantizing and self._options.distill):
            batch.enter_context(eagerly())  # compiled code would miss the hooks, or compile for each batch
            batch.enter_context(self._catcher.catching())

    def watch_inputs(self, batch: ExitStack, steps_to_start: float) -> None:
        # The step that records the data flow is left out: its products are counted, and it may equalize.
        records = self.state.phase > Phase.FLOAT and not self.state.planned
        if self._compensation is not None and steps_to_start <= compensation.STEPS and not records:
            batch.enter_context(eagerly())
            batch.callback(setattr, self.state, "watch", None)
            self.state.watch = self._compensation.watch

    def compensate(self) -> None:
        if self._compensation is not None:
            notes = self._compensation.apply(host.reducer(self.trainer, "SUM"))
            self.state.notes += notes
            self._compensation = None
            self.module.print("\n".join(notes))

    def before_backward(self, loss: Tensor, loss_scale: Tensor | float) -> None:
        # Activation checkpointing calls modules again in backward.
        self._catcher.listening = False
        if self._catcher.caught and not self.sample:
            self.class_axes |= find_class_axes(loss, self._catcher.caught)
        if self._options.distill and self.state.phase >= Phase.FAKE_QUANT:
            # Lightning runs backward on this very tensor, already scaled and divided for accumulation.
            weight, caught = loss_scale / self.trainer.accumulate_grad_batches, self._catcher.caught
            with self.trainer.precision_plugin.forward_context():
                added = distill(self.module, self._teacher, caught, self._options.distill, loss, weight)
            self._catcher.caught = [(call, None) for call, _ in caught]
            if not added and self.state.first_time("no distillation"):
                warnings.warn(
                    "distill has no effect: the model returned no float tensor with a gradient, other than "
                    "a scalar. Have it return its logits too.",
                    stacklevel=2,
                )

    def end_batch(self) -> None:
        caught, self._catcher.caught = self._catcher.caught, []
        if self._keeps or not self.sample:
            calls = [call.to("cpu") for call, _ in caught]
            self.sample = self.sample or calls
            self._recent = [*self._recent[1 - reestimation.BATCHES :], calls] if self._keeps else []

    def equalize(self, records: Sequence[Record]) -> None:
        if not self._options.equalize:
            return

        def run() -> None:
            with self.trainer.precision_plugin.forward_context():
                for call in self.sample:
                    call.to(self.module.device).on(self.module)

        self.state.notes = equalize(self.module, records, run, host.reducer(self.trainer, "MAX"))
        Ranges(self.module).discard()
        if self._compensation is not None:  # the inputs that it has seen are no longer the layers'
            self._compensation = compensation.Compensation(self.module)
        with aside(self.module, observe=True):
            run()

    def reestimate(self, live: Sequence[nn.modules.batchnorm._BatchNorm]) -> None:
        recent, self._recent = self._recent, []
        if live and len(recent) >= reestimation.FEWEST_BATCHES:
            with self.trainer.precision_plugin.forward_context():
                calls = [call for calls in recent for call in calls]
                reestimation.reestimate(self.module, live, calls, self.module.device)
