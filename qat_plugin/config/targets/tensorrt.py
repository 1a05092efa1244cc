"""What TensorRT runs."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from qat_plugin.config.presets import A8, PRESETS
from qat_plugin.config.qparams import Dynamic
from qat_plugin.config.specs import Scheme
from qat_plugin.config.targets.base import Allowed, Target
from qat_plugin.numerics.products import Conv, ConvTranspose, Linear, Product

_MOST_FP8_TAPS = 32
SLOW_FP8 = f"TensorRT has no fast float8 kernel for a convolution with groups or over {_MOST_FP8_TAPS} taps"


class TensorRT(Target):
    """Its limits tie weights to activations, and both to the kind of layer."""

    BLOCK_SIZES = (64, 128)

    def fit_layer(self, scheme: Scheme, product: Product | None) -> Scheme:
        # NVIDIA's own tools disagree on a transposed convolution's axis. One scale is right for both.
        if isinstance(product, ConvTranspose) and scheme.weight and scheme.weight.granularity == "channel":
            return Scheme(dataclasses.replace(scheme.weight, granularity="tensor"), scheme.activation)
        return scheme

    def layer_obstacle(
        self, scheme: Scheme, product: Product | None, inputs: Callable[[], int]
    ) -> str | None:
        assert scheme.weight is not None
        if product is None:
            return "TensorRT quantizes only plain convolutions and Linears"
        if block := scheme.weight.block_size:
            if not isinstance(product, Linear):
                return "TensorRT has int4 for Linears only"
            if inputs() % block:
                return f"TensorRT needs whole blocks of {block}, and it has {inputs()} inputs"
        if isinstance(product, ConvTranspose):
            if scheme.weight.codes.is_float:
                return "ModelOpt gives TensorRT no transposed convolution in float8"
            if product.groups > 1 and scheme.weight.granularity == "channel":
                return "TensorRT takes one scale for a grouped transposed convolution"
        return None

    def slowness(
        self, scheme: Scheme, product: Product | None, shape: Callable[[], Sequence[int]]
    ) -> str | None:
        if isinstance(product, Conv) and scheme.weight and scheme.weight.codes.is_float:
            return SLOW_FP8 if product.groups > 1 or math.prod(shape()[2:]) > _MOST_FP8_TAPS else None
        return None

    def _obstacle(self, scheme: Scheme) -> str | None:
        weight, activation = scheme.weight, scheme.activation
        if (found := super()._obstacle(scheme)) or weight is None:
            return found
        if weight.format == "int4":
            if weight.block_size not in self.BLOCK_SIZES:
                return "int4 weights, except in blocks of 64 or 128"
            return "int4 weights with quantized activations" if activation else None
        if weight.block_size:
            return f"{weight.format} weights in blocks"
        if activation is None or activation.format != weight.format:
            return f"{weight.format} weights with {activation.format if activation else 'float'} activations"
        if isinstance(activation.qparams, Dynamic):
            return "dynamic activations"
        return "narrow-range activations" if activation.narrow_range else None


def tensorrt() -> Target:
    signed, scales = (
        dataclasses.replace(A8, format="int8", symmetric=True),
        {"float32", "float16", "bfloat16"},
    )
    w4 = PRESETS["w4"].weight
    assert w4 is not None
    return TensorRT(
        "tensorrt",
        weights=Allowed({"int8", "float8e4m3fn", "int4"}, scales, zero_points=False),
        activations=Allowed({"int8", "float8e4m3fn"}, scales, {"tensor"}, zero_points=False),
        activations_alone=False,
        presets={
            "w8a8": Scheme(PRESETS["w8a8"].weight, signed),
            "w4": Scheme(dataclasses.replace(w4, block_size=64)),
        },
        residual=signed,
        fuses_adds=True,
    )
