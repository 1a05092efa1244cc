"""Telling class scores from a model's other outputs, by what the loss does with them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from qat_plugin.model.calls import Call

# By module and position among its outputs: the class axis and its size, or None if the loss regresses.
ClassAxes = dict[tuple[str, int], tuple[int, int] | None]

# The names of autograd's nodes, up to "Backward".
_CLASSIFY = ("LogSoftmax", "NllLoss", "NllLoss2D", "MultiMarginLoss")
_REGRESS = ("MseLoss", "SmoothL1Loss", "HuberLoss", "Sub", "BinaryCrossEntropyWithLogits")
_KEEP_SCORES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Transpose", "Permute", "T"}
_KEEP_SCORES |= {"Slice", "Select", "Index", "Split", "SplitWithSizes", "Cat", "Stack", "Alias", "Clone"}
_KEEP_SCORES |= {"ToCopy", "Add", "Mul", "Div", "Log", "Clamp", "MaskedFill", "Softmax", "UpsampleBilinear2D"}


def float_outputs(output: Any, prefix: str = "") -> dict[str, Tensor]:
    """The float tensors that a module returned, by their paths. Scalars, such as a loss, are left out."""
    found = {}
    for path, leaf in tree_leaves_with_path(output):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim:
            found[prefix + keystr(path)] = leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
            found |= float_outputs(fields, prefix + keystr(path))
    return found


def find_class_axes(loss: Tensor, caught: Sequence[tuple[Call, Any]]) -> ClassAxes:
    """Read the loss's graph, before backward. `caught` holds the step's calls with their outputs."""
    outputs = {
        (tensor.grad_fn, tensor.output_nr): ((call.name, position), tensor.shape)
        for call, output in caught
        for position, tensor in enumerate(float_outputs(output).values())
        if tensor.grad_fn is not None
    }
    found: ClassAxes = {}
    for node, _ in _upstream([(loss.grad_fn, 0)]):
        if (kind := _kind(node)) not in (*_CLASSIFY, *_REGRESS):
            continue
        operands = node.next_functions[: 1 if kind in _CLASSIFY else 2]
        for key, shape in (outputs[edge] for edge in _upstream(operands, _KEEP_SCORES) if edge in outputs):
            if kind in _REGRESS:
                found.setdefault(key, None)
            elif (axis := _class_axis(node, shape)) is not None:
                found[key] = axis, shape[axis]
    return found


def class_axis(axes: ClassAxes, key: tuple[str, int], path: str, output: Tensor) -> int | None:
    """Where the loss said nothing, the name `logits` will do."""
    named = (output.ndim - 1, output.shape[-1]) if "logits" in path and output.ndim in (2, 3) else None
    axis, classes = axes.get(key, named) or (0, 0)
    return axis if classes > 1 and output.shape[axis : axis + 1] == (classes,) else None


def _class_axis(node: Any, shape: Sequence[int]) -> int | None:
    """The axis of a model's output that is the class axis of this loss."""
    source, index = node.next_functions[0]
    read = tuple(source._input_metadata[index].shape)
    dim = getattr(node, "_saved_dim", min(1, len(read) - 1))
    dim += len(read) - 2**64 if dim >= 2**63 else 0  # autograd shows a negative one as unsigned
    candidates = [dim] if read == tuple(shape) else [len(shape) - 1, min(1, len(shape) - 1)]
    return next((axis for axis in candidates if shape[axis] == read[dim]), None)


def _upstream(edges: Sequence[tuple[Any, int]], through: set[str] | None = None) -> Iterator[tuple[Any, int]]:
    """Yield these edges and all that lead to them, through nodes of any kind or of the given ones."""
    waiting, seen = list(edges), set()
    while waiting:
        if (edge := waiting.pop())[0] is not None and edge not in seen:
            seen.add(edge)
            yield edge
            if through is None or _kind(edge[0]) in through:
                waiting += edge[0].next_functions


def _kind(node: Any) -> str:
    return node.name().partition("Backward")[0]
