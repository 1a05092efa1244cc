"""From a fake-quantized model to the integer one."""

from typing import Any, TypeVar, cast

import torch
from torch import nn

from qat_plugin.config.engines import engine_limits
from qat_plugin.inference import engines
from qat_plugin.inference.assemble import Parts, assemble, refresh_weights
from qat_plugin.inference.modules import FoldedNorm, OutputQuantizer
from qat_plugin.inference.stored import FrozenQuantizer, PackedWeight
from qat_plugin.inference.unit import IntegerUnit
from qat_plugin.training import tree
from qat_plugin.training.context import Context
from qat_plugin.training.folding import norm_affine
from qat_plugin.training.placement import sites
from qat_plugin.training.quantizer import ActivationQuantizer, Qparams
from qat_plugin.training.swapping import evaluating
from qat_plugin.training.unit import FakeQuantUnit

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, engine: str | None = None) -> Model:
    """Return a copy of a prepared model that runs on integer kernels: float in, float out, on the CPU.

    Args:
        engine: Where to run it. By default, the engine that it was prepared for.
    """
    context: Context = tree.context_of(model)
    limits = context.limits if engine is None else engine_limits(engine)
    engines.resolve_engine(limits.engine)
    for _, _, unit in tree.units(model):
        limits.check(unit.scheme)
    if not context.observed_steps and not all(site.quantizer.ready for _, site in sites(model)):
        raise ValueError(
            "The model's activations have no ranges yet. Call calibrate(model, batches), or fit it with "
            "QATCallback, before convert."
        )
    with evaluating(model), torch.inference_mode(False), torch.no_grad():
        return cast(Model, assemble(model, _parts(model, limits.engine)))


def _parts(model: nn.Module, engine: str) -> Parts:
    parts = Parts(engine)
    names = tree.names_of(model)
    ties: dict[Any, PackedWeight] = {}
    for module in model.modules():
        refresh_weights(module)
    for name, layer, attached in tree.attachments(model):
        if attached.float_reason is not None:
            parts.float_reasons[name] = attached.float_reason
        if attached.output is not None and (qparams := _qparams(attached.output.quantizer)):
            parts.outputs[name] = (attached.output.quantizer.spec, OutputQuantizer.encode(*qparams))
        for key, unit in attached.units.items():
            integer = parts.units.setdefault(name, {})[key] = IntegerUnit(
                tree.unit_name(name, key),
                unit.slot,
                _packed(layer, unit, ties),
                _input(unit),
                engine=engine,
                dtype=getattr(layer, unit.slot.weight).dtype,
                feeds_codes=unit.feeds_codes,
            )
            if unit.norm is not None:
                gain, shift = (tensor.cpu() for tensor in norm_affine(unit.norm))
                norm = FoldedNorm({"gain": gain, "shift": shift})
                if unit.norm in names:
                    integer.fold(parts.norms.setdefault(names[unit.norm], norm))
                elif unit.trains_folded:
                    raise ValueError(
                        f"{unit.name} was trained with its BatchNorm; convert a module that holds both."
                    )
    return parts


def _packed(layer: Any, unit: FakeQuantUnit, ties: dict[Any, PackedWeight]) -> PackedWeight | None:
    if unit.scheme.weight is None:
        return None
    if not unit.weight_source(layer).sum().isfinite():
        raise ValueError(
            f"The weight of {unit.name} holds inf or NaN. Training diverged; convert an earlier checkpoint."
        )
    packed = PackedWeight.encode(unit.scheme.weight, unit.shape, *unit.weight_codes(layer))
    if (parameter := layer._parameters.get(unit.slot.weight)) is None:
        return packed
    # Tied weights that came out the same are stored once.
    twin = ties.setdefault((parameter, unit.slot.rows, unit.scheme.weight, unit.shape), packed)
    same = twin is packed or all(map(torch.equal, twin.buffers(), packed.buffers()))
    return twin if same else packed


def _input(unit: FakeQuantUnit) -> FrozenQuantizer | None:
    if unit.input is None or not unit.input.quantizer.ready:
        return None
    assert unit.slot.input_axis is not None
    return FrozenQuantizer.encode(
        unit.input.quantizer.spec, unit.slot.input_axis, _qparams(unit.input.quantizer)
    )


def _qparams(quantizer: ActivationQuantizer) -> Qparams | None:
    return None if quantizer.scale is None else quantizer.qparams(quantizer.scale)
