"""How a product's sums become output codes on a backend that scales them in float32."""

from torch import Tensor

from qat_plugin.inference.kernels.interface import Grid, IntegerProduct
from qat_plugin.inference.kernels.reference import largest_sums, multipliers


def scale_and_bias(product: IntegerProduct, output: Grid | None) -> tuple[Tensor, Tensor]:
    """The weight scale and float bias to pack, given input and output scales of 1."""
    scale = multipliers(product, output)
    if output:
        # qnnpack takes nothing smaller, and from here down every int32 rounds to zero anyway.
        scale = scale.clamp(min=2.0**-32)
    return scale.float(), (product.bias * scale).float()


def refusal(product: IntegerProduct, output: Grid | None) -> str | None:
    """Why int32 sums scaled in float32 could be off by more than a code, if they could."""
    sums, bias = largest_sums(product), product.bias.abs()
    if (sums + bias).max() >= 2**31:
        return "sums can overflow int32"
    if output is None:
        return None
    scale = multipliers(product, output)
    # Backends cast to int32 before they saturate; and a sum that cancels a large bias loses its low bits.
    if ((sums + bias) * scale).max() >= 2**31 - 2**10 or (sums.minimum(bias) * scale).max() >= 2**21:
        return "the output scale is too fine"
    return None
