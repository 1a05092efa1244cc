"""Moving scale between neighbouring layers, channel by channel, without changing what they compute.

Convolutions meet halfway between their weights' ranges (Nagel et al., arXiv 1906.04721); Linears halfway
between their input's range and their weight's (Xiao et al., arXiv 2211.10438).
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat_plugin.numerics import ops
from qat_plugin.training import tree
from qat_plugin.training.calls import aside
from qat_plugin.training.folding import norm_affine
from qat_plugin.training.graph import Graph
from qat_plugin.training.ranges import Reduce
from qat_plugin.training.record import Node, Record

_MOST_GAIN = 64.0
_RELU = (0.0, float("inf"))


class Link(NamedTuple):
    """Dividing the channels of `source` and multiplying those of the `readers` leaves the function as it is."""

    source: str  # a module: a layer, the BatchNorm after one, or a LayerNorm or RMSNorm
    readers: tuple[str, ...]  # units


def equalize(
    model: nn.Module, records: Sequence[Record], run: Callable[[], object], reduce_max: Reduce | None = None
) -> list[str]:
    """Equalize wherever that is exact, and say what was done and skipped. `run` calls the model on a batch."""
    modules, units = (
        tree.named_modules(model),
        {name: (layer, unit) for name, layer, unit in tree.units(model)},
    )
    links, notes = _find_links(Graph(records, units), units, modules)
    owners = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    with aside(model, quantize=False):
        seen = _watch(run, {link.source: modules[link.source] for link in links})
        for link in links:
            source, readers = modules[link.source], [units[name] for name in link.readers]
            weights = [layer._parameters.get(unit.slot.weight) for layer, unit in readers]
            plain = all(
                w is not None and owners[id(w)] == 1 for w in (*weights, source._parameters.get("weight"))
            )
            if not plain:
                notes.append(
                    f"{', '.join(link.readers)} not equalized: a weight is tied or computed from others"
                )
                continue
            gain = _gains(source, readers, units, seen.get(link.source), reduce_max)
            if source.get_parameter("weight").ndim == 1 and not _is_linear_in_weight(
                source, seen.get(link.source), reduce_max
            ):
                notes.append(
                    f"{', '.join(link.readers)} not equalized: {link.source} does not scale by its weight"
                )
                continue
            _scale_outputs(source, 1 / gain)
            for layer, unit in readers:
                _columns(layer, unit).mul_(gain.view(unit.slot.groups, 1, -1, *[1] * (len(unit.shape) - 2)))
            notes.append(f"{', '.join(link.readers)} equalized with {link.source}")
    return notes


def _find_links(
    graph: Graph, units: dict[str, Any], modules: dict[str, nn.Module]
) -> tuple[list[Link], list[str]]:
    links: dict[Link, None] = {}
    notes = []
    for name, (_, unit) in units.items():
        found = {
            _link_into(graph, call, units, modules) for call in graph.calls["layer", name] if call.inputs
        }
        if not found or unit.slot.op is None:
            continue
        link = found.pop() if len(found) == 1 else "its input comes from several places"
        if isinstance(link, Link):
            links[link] = None
        else:
            notes.append(f"{name} not equalized: {link}")
    return list(links), notes


def _link_into(graph: Graph, call: Node, units: dict[str, Any], modules: dict[str, nn.Module]) -> Link | str:
    """The link that ends at this call of a layer, or why there is none."""
    value, op = call.inputs[0], units[call.name][1].slot.op
    readers = graph.consumers[value]
    if not all(node.kind == "layer" and type(units[node.name][1].slot.op) is type(op) for node in readers):
        return "its input also goes elsewhere"
    passable = ("dropout", "max_pool") if isinstance(op, ops.Conv) else ("dropout",)
    while (node := graph.producer.get(value)) and (node.kind in passable or node.bounds == _RELU):
        if graph.sole_consumer(value := node.inputs[0]) is None:
            return "its input also goes elsewhere"
    source = next(iter(graph.returned_by[value]), None)
    if node is None or source is None or isinstance(op, ops.ConvTranspose):
        return "no layer or norm makes its input, or an activation other than ReLU lies between"
    if node.kind == "layer":
        same = type(units[node.name][1].slot.op) is type(op) and source == node.name
    else:
        weight = modules[source]._parameters.get("weight")
        same = weight is not None and weight.shape == (
            units[call.name][1].shape[1] * units[call.name][1].slot.groups,
        )
        same = same and (call.channels_first if node.kind == "norm" else isinstance(op, ops.Linear))
    if not same:
        return "no layer or norm makes its input, or an activation other than ReLU lies between"
    names = tuple(dict.fromkeys(reader.name for reader in readers))
    if any(len(graph.calls["layer", name]) != len(graph.results[source]) for name in names):
        return f"{source} also serves other places"
    return Link(source, names)


def _watch(run: Callable[[], object], sources: dict[str, nn.Module]) -> dict[str, tuple[Tensor, Tensor]]:
    """For each source, the start of an input, and the largest size of each channel on the output's last axis."""
    seen = {}
    with ExitStack() as stack:
        for name, module in sources.items():

            def note(module: nn.Module, args: Any, output: Tensor, name: str = name) -> None:
                seen[name] = args[0][:1].clone(), output.abs().reshape(-1, output.shape[-1]).amax(0).float()

            stack.callback(module.register_forward_hook(note, prepend=True).remove)
        run()
    return seen


