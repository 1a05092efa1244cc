"""The peer, set up by hand: per-channel weights, and learned scales that start at the least squared error."""

import torch
from brevitas import nn as qnn
from brevitas.graph.calibrate import calibration_mode
from brevitas.graph.quantize import layerwise_quantize
from brevitas.quant.scaled_int import (
    Int8ActPerTensorFloatMSE,
    Int8WeightPerChannelFloatMSE,
    Uint8ActPerTensorFloatMSE,
)
from torch import Tensor, nn


def quantize(net: nn.Module, bits: int, batches: list[Tensor]) -> nn.Module:
    """Calibrate `net`, with `stem` and `head` at 8 bits and unsigned codes where no input is negative."""
    signed = _layers_with_negative_inputs(net, batches[0])
    # Brevitas calls an option with the layer and its name only if it is a lambda.
    options = {
        "weight_quant": Int8WeightPerChannelFloatMSE,
        "weight_bit_width": lambda layer, name: 8 if name in ("stem", "head") else bits,
        "input_bit_width": lambda layer, name: 8 if name in ("stem", "head") else bits,
        "input_quant": lambda layer, name: (
            Int8ActPerTensorFloatMSE if name in signed else Uint8ActPerTensorFloatMSE
        ),
    }
    net = layerwise_quantize(
        net, {nn.Conv2d: (qnn.QuantConv2d, options), nn.Linear: (qnn.QuantLinear, options)}
    )
    with torch.no_grad():
        with calibration_mode(net.eval()):
            for batch in batches:
                net(batch)
        net(batches[0])  # sets the weights' scales
    return net.train()


@torch.no_grad()
def _layers_with_negative_inputs(net: nn.Module, sample: Tensor) -> set[str]:
    lowest: dict[str, float] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda _, args, name=name: lowest.update({name: args[0].min()}))
        for name, layer in net.named_modules()
    ]
    net.eval()(sample)
    for hook in hooks:
        hook.remove()
    return {name for name, value in lowest.items() if value < 0}
