"""A tensor that looks like float to the user's `forward`, and holds integers for as long as it can."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from qat_plugin.inference import engines
from qat_plugin.inference.deferred import Deferred
from qat_plugin.inference.values import Codes, Computed, Picked, Real, Sum, Value, clamp, engine_of
from qat_plugin.training import op_kinds
from qat_plugin.training.op_kinds import argument

# Float ops that make new memory or work in place, whatever the layout; they spare a pair of transposes.
_ANY_LAYOUT_KINDS = ("clamp", "add", "average", "sigmoid", "tanh", "max_pool", "cat", "copy")
_ANY_LAYOUT_NAMES = (
    "silu",
    "gelu",
    "mish",
    "elu",
    "hardswish",
    "leaky_relu",
    "mul",
    "imul",
    "rmul",
    "batch_norm",
)

_RUN_LATER = ("view", "copy", "max_pool")

_CPU = torch.device("cpu")
_shapes: dict[Any, Sequence[int]] = {}

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class IntegerTensor(Tensor):
    """At an op with no integer kernel it turns float for good, so that views and in-place writes hold."""

    value: Value | None  # None once float
    channels_last: bool  # the layout that the float model would have here, which `view` depends on
    _float: Tensor | None = None
    _parent: "tuple[IntegerTensor, Callable[[Tensor], Tensor]] | None" = None
    _views: "tuple[weakref.ref[IntegerTensor], ...]" = ()

    @staticmethod
    def of(
        value: Value, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> "IntegerTensor":
        self = Tensor._make_wrapper_subclass(IntegerTensor, shape, dtype=dtype, device=_CPU)
        self.value, self.dims, self.kind, self.channels_last = value, tuple(shape), dtype, channels_last
        return self

    dims: tuple[int, ...]  # `shape` and `dtype`, without the trip through `__torch_function__`
    kind: torch.dtype

    def like(self, value: Value, shape: Sequence[int] | None = None) -> "IntegerTensor":
        return IntegerTensor.of(value, self.dims if shape is None else shape, self.kind, self.channels_last)

    def to_float(self) -> Tensor:
        if self._float is None and self._parent is not None:
            self._parent[0].to_float()
        elif self._float is None:
            self._become(self._real().contiguous(memory_format=self._layout()))
        assert self._float is not None
        return self._float

    @property
    def is_aliased(self) -> bool:
        return self._parent is not None or bool(self._views)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        kind = op_kinds.kind_of(func, args, kwargs)
        if kind == "metadata" and args[0]._float is None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if kind in _RUN_LATER:  # by then, a list of sizes may have been written to
            args, kwargs = tuple(map(_own, args)), {key: _own(option) for key, option in kwargs.items()}
        result = _HANDLERS[kind](func, args, kwargs) if kind in _HANDLERS and args else None
        if (
            result is None
            and args
            and (kind in _ANY_LAYOUT_KINDS or op_kinds.name_of(func) in _ANY_LAYOUT_NAMES)
        ):
            result = _in_any_layout(func, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(IntegerTensor, IntegerTensor.to_float, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _real(self) -> Tensor:
        assert self.value is not None
        return self.value.real().to(self.kind)

    def _layout(self) -> torch.memory_format:
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if self.channels_last else {}
        return formats.get(len(self.dims), torch.contiguous_format)

    def _become(self, tensor: Tensor) -> None:
        self.value, self._float = None, tensor
        for view in (reference() for reference in self._views):
            if view is not None and view._parent is not None:
                view._become(view._parent[1](tensor))


def value_of(x: Tensor) -> Value:
    if isinstance(x, IntegerTensor):
        return Real(x.to_float()) if x.value is None else x.value
    return Real(x)


def describe(x: Tensor) -> tuple[tuple[int, ...], torch.dtype, bool]:
    """Return the shape, the dtype, and whether the float model would hold `x` channels-last."""
    if isinstance(x, IntegerTensor):
        if x.value is not None and x._parent is None:
            return x.dims, x.kind, x.channels_last
        if x.value is not None:
            return x.dims, x.kind, False
        x = x.to_float()
    return tuple(x.shape), x.dtype, x.ndim > 3 and x.stride(1) == 1 and not x.is_contiguous()


def _own(arg: Any) -> Any:
    return arg.copy() if isinstance(arg, list) else arg


def _waiting(x: Any) -> Value | None:
    """The value of `x` if it can still end as codes without having been float."""
    value = x.value if isinstance(x, IntegerTensor) else None
    return None if isinstance(value, Real | Computed) else value


def _result(func: Any, kwargs: Kwargs, x: IntegerTensor, value: Value) -> IntegerTensor | None:
    if not op_kinds.is_in_place(func, kwargs):
        return x.like(value)
    if x.is_aliased:
        return None
    x.value = value
    return x


def _clamp(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    if (value := _waiting(args[0])) is None:
        return None
    return _result(func, kwargs, args[0], clamp(value, *op_kinds.clamp_bounds(func, args, kwargs)))


def _add(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    if len(args) != 2 or kwargs:
        return None
    a, b = map(_waiting, args)
    if isinstance(a, Codes) and isinstance(b, Codes) and args[0].dims == args[1].dims:
        return _result(func, kwargs, args[0], Sum(a, b))
    return None


def _dropout(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    return None if argument(args, kwargs, 2, "training", True) else args[0]


def _view(func: Any, args: Args, kwargs: Kwargs) -> Any:
    x, rest = args[0], args[1:]
    if _waiting(x) is None or any(isinstance(arg, torch.dtype | Tensor) for arg in (*rest, *kwargs.values())):
        return None
    # Kernels leave codes channels-last, where `view` fails though it works on the float model's tensor.
    on_codes = Tensor.reshape if op_kinds.name_of(func) == "view" else func
    if op_kinds.is_in_place(func, kwargs):
        return None
    shapes = on_codes(torch.empty(x.dims, device="meta"), *rest, **kwargs)

    def part(index: int | None, shape: Sequence[int]) -> IntegerTensor:
        def take(apply: Any, tensor: Tensor) -> Tensor:
            result = apply(tensor, *rest, **kwargs)
            return result if index is None else result[index]

        view = _pick([x], lambda tensors, _: take(on_codes, tensors[0]), shape)
        view._parent = (x, lambda tensor: take(func, tensor))
        x._views = (*x._views, weakref.ref(view))
        return view

    if isinstance(shapes, Tensor):
        return part(None, shapes.shape)
    return tuple(part(index, piece.shape) for index, piece in enumerate(shapes))


def _copy(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    x, rest = args[0], args[1:]
    if _waiting(x) is None or len(x.dims) < 3:
        return None

    def pick(tensors: list[Tensor], zero: int) -> Tensor:
        if op_kinds.name_of(func) == "pad" and argument(rest, kwargs, 1, "mode", "constant") == "constant":
            return F.pad(tensors[0], argument(rest, kwargs, 0, "pad"), value=zero)
        return func(tensors[0], *rest, **kwargs)

    return _pick([x], pick, _shape_after(func, x.dims, rest, kwargs))


def _max_pool(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    x = args[0]
    if (value := _waiting(x)) is None:
        return None
    engine, rest = engine_of(value), args[1:]

    def pick(tensors: list[Tensor], zero: int) -> Tensor:
        (tensor,) = tensors
        if tensor.dtype != torch.uint8:
            return func(tensor, *rest, **kwargs)
        if op_kinds.name_of(func) != "max_pool2d" or tensor.ndim != 4:
            return func(tensor.float(), *rest, **kwargs).to(torch.uint8)
        options = {key: option for key, option in kwargs.items() if key != "return_indices"}
        return engines.max_pool(engine, tensor, *rest[:5], **options)

    return _pick([x], pick, _shape_after(func, x.dims, rest, kwargs))


def _cat(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    if not all(_waiting(x) is not None for x in args[0]):
        return None
    rest, dims = args[1:], [x.dims for x in args[0]]
    shape = _shape_after(func, dims, rest, kwargs)
    return _pick(args[0], lambda tensors, _: func(tensors, *rest, **kwargs), shape)


def _shape_after(
    func: Any, dims: tuple[int, ...] | list[tuple[int, ...]], args: Args, kwargs: Kwargs
) -> Sequence[int]:
    """Working a shape out on the meta device takes as long as a small convolution, so the answer is kept."""
    key = (func, repr((dims, args, kwargs)))
    if (shape := _shapes.get(key)) is None:
        if len(_shapes) > 4096:
            _shapes.clear()
        blank = partial(torch.empty, device="meta")
        operand = [blank(it) for it in dims] if isinstance(dims, list) else blank(dims)
        shape = _shapes[key] = func(operand, *args, **kwargs).shape
    return shape


def _pick(
    operands: Sequence[IntegerTensor],
    pick: Callable[[list[Tensor], int], Tensor],
    shape: Sequence[int],
) -> IntegerTensor:
    values = tuple(value_of(x) for x in operands)
    codes = [value for value in values if isinstance(value, Codes)]
    if len(codes) == len(values) and len({value.grid[:2] for value in codes}) == 1:
        grids = [value.grid for value in codes]
        zero = grids[0].zero_point
        grid = grids[0]._replace(
            low=min(zero, *(g.low for g in grids)), high=max(zero, *(g.high for g in grids))
        )
        picked = Deferred(lambda *tensors: pick(list(tensors), zero), *[value.tensor for value in codes])
        return operands[0].like(Codes(picked, grid, codes[0].engine), shape)
    return operands[0].like(Picked(values, pick), shape)


def _in_any_layout(func: Any, args: Args, kwargs: Kwargs) -> Tensor | None:
    first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
    if not isinstance(first, IntegerTensor) or first.value is None or first.is_aliased:
        return None
    in_place = op_kinds.is_in_place(func, kwargs)

    def real(x: IntegerTensor) -> Tensor:
        if x.value is None or x.is_aliased:
            return x.to_float()
        tensor = x._real()
        if not isinstance(x.value, Codes) or (in_place and x is first):
            x.value = Real(tensor)  # so that a kernel does not run twice
        return tensor

    def reals(arg: Any) -> Any:
        if isinstance(arg, IntegerTensor):
            return real(arg)
        return [reals(item) for item in arg] if isinstance(arg, list | tuple) else arg

    result = func(*map(reals, args), **{key: reals(option) for key, option in kwargs.items()})
    if in_place:
        return first
    return IntegerTensor.of(Real(result), result.shape, result.dtype, first.channels_last)


_HANDLERS = {
    "clamp": _clamp,
    "add": _add,
    "dropout": _dropout,
    "view": _view,
    "copy": _copy,
    "max_pool": _max_pool,
    "cat": _cat,
}
