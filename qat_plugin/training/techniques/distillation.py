"""Pulling the quantized model's outputs towards those of the float model that it began as."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from qat_plugin.model import tree
from qat_plugin.model.calls import Call, aside, main_output
from qat_plugin.training.host import Host
from qat_plugin.training.technique import Batch, Technique
from qat_plugin.training.techniques.padding import labelled_tokens, real_tokens

Distilled = Literal["logits", "outputs"]


class Distillation(Technique):
    def __init__(
        self, model: nn.Module, host: Host, teacher: Mapping[str, Tensor], target: Distilled
    ) -> None:
        self._model, self._host, self._target, self._state = model, host, target, tree.state_of(model)
        self._teacher = {name: tensor.to(host.device) for name, tensor in teacher.items()}

    def on_batch(self, batch: Batch) -> None:
        if self._state.mode.quantize:
            batch.calls.catch(batch.scope)

    def on_backward(self, batch: Batch, loss: Tensor, caught: Sequence[tuple[Call, Any]]) -> None:
        if not self._state.mode.quantize:
            return
        weight = batch.loss_scale / batch.accumulated  # as the loss has it already
        with self._host.autocast():
            added = distill(self._model, self._teacher, caught, self._target, loss, weight)
        if not added and self._state.first_time("no distillation"):
            warnings.warn(
                "distill has no effect: the model returned no float tensor with a gradient, other than "
                "a scalar. Have it return its logits too.",
                stacklevel=2,
            )


def teacher_of(model: nn.Module) -> dict[str, Tensor]:
    """The teacher is only tensors: the model itself runs them, with quantization off."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    return {tree.plain_name(name): tensor.detach().clone() for name, tensor in tensors}


def distill(
    model: nn.Module,
    teacher: Mapping[str, Tensor],
    caught: Sequence[tuple[Call, Any]],
    target: Distilled,
    loss: Tensor,
    weight: Tensor | float,
) -> bool:
    """Make the backward of `loss` also descend `weight` times each call's distance to the teacher.

    Returns whether any call had an output with a gradient.
    """
    # Pruning renames a weight.
    names = {
        tensor: tree.plain_name(name)
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
    }
    stand_ins = {
        tensor: teacher.get(name, teacher.get(name.removesuffix("_orig"))) for tensor, name in names.items()
    }
    students = []
    for call, output in caught:
        if (student := main_output(output)) is None or not student.requires_grad:
            continue
        module = tree.named_modules(model)[call.name]
        own = chain(module.named_parameters(), module.named_buffers())
        tensors = {
            name: old
            for name, tensor in own
            if (old := stand_ins[tensor]) is not None and old.shape == tensor.shape
        }
        with aside(model, quantize=False):
            wanted = main_output(torch.func.functional_call(module, tensors, call.args, call.kwargs))
        assert wanted is not None
        counted, in_loss = real_tokens(module, call, student), _depends_on(loss, student)
        if not in_loss:
            counted = counted & labelled_tokens(module, call, student)
        _pull(student, wanted, counted, in_loss, target, weight)
        students.append(student)
    for student in students:
        loss.add_(student[:0].sum())  # zero, but it leads backward to an output that the loss does not use
    return bool(students)


def _pull(
    student: Tensor,
    teacher: Tensor,
    counted: Tensor,
    in_loss: bool,
    target: Distilled,
    weight: Tensor | float,
) -> None:
    """Add the distance's gradient to the loss's own, whose zeros show what the loss leaves out."""
    leaf = student.detach().requires_grad_()

    def add(own: Tensor) -> Tensor:
        handle.remove()
        with torch.enable_grad():
            distance = _distance(leaf, teacher, counted & (own != 0) if in_loss else counted, target) * weight
        return own + torch.autograd.grad(distance, leaf)[0]

    handle = student.register_hook(add)


def _distance(student: Tensor, teacher: Tensor, counted: Tensor, target: Distilled) -> Tensor:
    """The mean over the `counted` values, or for logits over the positions that have any."""
    axis = 1 if student.ndim > 3 else -1  # classes of an image's pixels, else of a sample or token
    counted = counted.expand_as(student)
    if target == "logits":
        counted = counted.any(axis, keepdim=True)
    # Masked classes are -inf on both sides, and their difference would be NaN.
    student, teacher = (it.float().clamp(min=-1e9).where(counted, 0) for it in (student, teacher))
    if target == "outputs":
        mean = F.mse_loss(student, teacher)
    else:
        terms = F.kl_div(
            student.log_softmax(axis), teacher.log_softmax(axis), reduction="none", log_target=True
        )
        mean = terms.sum(axis).mean()
    return mean / (counted.sum().clamp(min=1).float() / counted.numel())


def _depends_on(loss: Tensor, tensor: Tensor) -> bool:
    goal, nodes, seen = get_gradient_edge(tensor)[:2], [loss.grad_fn], set()
    for node in nodes:  # breadth first, since an output lies near the loss
        for edge in node.next_functions if node else ():
            if edge == goal:
                return True
            if edge[0] not in seen:
                seen.add(edge[0])
                nodes.append(edge[0])
    return False