def _gains(
    source: Any,
    readers: list[Any],
    units: dict[str, Any],
    seen: tuple[Tensor, Tensor] | None,
    reduce_max: Reduce | None,
) -> Tensor:
    columns = [
        _columns(layer, unit).abs().transpose(1, 2).flatten(2).amax(2).flatten() for layer, unit in readers
    ]
    after = torch.stack(columns).amax(0).float()
    if isinstance(readers[0][1].slot.op, ops.Linear):
        before = torch.zeros_like(after) if seen is None else seen[1]
    else:
        layer, unit = next(((it, u) for it, u in units.values() if source in (it, u.norm)), (None, None))
        before = (
            torch.ones_like(after) if unit is None else unit.weight(layer).abs().flatten(1).amax(1).float()
        )
        before = before if layer is source else before * norm_affine(source)[0].abs()
    if reduce_max is not None:
        reduce_max(before)
    gain = (before / after).sqrt()
    usable = gain.isfinite() & (gain > 0)
    # Only the spread matters. Keeping the mean at 1 keeps the weights the size that the learning rate suits.
    middle = gain.where(usable, torch.nan).log().nanmean().exp()
    return (gain / middle).where(usable, 1).clamp(1 / _MOST_GAIN, _MOST_GAIN)


def _is_linear_in_weight(
    norm: nn.Module, seen: tuple[Tensor, Tensor] | None, reduce_max: Reduce | None
) -> bool:
    """Some norms multiply by `1 + weight`, or by none at all. Doubling is exact, so it can be undone."""
    fails = torch.zeros((), device=norm.get_parameter("weight").device)
    if seen is not None:
        before = norm.forward(seen[0].clone())
        _scale_outputs(norm, fails + 2)
        fails += not torch.allclose(norm.forward(seen[0].clone()), 2 * before, rtol=1e-2, atol=1e-6)
        _scale_outputs(norm, torch.full_like(fails, 0.5))
    if reduce_max is not None:
        reduce_max(fails)
    return not fails


def _scale_outputs(source: Any, gain: Tensor) -> None:
    attached = tree.attachment(source)
    weight = (
        attached.units["weight"].slot.standardize(source.weight)
        if attached and attached.units
        else source.weight
    )
    weight.mul_(gain.view(-1, *[1] * (weight.ndim - 1)))
    if getattr(source, "bias", None) is not None:
        source.bias.mul_(gain)


def _columns(layer: Any, unit: Any) -> Tensor:
    """A view of the weight as [groups, out, in, *kernel]."""
    return unit.slot.standardize(getattr(layer, unit.slot.weight)).unflatten(0, (unit.slot.groups, -1))
