"""Hooks that serve training only, and seeing a module's calls for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from qat_plugin import lightning_internals

Hook = TypeVar("Hook", bound=Callable[..., Any])


def training_only(hook: Hook) -> Hook:
    """Tag a function or method that is hung on modules, so that conversion leaves it behind."""
    vars(hook)["qat_training_only"] = True
    return hook


def temporary(hook: Hook) -> Hook:
    """Tag a hook that watches one batch, so that a copy made during that batch can be rid of it."""
    vars(hook)["qat_temporary"] = True
    return training_only(hook)


def is_temporary(hook: object) -> bool:
    return getattr(hook, "qat_temporary", False)


def is_training_only(hook: object) -> bool:
    return getattr(hook, "qat_training_only", False)


@contextmanager
def around_calls(
    module: nn.Module, enter: Callable[[], None], leave: Callable[[Any, Any, Any], Any]
) -> Iterator[None]:
    """Call `enter` before each forward, and `leave(args, kwargs, output)` after it, even if it raises.

    What `leave` returns replaces the output, unless it is None.
    """
    real: list[bool] = []

    @temporary
    def before(module: nn.Module, args: Any) -> None:
        real.append(not lightning_internals.is_redirected(module))
        if real[-1]:
            enter()

    @temporary
    def after(module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> Any:
        return leave(args, kwargs, output) if real and real.pop() else None

    with (
        module.register_forward_pre_hook(before),
        module.register_forward_hook(after, prepend=True, with_kwargs=True, always_call=True),
    ):
        yield
