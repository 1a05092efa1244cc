"""A prepared model's quantizer state as plain data, which `torch.load(weights_only=True)` reads."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat_plugin.config.engines import engine_limits
from qat_plugin.config.schedule import Phase, Time
from qat_plugin.config.specs import spec_from_data, spec_to_data
from qat_plugin.training import sharding, tree
from qat_plugin.training.compatibility import (
    Snapshot,
    check_fits,
    check_same_schemes,
    check_version,
    choices_in,
    damage_reported,
    scheme_to_data,
)
from qat_plugin.training.context import Context
from qat_plugin.training.placement import set_output, sites
from qat_plugin.training.quantizer import ActivationQuantizer, Quantizer
from qat_plugin.training.sites import Site
from qat_plugin.training.swapping import Choice, install, leave_float

KEY = "qat_plugin"
VERSION = 1
_TENSORS = ("scale", "zero_point", "scale_moments", "zero_point_moments", "range", "count", "rejected")


def take(model: nn.Module) -> Snapshot:
    context: Context = tree.context_of(model)
    names = tree.names_of(model)
    owners: dict[Quantizer, str] = {}
    for name, site in sites(model):
        owners.setdefault(site.quantizer, name)
    quantizers = {name: quantizer for quantizer, name in owners.items()} | {
        f"{name}:weight": unit.weight_quantizer
        for name, _, unit in tree.units(model)
        if unit.weight_quantizer
    }
    copies = {
        name: {**take(copy), "quantize": tree.context_of(copy).quantize}
        for name, copy in tree.copies(model).items()
    }
    return {
        **({"copies": copies} if copies else {}),
        "version": VERSION,
        "engine": context.limits.engine,
        "seven_bit_weights": context.limits.seven_bit_weights,
        "phase": context.phase.name,
        "origin": context.origin and list(context.origin),
        "planned": context.planned,
        "notes": list(context.notes),
        **({"range_notes": list(context.range_notes)} if context.range_notes else {}),
        "observed_steps": context.observed_steps,
        "float_products": dict(context.float_products),
        "modules": {
            name: {
                "scheme": scheme_to_data(it.scheme),
                "float_reason": it.float_reason,
                "excluded": it.excluded,
                **({"float_output": True} if it.float_output else {}),
            }
            for name, _, it in tree.attachments(model)
            if it.scheme or it.float_reason or it.excluded or it.float_output
        },
        "units": {
            name: {
                "shape": list(unit.shape),
                "norm": names.get(unit.norm),
                "fused": unit.fused,
                "feeds_codes": unit.feeds_codes,
                "multiply_adds": unit.multiply_adds,
                **sharding.dtypes_to_data(unit.param_dtypes),
            }
            for name, _, unit in tree.units(model)
        },
        "sites": {
            name: {"quantizer": owners[site.quantizer], "follows": site.follows, "bounds": site.bounds}
            for name, site in sites(model)
        },
        "quantizers": {name: _quantizer_to_data(quantizer) for name, quantizer in quantizers.items()},
    }


def restore(model: nn.Module, snapshot: Snapshot) -> None:
    """Give a model this state. A float one is prepared for it; a prepared one needs the same schemes."""
    check_version(snapshot, VERSION, "quantizer state")
    with damage_reported("The quantizer state"), torch.inference_mode(False):
        choices = choices_in(snapshot)
        check_fits(model, snapshot)
        if tree.is_prepared(model):
            asked = {
                name: Choice(it.scheme, float_output=it.float_output)
                for name, _, it in tree.attachments(model)
            }
            check_same_schemes(snapshot, asked, tree.context_of(model).limits.seven_bit_weights)
        else:
            limits = engine_limits(snapshot["engine"], full_range_weights=not snapshot["seven_bit_weights"])
            install(model, choices, Context(limits))
            keep_in_state_dict(model)
        _restore_state(model, choices, snapshot)
        _restore_copies(model, snapshot.get("copies", {}))


def reset(model: nn.Module) -> None:
    """Forget the plan and every range, as if the model had just been prepared."""
    choices = {}
    for name, module, it in list(tree.attachments(model)):
        choices[name] = Choice(
            it.scheme, None if it.scheme else it.float_reason, it.excluded, it.float_output
        )
        set_output(module, None)
    context: Context = tree.context_of(model)
    vars(context).update(vars(Context(context.limits, generation=context.generation + 1)))
    install(model, choices, context)


def origin_in(snapshot: Snapshot) -> Time | None:
    return None if snapshot["origin"] is None else Time(*snapshot["origin"])


def keep_in_state_dict(model: nn.Module) -> None:
    """Carry the state in `state_dict()`'s metadata: the keys stay those of the float model."""
    for _, module, attached in tree.attachments(model):
        if attached.context is not None:
            module.register_state_dict_post_hook(_on_state_dict)
            module.register_load_state_dict_pre_hook(_on_load_state_dict)


def _on_state_dict(module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any]) -> None:
    # Once a call: for the module that was asked, or for a prepared part of a float one.
    if not prefix or tree.attach(module).root:
        metadata[KEY] = take(module)


