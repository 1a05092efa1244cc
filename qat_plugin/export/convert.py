"""The public `convert`, which also knows the engine that runs an exported graph."""

from typing import TypeVar

from torch import nn

from qat_plugin.inference import convert as inference

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, engine: str | None = None) -> Model:
    """Return a copy of a prepared model that runs on integer kernels: float in, float out, on the CPU.

    Args:
        engine: Where to run it. By default, the engine that it was prepared for.
    """
    return inference.convert(model, engine=engine)
