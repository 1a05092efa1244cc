"""Catching the calls that a step makes into the model, to make them again without the step's side effects."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qat_plugin.model import tree
from qat_plugin.model.flow.record import eagerly
from qat_plugin.model.hooks import around_calls
from qat_plugin.model.state import ModelState
from qat_plugin.training.install import evaluating


class Call(NamedTuple):
    name: str  # of the module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, model: nn.Module) -> Any:
        return tree.named_modules(model)[self.name](*self.args, **self.kwargs)

    def to(self, device: torch.device | str) -> "Call":
        """A detached copy, which holds no graph and which later writes to the batch leave alone."""
        inputs = tree_map_only(Tensor, lambda t: t.detach().to(device, copy=True), (self.args, self.kwargs))
        return Call(self.name, *inputs)


class CallCatcher:
    """Finds the outermost modules with quantized layers that a step calls; there may be no `forward`."""

    def __init__(self, model: nn.Module) -> None:
        self._watched = {name: module for name, module, it in tree.attachments(model) if it.state is not None}
        self._depth = 0
        self.caught: list[tuple[Call, Any]] = []  # each with its output
        self.listening = False

    @contextmanager
    def catching(self) -> Iterator[None]:
        self.caught, self.listening = [], True
        with ExitStack() as stack:
            for name, module in self._watched.items():
                self._watch(name, module, stack)
            yield
        # Only these need hooks from now on, which spares deep models hundreds on every step.
        self._watched = {call.name: self._watched[call.name] for call, _ in self.caught} or self._watched
        self.listening = False

    def _watch(self, name: str, module: nn.Module, stack: ExitStack) -> None:
        def enter() -> None:
            self._depth += 1

        def leave(args: Any, kwargs: Any, output: Any) -> None:
            self._depth -= 1
            if self.listening and self._depth == 0 and output is not None:
                self.caught.append((Call(name, args, kwargs), output))

        stack.enter_context(around_calls(module, enter, leave))


@contextmanager
def aside(model: nn.Module, **switches: Any) -> Iterator[None]:
    """Run in eval mode with these switches, leaving no trace in gradients, ranges or random state."""
    state: ModelState = tree.state_of(model)
    switches = {"observe": False, "in_step": False, "probe": None, "watch": None, "recorder": None} | switches
    before = {key: getattr(state, key) for key in switches}
    vars(state).update(switches)
    try:
        with evaluating(model), torch.no_grad(), eagerly(), torch.random.fork_rng([]):
            yield
    finally:
        vars(state).update(before)


def main_output(output: Any) -> Tensor | None:
    """The entry `logits` of a dict, or else the first float tensor that is no scalar, such as a loss."""
    if isinstance(output, Mapping) and output.get("logits") is not None:
        output = output["logits"]
    tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    return next((tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim), None)