def _on_load_state_dict(
    module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    context: Context | None = tree.context_of(module) if KEY in metadata or not prefix else None
    if KEY in metadata:
        restore(module, metadata[KEY])
    elif (
        context and context.observed_steps and not context.in_trainer and context.first_time("plain weights")
    ):
        warnings.warn(
            "This state_dict holds no quantizer state, so the scales stay as they are. To keep scales, save "
            "a prepared model's state_dict() with torch.save as it is, without copying it into a new dict.",
            stacklevel=2,
        )


def _restore_state(model: nn.Module, choices: Mapping[str, Choice], snapshot: Snapshot) -> None:
    context: Context = tree.context_of(model)
    modules = tree.named_modules(model)
    for name, choice in choices.items():
        if choice.scheme and choice.float_reason:
            leave_float(modules[name], choice.float_reason)
    for _, module, _ in list(tree.attachments(model)):
        set_output(module, None)
    shared: dict[str, ActivationQuantizer] = {}

    def site(name: str, channel_axis: int = 1, channels: int = 1) -> Site:
        entry = snapshot["sites"][name]
        if (owner := entry["quantizer"]) not in shared:
            data = snapshot["quantizers"][owner]
            spec = spec_from_data(data["spec"])
            assert spec is not None
            shared[owner] = ActivationQuantizer(owner, spec, channel_axis, channels, context)
            _load_quantizer(shared[owner], data, shared[owner].range.shape[1:])
        bounds = entry["bounds"]
        return Site(shared[owner], entry["follows"], None if bounds is None else (bounds[0], bounds[1]))

    for name, layer, unit in list(tree.units(model)):
        if name not in snapshot["units"]:  # `check_fits` allows that of some registered weights
            del tree.attach(layer).units[unit.slot.key]
            continue
        entry = snapshot["units"][name]
        unit.param_dtypes = sharding.dtypes_from_data(entry)
        unit.norm = None if entry["norm"] is None else modules[entry["norm"]]
        unit.fused, unit.feeds_codes, unit.multiply_adds = (
            entry["fused"],
            entry["feeds_codes"],
            entry["multiply_adds"],
        )
        if unit.weight_quantizer is not None:
            _load_quantizer(unit.weight_quantizer, snapshot["quantizers"][f"{name}:weight"], unit.scale_shape)
        if unit.input is not None:
            unit.input = site(f"{name}:input", unit.slot.input_axis, unit.shape[1] * unit.slot.groups)
    for name in snapshot["sites"]:
        if name.endswith(":output"):
            set_output(modules[name.removesuffix(":output")], site(name))
    context.planned, context.observed_steps = snapshot["planned"], snapshot["observed_steps"]
    context.phase, context.origin = Phase[snapshot["phase"]], origin_in(snapshot)
    context.float_products = dict(snapshot["float_products"])
    context.notes, context.range_notes = list(snapshot["notes"]), tuple(snapshot.get("range_notes", ()))
    context.generation += 1


def _restore_copies(model: nn.Module, states: Mapping[str, Snapshot]) -> None:
    """One that the model lacks is passed over, since a hook may build it later."""
    modules, context = tree.named_modules(model), tree.context_of(model)
    for name in states.keys() & modules.keys():
        restore(modules[name], states[name])
        if (own := tree.context_of(modules[name])) is not context:
            own.copy_depth, own.quantize = context.copy_depth + 1, states[name]["quantize"]


def _quantizer_to_data(quantizer: Quantizer) -> dict[str, Any]:
    tensors = {key: getattr(quantizer, key, None) for key in _TENSORS}
    return {
        "spec": spec_to_data(quantizer.spec),
        "observes": getattr(quantizer, "observes", False),
        "settled": quantizer.settled,
        **{key: value.detach().to("cpu", copy=True) for key, value in tensors.items() if value is not None},
    }


def _load_quantizer(quantizer: Quantizer, data: dict[str, Any], scale_shape: tuple[int, ...]) -> None:
    scale: Tensor | None = data.get("scale")
    if scale is not None and (scale.shape != scale_shape or not (scale.isfinite() & (scale > 0)).all()):
        raise ValueError(
            f"The saved scale of {quantizer.name} is damaged: it must be positive, and have the shape "
            f"{tuple(scale_shape)}. Restore the file from a copy."
        )
    shapes = {"zero_point": scale_shape, "range": (2, *scale_shape), "count": (), "rejected": (2,)}
    shapes |= dict.fromkeys(("scale_moments", "zero_point_moments"), (3, math.prod(scale_shape)))
    for key, shape in shapes.items():
        if key in data and data[key].shape != shape:
            raise ValueError(f"The saved {key} of {quantizer.name} is damaged. Restore the file from a copy.")
    for key in _TENSORS:
        if hasattr(quantizer, key):
            setattr(quantizer, key, data[key].to(quantizer.error, copy=True) if key in data else None)
    quantizer.settled = data.get("settled", False)
    if isinstance(quantizer, ActivationQuantizer) and not data["observes"]:
        quantizer.observes = quantizer.learned = False
