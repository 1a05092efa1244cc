"""Finding the places where a gain on each channel can move from one module into the next layers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from qat_plugin.numerics import ops
from qat_plugin.training import tree
from qat_plugin.training.graph import Graph
from qat_plugin.training.record import Node, Record
from qat_plugin.training.unit import FakeQuantUnit

_RELU = (0.0, math.inf)
_BRANCHES = "its input also goes elsewhere"
_NO_SOURCE = "its input comes from no layer or norm, directly or through a ReLU"


class Link(NamedTuple):
    """The `readers` take the output of `source`, and nothing else does."""

    source: str  # a module: a layer, the BatchNorm after one, or a norm such as LayerNorm or RMSNorm
    readers: tuple[str, ...]  # units


def find_links(model: nn.Module, records: Sequence[Record]) -> tuple[list[Link], dict[str, str]]:
    """Return the links, and for each layer that reads none, the reason."""
    units = {name: unit for name, _, unit in tree.units(model)}
    finder = _Finder(Graph(records, units), units, tree.named_modules(model))
    found = {name: finder.link_into(name) for name in units}
    links = dict.fromkeys(link for link in found.values() if isinstance(link, Link))
    # A reader that is called in a second place would get its gain there too.
    whole = [link for link in links if all(found[name] == link for name in link.readers)]
    reasons = {name: reason for name, reason in found.items() if isinstance(reason, str)}
    return whole, reasons | {name: _BRANCHES for name, it in found.items() if it in links and it not in whole}


@dataclass(frozen=True)
class _Finder:
    graph: Graph
    units: Mapping[str, FakeQuantUnit]
    modules: Mapping[str, nn.Module]

    def link_into(self, name: str) -> Link | str | None:
        """The link that ends at a layer, or why there is none. None if the layer multiplied nothing."""
        calls = [call for call in self.graph.calls["layer", name] if call.inputs]
        if not calls or self._op(name) is type(None):
            return None
        if self._op(name) is ops.ConvTranspose:
            return "it is a transposed convolution"
        found = {self._link_into_call(call) for call in calls}
        return found.pop() if len(found) == 1 else "its input comes from several places"

    def _link_into_call(self, call: Node) -> Link | str:
        graph, value, op = self.graph, call.inputs[0], self._op(call.name)
        readers = graph.consumers[value]
        if not all(node.kind == "layer" and self._op(node.name) is op for node in readers):
            return _BRANCHES
        while (maker := graph.producer.get(value)) and _passes_gains(maker, op):
            value = maker.inputs[0]
            if graph.sole_consumer(value) is None:
                return _BRANCHES
        if maker is None or (source := self._source(maker, value, call)) is None:
            return _NO_SOURCE
        names = tuple(dict.fromkeys(reader.name for reader in readers))
        runs = graph.calls[maker.kind, source] or graph.results[source]
        if any(len(graph.calls["layer", name]) != len(runs) for name in names):
            return f"{source} also serves other places"
        return Link(source, names)

    def _source(self, maker: Node, value: int, reader: Node) -> str | None:
        """The module that made `value`, if it has a weight for each channel that `reader` sums over."""
        op, unit = self._op(reader.name), self.units[reader.name]
        if maker.kind == "layer":
            return maker.name if maker.name in self.modules and self._op(maker.name) is op else None
        if maker.kind == "norm":
            source = maker.name if reader.channels_first else None
        else:
            source = next(iter(self.graph.returned_by[value]), None) if op is ops.Linear else None
        weight = None if source is None else self.modules[source]._parameters.get("weight")
        return source if weight is not None and weight.shape == (unit.shape[1] * unit.slot.groups,) else None

    def _op(self, name: str) -> type:
        return type(self.units[name].slot.op)


def _passes_gains(node: Node, reader_op: type) -> bool:
    """Whether a positive gain on each input channel comes out as the same gain."""
    pools_within_channels = node.kind == "max_pool" and reader_op is ops.Conv
    return node.kind == "dropout" or node.bounds == _RELU or pools_within_channels
