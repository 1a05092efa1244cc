"""Making a plan from records, and applying it to a prepared model."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from qat_plugin.numerics import ops
from qat_plugin.training import tree
from qat_plugin.training.context import Context
from qat_plugin.training.plan import ModelFacts, UnitFacts, make_plan
from qat_plugin.training.quantizer import ActivationQuantizer
from qat_plugin.training.record import Record
from qat_plugin.training.sites import Site
from qat_plugin.training.swapping import leave_float
from qat_plugin.training.unreached import frozen_and_unreached


def apply_plan(model: nn.Module, records: Sequence[Record], samples: Mapping[str, list[Tensor]]) -> None:
    """Fold, place and share quantizers as the records suggest. `samples` gives new ones their first range."""
    context: Context = tree.context_of(model)
    modules = tree.named_modules(model)
    borrowed = {name: reader for record in records for name, reader in record.borrowed.items()}
    before = {name: layer for name, layer, _ in tree.units(model)}
    for name, layer in before.items():
        if name in borrowed:
            reader = repr(borrowed[name]) if borrowed[name] else "the model"
            leave_float(layer, f"{reader} computes with its weight directly")
    for layer in frozen_and_unreached(model, records):
        leave_float(layer, "it is frozen, and the first step did not reach it")

    plan = make_plan(records, _facts(model, context))
    multiply_adds = sum((record.multiply_adds for record in records), Counter[str]())
    for name, _, unit in tree.units(model):
        unit.norm = modules[plan.folds[name]] if name in plan.folds else None
        unit.fused, unit.feeds_codes = plan.fused.get(name), name in plan.feeds_codes
        unit.multiply_adds = multiply_adds[name]
    for name, output in plan.outputs.items():
        quantizer = ActivationQuantizer(f"{name}:output", output.spec, 1, 1, context)
        set_output(modules[name], Site(quantizer, bounds=output.bounds))

    placed = dict(sites(model))
    for name, leader in plan.shares.items():
        placed[name].quantizer = placed[leader].quantizer
        placed[name].follows = name in plan.follows
    for name, known in plan.known_ranges.items():
        placed[name].quantizer.hold_range(*known)
    for name in plan.outputs:
        site = placed[f"{name}:output"]
        for sample in samples.get(name, ()):
            site.quantizer.observe(sample, site.bounds)
    context.float_products = dict(sum((record.float_products for record in records), Counter[str]()))
    names = tree.names_of(model)
    for name, layer in before.items():
        if not tree.attach(layer).units:  # left float just now
            context.float_products[f"{names[layer]}:{name.rpartition('.')[2]}"] = multiply_adds[name]
    context.range_notes = (*plan.notes, *plan.losses)
    context.planned = True
    context.generation += 1
    if plan.losses:
        others = f" The plan lists {len(plan.losses) - 1} more such inputs." if plan.losses[1:] else ""
        warnings.warn(
            f"{plan.losses[0]}. An integer kernel takes one range for its input. Bring the parts to like "
            f"sizes, or give the layer a Rule with the scheme None, or with one for weights only.{others}",
            stacklevel=2,
        )


def set_output(module: nn.Module, site: Site | None) -> None:
    """Put a quantizer on a module's output, in place of any that was there."""
    for key, hook in list(module._forward_hooks.items()):
        if isinstance(getattr(hook, "__self__", None), Site):
            del module._forward_hooks[key]
    tree.attach(module).output = site
    if site is not None:
        module.register_forward_hook(site.on_output)


def sites(model: nn.Module) -> Iterator[tuple[str, Site]]:
    for name, _, attached in tree.attachments(model):
        for key, unit in attached.units.items():
            if unit.input is not None:
                yield f"{tree.unit_name(name, key)}:input", unit.input
        if attached.output is not None:
            yield f"{name}:output", attached.output


def _facts(model: nn.Module, context: Context) -> ModelFacts:
    return ModelFacts(
        units={
            name: UnitFacts(
                activation=unit.scheme.activation,
                folds=unit.scheme.weight is not None and unit.slot.op is not None,
                exchanges_codes=unit.exchanges_codes,
                is_conv=isinstance(unit.slot.op, ops.Conv | ops.ConvTranspose),
            )
            for name, _, unit in tree.units(model)
        },
        excluded=frozenset(name for name, _, attached in tree.attachments(model) if attached.excluded).union(
            tree.named_modules(model).keys() - tree.own_modules(model).keys()
        ),
        stateless=frozenset(
            name
            for name, module in tree.named_modules(model).items()
            if next(module.parameters(), None) is None
        ),
        convs_write_codes=context.limits.convs_write_codes,
    )
