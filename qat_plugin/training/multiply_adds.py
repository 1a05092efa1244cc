"""Counting the multiply-adds of one call of a function that `op_kinds` calls a product."""

import math
from typing import Any

from torch import Tensor


def count(name: str, args: tuple[Any, ...], tensors: list[Tensor], output: Tensor) -> int:
    """`tensors` are the call's float tensors, in order."""
    if len(tensors) < 2 or output.numel() == 0:
        return 0
    first, second = tensors[:2]
    if name == "scaled_dot_product_attention":
        return (first.numel() + output.numel()) * second.shape[-2]
    if name == "multi_head_attention_forward":
        projected = sum(x.numel() for x in (*tensors[:3], output))
        return projected * first.shape[-1] + 2 * first.numel() * second.shape[0]
    if name.startswith(("lstm", "gru", "rnn")):
        weights = args[2:4] if name.endswith("cell") else [x for x in tensors[1:] if x.ndim == 2]
        return math.prod(first.shape[:-1]) * sum(weight.numel() for weight in weights)
    if name.startswith("conv"):
        return (first if "transpose" in name else output).numel() * math.prod(second.shape[1:])
    if name == "bilinear":
        return output.numel() * first.shape[-1] * second.shape[-1]
    if name == "einsum":
        return _einsum(args[0], tensors)
    if name == "tensordot":
        return math.isqrt(first.numel() * second.numel() * output.numel())
    left = second if name in ("addmm", "baddbmm", "rmatmul") else first
    return output.numel() * left.shape[-1]


def _einsum(equation: str, tensors: list[Tensor]) -> int:
    """One for each combination of indices."""
    sizes: dict[str | int, int] = {}
    for term, tensor in zip(equation.replace(" ", "").split("->")[0].split(","), tensors, strict=False):
        head, _, tail = term.partition("...")
        indices: list[str | int] = [*head, *range(len(head + tail) - tensor.ndim, 0), *tail]
        for index, size in zip(indices, tensor.shape, strict=False):
            sizes[index] = max(size, sizes.get(index, 0))
    return math.prod(sizes.values())
