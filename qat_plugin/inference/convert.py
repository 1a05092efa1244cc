"""From a fake-quantized model to the integer one."""

import warnings
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from qat_plugin.config.engines import engine_limits
from qat_plugin.inference import engines
from qat_plugin.inference.assemble import Parts, assemble, refresh_weights
from qat_plugin.inference.modules import FoldedNorm, OutputQuantizer
from qat_plugin.inference.stored import FrozenQuantizer, PackedWeight
from qat_plugin.inference.unit import IntegerUnit
from qat_plugin.training import changes, tree
from qat_plugin.training.context import Context
from qat_plugin.training.first_call import stand_in_for_first_call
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
    for _, _, unit in tree.units(model, with_copies=True):
        limits.check(unit.scheme)
    if not context.observed_steps and not all(site.quantizer.ready for _, site in sites(model)):
        raise ValueError(
            "The model's activations have no ranges yet. Call calibrate(model, batches), or fit it with "
            "QATCallback, before convert."
        )
    with evaluating(model), torch.inference_mode(False), torch.no_grad():
        changes.check_layers(model)
        stand_in_for_first_call(model)
        return cast(Model, assemble(model, _parts(model, limits.engine)))


def _parts(model: nn.Module, engine: str) -> Parts:
    parts = Parts(engine)
    names = tree.names_of(model)
    ties: dict[Any, PackedWeight] = {}
    for module in model.modules():
        refresh_weights(module)
    if added := changes.added_layers(model):
        warnings.warn(changes.describe_added(added), stacklevel=4)
        parts.float_reasons = dict.fromkeys(added, "it came into the model after prepare")
    unquantized = _unquantized_copies(model)
    for name, layer, attached in tree.attachments(model, with_copies=True):
        if layer in unquantized:
            if attached.units or attached.float_reason:
                parts.float_reasons[name] = "it is in a copy from before fake quantization began"
            continue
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


def _unquantized_copies(model: nn.Module) -> set[nn.Module]:
    """The modules of the copies that compute in float, such as a frozen teacher."""
    modules: set[nn.Module] = set()
    for name, copy in tree.copies(model).items():
        context: Context = tree.context_of(copy)
        if not context.quantize:
            modules.update(copy.modules())
        elif not context.observed_steps and not all(site.quantizer.ready for _, site in sites(copy)):
            warnings.warn(
                f"{name!r} was copied before there were ranges, so its activations stay float. Copy it "
                "after calibrate, or calibrate it too.",
                stacklevel=5,
            )
    return modules


def _packed(layer: Any, unit: FakeQuantUnit, ties: dict[Any, PackedWeight]) -> PackedWeight | None:
    if unit.scheme.weight is None:
        return None
    if not _is_finite(unit.weight_source(layer)):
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


def _is_finite(weight: Tensor) -> bool:
    """By its extremes, which need no memory and, unlike a sum, cannot overflow."""
    return weight.numel() == 0 or bool(torch.stack(weight.aminmax()).isfinite().all())


def _input(unit: FakeQuantUnit) -> FrozenQuantizer | None:
    if unit.input is None or not unit.input.quantizer.ready:
        return None
    assert unit.slot.input_axis is not None
    return FrozenQuantizer.encode(
        unit.input.quantizer.spec, unit.slot.input_axis, _qparams(unit.input.quantizer)
    )


def _qparams(quantizer: ActivationQuantizer) -> Qparams | None:
    return None if quantizer.scale is None else quantizer.qparams(quantizer.scale)
