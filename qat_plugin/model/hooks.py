"""Seeing a module's calls for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def around_calls(
    module: nn.Module, enter: Callable[[], None], leave: Callable[[Any, Any, Any], None]
) -> Iterator[None]:
    """Call `enter` before each forward, and `leave(args, kwargs, output)` after it, even if it raises."""
    real: list[bool] = []

    def before(module: nn.Module, args: Any) -> None:
        # Under DDP, Lightning runs `training_step` by calling the module with a stand-in for `forward`.
        real.append(getattr(vars(module).get("forward"), "__name__", "") != "wrapped_forward")
        if real[-1]:
            enter()

    def after(module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        if real and real.pop():
            leave(args, kwargs, output)

    with (
        module.register_forward_pre_hook(before),
        module.register_forward_hook(after, prepend=True, with_kwargs=True, always_call=True),
    ):
        yield
