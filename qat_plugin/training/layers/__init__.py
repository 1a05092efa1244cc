"""The kinds of layer that can be quantized."""

from torch import nn

from qat_plugin.training.layers.base import Layer
from qat_plugin.training.layers.conv import Conv
from qat_plugin.training.layers.linear import Linear

KINDS: tuple[type[Layer], ...] = (Linear, Conv)


def kind_of(module: nn.Module) -> type[Layer] | None:
    if isinstance(module, Layer):
        return module.mixins[-1]
    return next((kind for kind in KINDS if kind.accepts(module)), None)
