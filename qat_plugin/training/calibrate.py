"""Setting ranges without a Trainer."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from qat_plugin.config.values import check_flags
from qat_plugin.model import tree
from qat_plugin.model.calls import aside
from qat_plugin.model.flow.record import recording
from qat_plugin.model.state import ModelState
from qat_plugin.training.placement import apply_plan
from qat_plugin.training.quantizers.ranges import Ranges
from qat_plugin.training.techniques import equalization
from qat_plugin.training.techniques.compensation import Compensation

Model = TypeVar("Model", bound=nn.Module)


def calibrate(
    model: Model, batches: Iterable[Any], *, equalize: bool = False, compensate: bool = False
) -> Model:
    """Record the data flow and set ranges, and return the model. It runs in eval mode, without gradients.

    Args:
        batches: Inputs to `forward`: each a tensor, a tuple of arguments or a dict of keywords.
        equalize: First even out ranges between neighbouring layers. This changes weights, not the function.
        compensate: Move the weights of Linears so that their rounding errors cancel on these inputs.
    """
    check_flags(equalize=equalize, compensate=compensate)
    state: ModelState = tree.state_of(model)
    if equalize and state.planned:
        raise ValueError(
            "equalize would spoil the ranges that this model has. Use it on a freshly prepared one."
        )
    ranges, steps_before = Ranges(model), state.observed_steps
    compensation = Compensation(model)
    with torch.inference_mode(False), aside(model, quantize=False, observe=True):
        for batch in batches:
            if records := not state.planned:
                ranges = _plan(model, batch, equalize)
            # The recording pass comes before equalizing, and its inputs are not watched.
            if not records or equalize or compensate:
                state.watch = compensation.watch if compensate else None
                call(model, batch)
            ranges.commit()
    if state.observed_steps == steps_before:
        raise ValueError("calibrate got no batches. Pass some of the training inputs, such as [x1, x2].")
    if compensate:
        with torch.inference_mode(False):
            state.notes += compensation.apply()
    ranges.end_calibration()
    ranges.warn_of_odd_batches()
    return model


def call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _plan(model: nn.Module, batch: Any, equalize: bool) -> Ranges:
    with recording(model) as recorder:
        call(model, batch)
    apply_plan(model, [recorder.record], recorder.samples)
    ranges = Ranges(model)
    if equalize:
        ranges.state.notes = equalization.equalize(model, [recorder.record], partial(call, model, batch))
        ranges.discard()
    return ranges
