"""Integer tensors stay inside a converted model: the outermost module call returns plain floats."""

import dataclasses
import threading
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from qat_plugin.inference.tensor import IntegerTensor


class _Depth(threading.local):
    calls = 0


_depth = _Depth()


def enclose(container: nn.Module) -> None:
    container.register_forward_pre_hook(_enter, prepend=True)
    container.register_forward_hook(_leave, always_call=True)


def hand_on(x: IntegerTensor) -> Tensor:
    """What a module without children should return."""
    return x if _depth.calls else x.to_float()


def _enter(module: nn.Module, args: Any) -> None:
    _depth.calls += 1


def _leave(module: nn.Module, args: Any, output: Any) -> Any:
    _depth.calls -= 1
    return None if _depth.calls else _to_floats(output)


def _to_floats(output: Any) -> Any:
    if isinstance(output, IntegerTensor):
        return output.to_float()
    leaves = tree_leaves(output)
    for record in (leaf for leaf in leaves if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type)):
        for field in dataclasses.fields(record):
            object.__setattr__(record, field.name, _to_floats(getattr(record, field.name)))
    if not any(isinstance(leaf, IntegerTensor) for leaf in leaves):
        return output
    return tree_map(lambda leaf: leaf.to_float() if isinstance(leaf, IntegerTensor) else leaf, output)
