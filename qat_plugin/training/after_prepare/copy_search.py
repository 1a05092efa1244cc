"""Finding the copies of a model's parts: among its submodules, and in the objects around it."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from qat_plugin.model import tree
from qat_plugin.model.layers import kind_of
from qat_plugin.model.layers.base import float_class
from qat_plugin.model.sharding import is_sharded
from qat_plugin.training.fake_quant_op import FakeQuantOp

_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "averaging"}
_DEPTH, _ITEMS = 4, 32  # a search must not wander through a data set
_COMPARED_TENSORS = 8
_UNRELATED = 1.0  # two independent draws of a weight are 1.41 of its norm apart
_BOOKKEEPING = {*vars(nn.Module()), "_qat", "_trainer", "trainer"}


class Match(NamedTuple):
    name: str
    copy: nn.Module
    source: nn.Module
    named: bool  # an attribute or class on the way to it says that it is an average


def find_copies(model: nn.Module, holders: Iterable[object], known: Mapping[nn.Module, Match]) -> list[Match]:
    search = _Search(model, known)
    return [
        match
        for holder in (model, *holders)
        for name, part in _parts(holder)
        for match in search.within(f"{type(holder).__name__}.{name}", part, _says_average(name), _DEPTH)
    ]


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters by names that wrappers and pruning leave the same."""
    return {
        f"{name}.{key.removesuffix('_orig')}": parameter
        for name, module in tree.own_modules(model).items()
        for key, parameter in module._parameters.items()
        if parameter is not None and not nn.parameter.is_lazy(parameter) and not parameter.is_meta
    }


class _Search:
    def __init__(self, model: nn.Module, known: Mapping[nn.Module, Match]) -> None:
        self._state = tree.state_of(model)
        self._known, self._seen = known, {id(model)}
        self._own = {module for _, module, it in tree.attachments(model) if it.state is self._state}
        self._by_class: dict[type, list[nn.Module]] = {}
        for module in filter(self._own.__contains__, model.modules()):
            self._by_class.setdefault(float_class(module), []).append(module)
        self._weights = cache(weights_of)

    def within(self, name: str, value: Any, named: bool, depth: int, warn: bool = True) -> Iterator[Match]:
        if id(value) in self._seen or depth < 0:
            return
        self._seen.add(id(value))
        named = named or _says_average(type(value).__name__)
        is_module = isinstance(value, nn.Module)
        is_own = is_module and value in self._own
        if is_module and not is_own and _is_settled(value):
            return
        if is_module and (match := self._known.get(value) or self._match(name, value, named)):
            yield match
            return
        suspect = warn and named and is_module and self._own.isdisjoint(value.modules())
        found = [
            match
            for key, part in _parts(value)
            for match in self.within(
                f"{name}.{key}", part, named or _says_average(key), depth - (not is_own), warn and not suspect
            )
        ]
        if suspect and not found and any(map(kind_of, value.modules())) and self._state.first_time(name):
            warnings.warn(
                f"{name} looks like a moving average, but no part of the model has its layers, so it is not "
                "quantized like one. Make it with copy.deepcopy in on_train_start, and leave its layers as "
                "they are.",
                stacklevel=2,
            )
        yield from found

    def _match(self, name: str, copy: nn.Module, named: bool) -> Match | None:
        if copy in self._own:
            # Prepared with the model, it gets ranges of its own if training calls it.
            if not (named and self._state.progress.planned and not _is_called(copy)):
                return None
        elif not self._own.isdisjoint(copy.modules()):
            return None
        alike = [it for it in self._by_class.get(float_class(copy), ()) if it is not copy]
        weights = weights_of(copy) if alike else {}
        alike = [it for it in alike if weights and _shapes(self._weights(it)) == _shapes(weights)]
        alike = [it for it in alike if _is_called(it)] or ([] if copy in self._own else alike)
        if not alike:
            return None
        distances = {it: _distance(weights, self._weights(it)) for it in alike}
        source = min(alike, key=distances.__getitem__)
        related = (named and bool(copy._modules)) or distances[source] < _UNRELATED
        return Match(name, copy, source, named) if related else None


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(str(key), item) for key, item in islice(items, _ITEMS)]
    if isinstance(value, type | ModuleType | Tensor):
        return []
    plain = [item for item in getattr(value, "__dict__", {}).items() if item[0] not in _BOOKKEEPING]
    return [*value._modules.items(), *plain] if isinstance(value, nn.Module) else plain


def _says_average(name: str) -> bool:
    words = re.findall("[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)
    return not _AVERAGE_WORDS.isdisjoint(word.lower() for word in words)


def _is_settled(module: nn.Module) -> bool:
    """Whether it is converted, or float by a rule."""
    return any(tree.attachments(module)) and not tree.is_prepared(module)


def _is_called(module: nn.Module) -> bool:
    return any(op.multiply_adds for *_, op in tree.weight_ops(module, FakeQuantOp))


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def _distance(copy: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> float:
    """Between the last matrices, as a share of their norm."""
    difference = norm = 0.0
    matrices = [name for name in source if source[name].ndim > 1]
    for name in matrices[-_COMPARED_TENSORS:]:
        if any(
            map(is_sharded, (copy[name], source[name]))
        ):  # gathering would hang if only one rank has a copy
            continue
        theirs, ours = (side[name].detach().flatten()[:4096].cpu().float() for side in (copy, source))
        difference, norm = (
            difference + float((theirs - ours).square().sum()),
            norm + float(ours.square().sum()),
        )
    return (difference / norm) ** 0.5 if norm else difference
