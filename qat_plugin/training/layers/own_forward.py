"""Layers whose own code does the multiplying: it runs as it is, on quantized weights and input."""

import inspect
import warnings
from typing import Any

from torch import Tensor, nn

from qat_plugin.training.layers.base import Layer, float_class
from qat_plugin.training.slots import Slot

_CONVOLUTIONS = nn.modules.conv._ConvNd
_STOCK: dict[type[nn.Module], list[Slot]] = {
    nn.Linear: [Slot()],
    nn.Bilinear: [Slot(input_axis=None)],
    nn.Embedding: [Slot(input_axis=None)],
    nn.EmbeddingBag: [Slot(input_axis=None)],
}
_registered: dict[type[nn.Module], dict[str, int]] = {}  # weights with their channel axes, latest first


def register_layer(cls: type[nn.Module], weight: str = "weight", channel_axis: int = 0) -> type[nn.Module]:
    """Declare a layer of your own, before `prepare`, `fit` or any load. Returns `cls`.

    Its forward gets the weight and the first argument quantized. Converted, it keeps the weight packed and
    computes in float. Call this once for each weight of a layer that has several.

    Args:
        weight: The attribute that holds the weight, of two dimensions or more.
        channel_axis: The weight's axis of output channels.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_layer got {cls!r}; give a subclass of torch.nn.Module, not an instance.")
    others = {name: axis for name, axis in _registered.get(cls, {}).items() if name != weight}
    _registered[cls] = {weight: channel_axis, **others}
    return cls


class OwnForward(Layer):
    """A registered layer, or a subclass of a known one with a forward of its own."""

    note = "its own forward multiplies in float"

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return isinstance(module, (_CONVOLUTIONS, *_STOCK, *_registered))

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if "forward" in vars(module):
            return "its forward was replaced on the instance"
        if getattr(module, "max_norm", None) is not None or getattr(module, "sparse", False):
            return "max_norm and sparse gradients need the weight itself"
        for slot in cls.slots(module):
            weight = getattr(module, slot.weight, None)
            if (
                isinstance(weight, Tensor)
                and weight.ndim > 1
                and -weight.ndim <= slot.channel_axis < weight.ndim
            ):
                continue
            if float_class(module) not in _registered:
                return f"its {slot.weight!r} is no matrix"
            raise ValueError(
                f"{type(module).__name__} has no weight {slot.weight!r} of two dimensions or more, "
                f"with an axis {slot.channel_axis}. Correct the call of register_layer."
            )
        return None

    def slots(self: Any) -> list[Slot]:
        for cls in type(self).__mro__:
            if cls in _registered:
                return _registered_slots(self, _registered[cls])
            if cls in _STOCK:
                return _STOCK[cls]
        return [Slot(input_axis=-len(self.kernel_size) - 1, groups=self.groups, transposed=self.transposed)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        units = list(self._qat.units.values())
        if not args and kwargs:
            bound = inspect.signature(self.float_class.forward).bind(self, **kwargs)
            args, kwargs = bound.args[1:], bound.kwargs

        def compute() -> Any:
            first = [
                units[0].quantize_input(x) if isinstance(x, Tensor) and x.is_floating_point() else x
                for x in args[:1]
            ]
            weights = {unit.slot.weight: unit.slot.as_stored(unit.weight(self)) for unit in units}
            if (context := self._qat.context) is not None and context.recorder is not None:
                context.recorder.products.follow({unit: weights[unit.slot.weight] for unit in units})
            return self.forward_with(weights, (*first, *args[1:]), kwargs)

        return units[0].run(compute, args[:1])

    def forward_with(self, weights: dict[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        twin = self.twin(weights)
        before = dict(vars(twin))
        result = twin.forward(*args, **kwargs)
        vars(self).update(
            {key: value for key, value in vars(twin).items() if before.get(key, self) is not value}
        )
        return result

    def twin(self, weights: dict[str, Tensor]) -> Any:
        """A float layer that shares all but these weights, so that no other thread sees them swapped in."""
        twin = object.__new__(self.float_class)
        derived = {
            name: getattr(self, name) for name in getattr(self, "parametrizations", ()) if name not in weights
        }
        vars(twin).update({**vars(self), **derived, **weights})
        return twin


def may_be_unstored(kind: type[Layer] | None, slot: Slot) -> bool:
    """Older files quantize only the latest of a layer's registered weights. The others then stay float."""
    return kind is OwnForward and slot.key != "weight"


def _registered_slots(layer: nn.Module, axes: dict[str, int]) -> list[Slot]:
    """The latest weight has the key "weight", as in stored models. Its unit quantizes the input for all."""
    (latest, axis), *others = axes.items()
    slots = [Slot(weight=latest, channel_axis=axis)]
    for name, axis in others:
        if getattr(layer, name, None) is None:  # the later call may have been its correction
            warnings.warn(f"register_layer named {name!r}, which {type(layer).__name__} lacks.", stacklevel=2)
        else:
            slots.append(
                Slot("weight_" if name == "weight" else name, name, input_axis=None, channel_axis=axis)
            )
    return slots


class Recurrent(OwnForward):
    """RNN, LSTM, GRU and their cells: weights only, as the state between steps stays in torch's kernel."""

    note = "weight only"

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        return isinstance(module, nn.RNNBase | nn.RNNCellBase)

    def slots(self: Any) -> list[Slot]:
        names = getattr(self, "_flat_weights_names", ("weight_ih", "weight_hh"))
        return [Slot(name, name, input_axis=None) for name in names if name.startswith("weight")]

    def forward_with(self, weights: dict[str, Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        twin = self.twin(weights)
        if isinstance(twin, nn.RNNBase):
            twin._init_flat_weights()
        return twin.forward(*args, **kwargs)

    def deployed_state(self, state: dict[str, Any]) -> dict[str, Any]:
        blank = [None] * len(state.get("_flat_weights", ()))
        return {**state, "_flat_weights": blank, "_flat_weight_refs": list(blank)} if blank else state

    def _init_flat_weights(self) -> None:
        # torch calls this after every move, and would keep a converted layer's weights unpacked.
        if self._qat.engine is None:
            super()._init_flat_weights()  # type: ignore[misc]
        else:
            vars(self).update(self.deployed_state(vars(self)))
