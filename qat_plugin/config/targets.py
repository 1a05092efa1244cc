"""The places that a model can ship to. The user's `engine` names one row of `TARGETS`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qat_plugin.config.presets import A8, PRESETS, resolve_scheme
from qat_plugin.config.qparams import Dynamic
from qat_plugin.config.specs import GRANULARITIES, QuantSpec, Scheme
from qat_plugin.config.values import check_flags
from qat_plugin.numerics.formats import FORMATS, Format
from qat_plugin.numerics.products import ConvTranspose, Linear, Product
from qat_plugin.numerics.scales import SCALE_FORMATS


class Allowed(NamedTuple):
    """The specs that a target runs for weights, or for activations. By default, all."""

    formats: Collection[str] = frozenset(FORMATS)
    scale_formats: Collection[str] = frozenset(SCALE_FORMATS)
    granularities: Collection[str] = GRANULARITIES
    zero_points: bool = True

    def obstacle(self, spec: QuantSpec) -> str | None:
        if spec.format not in self.formats:
            return spec.format
        if spec.scale_format not in self.scale_formats:
            return spec.scale_format
        if spec.granularity not in self.granularities:
            return f"per-{spec.granularity}"
        return "asymmetric or unsigned" if spec.has_zero_point and not self.zero_points else None


_ANY = Allowed()
_BYTES = Allowed({name for name, fmt in FORMATS.items() if not fmt.is_float and fmt.bits <= 8})
_ORT = Allowed(FORMATS.keys() - {"float4e2m1", "float6e2m3", "float6e3m2"}, {*SCALE_FORMATS} - {"e8m0"})


@dataclass(frozen=True)
class Target:
    engine: str
    kernels: str = "auto"  # what computes the converted model in this process; see `inference.kernels`
    runtime: str | None = None  # what takes over its calls; see `deploy.convert`
    weights: Allowed = _ANY
    activations: Allowed = _ANY
    activations_alone: bool = True  # a layer with float weights may have quantized inputs
    presets: Mapping[str, Scheme] = field(default_factory=dict, hash=False)  # those that it fits to itself
    residual: QuantSpec = A8  # for the outputs that cannot take their layer's activation spec
    tabulates: bool = False  # a convolution before SiLU, Hardswish or a sigmoid writes codes for a table
    # Without VNNI, x86 adds pairs of products in 16 bits: 2 * 255 * 127 overflows, 2 * 255 * 64 does not.
    seven_bit_weights: bool = False
    # Its convolutions add a residual themselves, so only the shortcut gets a quantizer.
    fuses_adds: bool = False
    # Its convolutions write codes only, so each needs a quantizer on its output.
    convs_write_codes: bool = False
    linears_write_codes: bool = False  # the same for its Linears with static inputs
    # Those layers get that quantizer even where the model returns their result, which is then rounded.
    quantizes_model_outputs: bool = False

    def fit(self, scheme: Scheme | str) -> Scheme:
        """What a preset's name means here. A scheme that is spelt out is never changed."""
        resolved = resolve_scheme(scheme)
        return self.presets.get(scheme.lower(), resolved) if isinstance(scheme, str) else resolved

    def fit_layer(self, scheme: Scheme, product: Product | None) -> Scheme:
        """What a fitted preset means for a layer with this product."""
        return scheme

    def fit_place(self, scheme: Scheme, inputs: Callable[[], int], is_inner: bool) -> Scheme:
        """The same for its width, and for a product whose result stays inside its layer, as in attention."""
        return scheme

    def layer_obstacle(
        self, scheme: Scheme, product: Product | None, inputs: Callable[[], int]
    ) -> str | None:
        """Why it cannot run one layer in a scheme that it runs. `inputs` gives the layer's input channels."""
        return None

    def check(self, scheme: Scheme) -> None:
        """Refuse a scheme that this target cannot run."""
        if obstacle := self._obstacle(scheme):
            names = ", ".join(name for name in PRESETS if not self._obstacle(self.fit(name)))
            raise ValueError(
                f"The engine {self.engine!r} cannot run {obstacle}. Use a preset that it runs ({names}), "
                "or engine='auto', which stores any format packed and computes it in float if it must."
            )

    def _obstacle(self, scheme: Scheme) -> str | None:
        if scheme.weight and (found := self.weights.obstacle(scheme.weight)):
            return f"{found} weights"
        if scheme.activation and (found := self.activations.obstacle(scheme.activation)):
            return f"{found} activations"
        if scheme.activation and scheme.weight is None and not self.activations_alone:
            return "quantized activations with float weights"
        return None

    def weight_codes(self, scheme: Scheme) -> Format:
        """The codes that the scheme's weights may take on this engine."""
        assert scheme.weight is not None
        codes = scheme.weight.codes
        if self.seven_bit_weights and codes.bits == 8 and multiplies_integers(scheme):
            return dataclasses.replace(codes, min=-63, max=63)
        return codes

    def __getstate__(self) -> dict[str, Any]:
        """Only what the user chose is pickled, so rows can change."""
        return {"engine": self.engine, "seven_bit_weights": self.seven_bit_weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(TARGETS[state["engine"]]), seven_bit_weights=state["seven_bit_weights"])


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


