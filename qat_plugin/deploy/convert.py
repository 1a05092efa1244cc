"""The public `convert`, which also knows the engine that runs an exported graph."""

from typing import TypeVar

from torch import nn

from qat_plugin.config.targets import target_of
from qat_plugin.deploy.ort import ENGINE, run_in_onnxruntime
from qat_plugin.inference import from_training as inference
from qat_plugin.model import tree

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, engine: str | None = None) -> Model:
    """Return a copy of a prepared model that runs on integer kernels: float in, float out, on the CPU.

    Args:
        engine: Where to run it. By default, the engine that it was prepared for.
    """
    target = tree.state_of(model).target if engine is None else target_of(engine)
    if target.engine != ENGINE:
        return inference.convert(model, engine=engine)
    for _, _, op in tree.weight_ops(model):
        target.check(op.scheme)
    return run_in_onnxruntime(inference.convert(model, engine="reference"))
