"""What each engine can run. These limits shape training; the kernels are in `inference.engines`."""

import dataclasses
from dataclasses import dataclass

from qat_plugin.config.specs import QuantSpec, Scheme
from qat_plugin.config.values import check_flags
from qat_plugin.numerics.formats import Format

_ONNXRUNTIME_LACKS = ("float4e2m1", "float6e2m3", "float6e3m2", "e8m0")


@dataclass(frozen=True)
class Target:
    engine: str
    # Without VNNI, x86 adds pairs of products in 16 bits: 2 * 255 * 127 overflows, 2 * 255 * 64 does not.
    seven_bit_weights: bool = False
    # Its convolutions write codes only, so each needs a quantizer on its output.
    convs_write_codes: bool = False
    # It is nothing but 8-bit integer kernels, so other formats have no business there.
    integers_only: bool = False
    lacks: tuple[str, ...] = ()

    def check(self, scheme: Scheme) -> None:
        """Refuse a scheme that this engine cannot run."""
        for role, spec in (("weights", scheme.weight), ("activations", scheme.activation)):
            if spec is None:
                continue
            unfit = [name for name in (spec.format, spec.scale_format) if name in self.lacks]
            if self.integers_only and (spec.codes.is_float or spec.codes.bits > 8):
                unfit.append(spec.format)
            if unfit:
                raise ValueError(
                    f"The engine {self.engine!r} cannot run {unfit[0]} {role}. Use an integer scheme such as "
                    "'w8a8', or engine='auto', which stores such formats packed and computes them in float."
                )

    def weight_codes(self, scheme: Scheme) -> Format:
        """The codes that the scheme's weights may take on this engine."""
        assert scheme.weight is not None
        codes = scheme.weight.codes
        if self.seven_bit_weights and codes.bits == 8 and multiplies_integers(scheme):
            return dataclasses.replace(codes, min=-63, max=63)
        return codes


TARGETS = {
    target.engine: target
    for target in (
        Target("auto", seven_bit_weights=True),
        Target("x86", seven_bit_weights=True, convs_write_codes=True, integers_only=True),
        Target("fbgemm", seven_bit_weights=True, convs_write_codes=True, integers_only=True),
        Target("onednn", seven_bit_weights=True, integers_only=True),
        Target("qnnpack", convs_write_codes=True, integers_only=True),
        Target("onnxruntime", seven_bit_weights=True, convs_write_codes=True, lacks=_ONNXRUNTIME_LACKS),
        Target("reference"),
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
    if weight is None or activation is None or not (_fits_a_byte(weight) and _fits_a_byte(activation)):
        return False
    whole_rows = weight.granularity != "block" and activation.granularity in ("tensor", "token")
    return whole_rows and not (weight.has_zero_point and weight.codes.bits == 8)


def exchanges_codes(scheme: Scheme) -> bool:
    """Whether a layer of this scheme takes uint8 codes, adds an int32 bias and can write uint8 codes."""
    return (
        multiplies_integers(scheme) and scheme.activation is not None and scheme.activation.fits_uint8_kernels
    )


def _fits_a_byte(spec: QuantSpec) -> bool:
    return not spec.codes.is_float and spec.codes.bits <= 8
