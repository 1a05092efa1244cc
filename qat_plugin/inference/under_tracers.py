"""A converted layer under a tracer or `torch.func`, which cannot follow an integer kernel."""

import warnings
from typing import Any

from torch import Tensor

from qat_plugin.model.batchnorm import rounded_bias


def product(op: Any, layer: Any, x: Tensor) -> Tensor:
    """What an `IntegerOp` computes, by float ops on the values of its codes."""
    warnings.warn(
        "Under a tracer or torch.func, a converted model computes its quantized values in float. "
        "For a graph that runs on integers, use export_onnx.",
        stacklevel=1,  # one place, so that it shows once
    )
    bias = op.layout.read_bias(layer)
    if op.exchanges_codes:
        affine = None if op.norm is None else (op.norm.gain, op.norm.shift)
        step = op.input.qparams(x)[0] * op.packed.qparams()[0]
        bias = rounded_bias(bias, step, affine, op.holds_gain, op.dtype)
    return op.layout.product(op.quantize_input(x), op.weight(layer), bias)