class ExecuTorch(Target):
    """The limits of its XNNPACK backend, where only Linears have dynamic inputs and blocks."""

    def fit_layer(self, scheme: Scheme, product: Product | None) -> Scheme:
        # Its dynamic convolution has one range for a whole image, and none is depthwise.
        is_conv = product is not None and not isinstance(product, Linear)
        return PRESETS["w8a8"] if is_conv and _is_dynamic(scheme) else scheme

    def fit_place(self, scheme: Scheme, inputs: Callable[[], int], is_inner: bool) -> Scheme:
        weight = scheme.weight
        if weight and weight.block_size and inputs() % weight.block_size:
            weight = dataclasses.replace(weight, granularity="channel", block_size=None)
        # No module returns an inner result, so none can quantize it. Only dynamic kernels write floats.
        return Scheme(weight, PRESETS["w8a8-dynamic"].activation if is_inner else scheme.activation)

    def layer_obstacle(
        self, scheme: Scheme, product: Product | None, inputs: Callable[[], int]
    ) -> str | None:
        if found := self._obstacle(scheme):
            return f"XNNPACK takes no {found}"
        if scheme.weight and (block := scheme.weight.block_size) and inputs() % block:
            return f"XNNPACK needs whole blocks of {block}, and it has {inputs()} inputs"
        if product is not None and scheme.activation is None:
            return "XNNPACK has no kernel for quantized weights with float inputs"
        if product is None or isinstance(product, Linear):
            return None
        if _is_dynamic(scheme):
            return "XNNPACK has dynamic inputs by token for Linears only"
        if len(product.stride) > 2:
            return "XNNPACK has no 3D convolution"
        if isinstance(product, ConvTranspose) and product.groups > 1:
            return "XNNPACK has no grouped transposed convolution with a scale for each channel"
        return None

    def _obstacle(self, scheme: Scheme) -> str | None:
        weight, activation = scheme.weight, scheme.activation
        if (found := super()._obstacle(scheme)) or weight is None:
            return found
        if weight.block_size:
            if weight.codes.bits > 4 or weight.block_size % 32 or weight.scale_format != "bfloat16":
                return "blocks, except of 4 bits, a multiple of 32 weights and bfloat16 scales"
            if activation and not _is_dynamic(scheme):
                return "blocks with static activations"
        if activation and activation.narrow_range:
            return "narrow-range activations"
        if activation and _is_dynamic(scheme):
            if (
                activation.granularity != "token"
                or activation.symmetric
                or activation.scale_format != "float32"
            ):
                return "dynamic activations, except asymmetric ones by token with float32 scales"
            if weight.granularity == "tensor":
                return "per-tensor weights with dynamic activations"
        return None


def _is_dynamic(scheme: Scheme) -> bool:
    return scheme.activation is not None and isinstance(scheme.activation.qparams, Dynamic)


def _executorch() -> Target:
    blocks = PRESETS["w4a8-dynamic"]
    assert blocks.weight is not None
    weight = dataclasses.replace(blocks.weight, scale_format="bfloat16")
    return ExecuTorch(
        "executorch",
        weights=_BYTES._replace(zero_points=False),
        activations=Allowed({"int8", "uint8"}, granularities={"tensor", "token"}),
        activations_alone=False,
        presets={"w4a8-dynamic": Scheme(weight, blocks.activation)},
        convs_write_codes=True,
        linears_write_codes=True,
        quantizes_model_outputs=True,
    )


def _tensorrt() -> Target:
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


TARGETS = {
    target.engine: target
    for target in (
        Target("auto", seven_bit_weights=True, tabulates=True),
        Target("x86", "x86", None, _BYTES, _BYTES, seven_bit_weights=True, convs_write_codes=True),
        Target("fbgemm", "fbgemm", None, _BYTES, _BYTES, seven_bit_weights=True, convs_write_codes=True),
        Target("onednn", "onednn", None, _BYTES, _BYTES, seven_bit_weights=True),
        Target("qnnpack", "qnnpack", None, _BYTES, _BYTES, convs_write_codes=True),
        Target(
            "onnxruntime",
            "reference",
            "ort",
            _ORT,
            _ORT,
            seven_bit_weights=True,
            convs_write_codes=True,
            quantizes_model_outputs=True,
        ),
        _tensorrt(),
        _executorch(),
        Target("reference", "reference"),
    )
}


def target_of(engine: str, *, full_range_weights: bool = False) -> Target:
    if not isinstance(engine, str) or engine.lower() not in TARGETS:
        raise ValueError(f"Unknown engine {engine!r}; use one of {', '.join(TARGETS)}.")
    check_flags(full_range_weights=full_range_weights)
    target = TARGETS[engine.lower()]
    return dataclasses.replace(target, seven_bit_weights=False) if full_range_weights else target


def multiplies_integers(scheme: Scheme) -> bool:
    """Whether an int8 kernel can compute a layer of this scheme."""
    weight, activation = scheme.weight, scheme.activation
    if weight is None or activation is None or _BYTES.obstacle(weight) or _BYTES.obstacle(activation):
        return False
    whole_rows = weight.granularity != "block" and activation.granularity in ("tensor", "token")
    return whole_rows and not (weight.has_zero_point and weight.codes.bits == 8)


def exchanges_codes(scheme: Scheme) -> bool:
    """Whether a layer of this scheme takes uint8 codes, adds an int32 bias and can write uint8 codes."""
    return (
        multiplies_integers(scheme) and scheme.activation is not None and scheme.activation.fits_uint8_kernels
    )
