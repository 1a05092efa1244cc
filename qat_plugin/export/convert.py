"""The public `convert`, which also knows the engine that runs an exported graph."""

from typing import TypeVar

from torch import nn

from qat_plugin.config.engines import engine_limits
from qat_plugin.export.onnx.engine import ENGINE, run_in_onnxruntime
from qat_plugin.inference import convert as inference
from qat_plugin.training import tree

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, engine: str | None = None) -> Model:
    """Return a copy of a prepared model that runs on integer kernels: float in, float out, on the CPU.

    Args:
        engine: Where to run it. By default, the engine that it was prepared for.
    """
    limits = tree.context_of(model).limits if engine is None else engine_limits(engine)
    if limits.engine != ENGINE:
        return inference.convert(model, engine=engine)
    for _, _, unit in tree.units(model):
        limits.check(unit.scheme)
    return run_in_onnxruntime(inference.convert(model, engine="reference"))
