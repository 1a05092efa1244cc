"""A converted layer under a tracer or `torch.func`, which cannot follow an integer kernel."""

import warnings
from typing import Any

from torch import Tensor

from qat_plugin.training.folding import rounded_bias


def product(unit: Any, layer: Any, x: Tensor) -> Tensor:
    """What an `IntegerUnit` computes, by float ops on the values of its codes."""
    warnings.warn(
        "Under a tracer or torch.func, a converted model computes its quantized values in float. "
        "For a graph that runs on integers, use export_onnx.",
        stacklevel=1,  # one place, so that it shows once
    )
    bias = unit.slot.read_bias(layer)
    if unit.exchanges_codes:
        affine = None if unit.norm is None else (unit.norm.gain, unit.norm.shift)
        step = unit.input.qparams(x)[0] * unit.packed.qparams()[0]
        bias = rounded_bias(bias, step, affine, unit.holds_gain, unit.dtype)
    return unit.slot.op(unit.quantize_input(x), unit.weight(layer), bias)
