"""oneDNN's kernels, which take plain uint8 tensors and can return floats."""

import platform
from functools import cache

import torch
from torch import Tensor

from qat_plugin.inference.kernels.interface import Grid, IntegerProduct
from qat_plugin.inference.kernels.scaling import scale_and_bias
from qat_plugin.numerics.products import Conv


@cache
def available() -> bool:
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return on_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.onednn, "qconv_pointwise")


def refusal(product: IntegerProduct) -> str | None:
    """Why this backend must not run the product, if it must not."""
    op, (outputs, inputs) = product.op, product.weight.shape[:2]
    if not isinstance(op, Conv) or op.groups == 1:
        return None
    outputs //= op.groups
    # For other groups oneDNN has only its scalar reference loop.
    vectorized = inputs % 4 == outputs % 4 == 0 or (inputs == outputs == 1 and len(op.stride) == 2)
    return None if vectorized else "no fast kernel for these groups"


class OnednnKernel:
    name = "onednn"
    integer = True

    def __init__(self, product: IntegerProduct, output: Grid | None, input_shape: tuple[int, ...]) -> None:
        ops, op, weight = torch.ops.onednn, product.op, product.weight.contiguous()
        scale, bias = scale_and_bias(product, output)
        zero_point, zeros = product.input.zero_point, torch.zeros(1, dtype=torch.int64, device="cpu")
        result = (1.0, output.zero_point, None) if output else (1.0, 0, torch.float32)
        self._arguments: tuple[object, ...]
        if isinstance(op, Conv):
            geometry = (list(op.stride), list(op.padding), list(op.dilation), op.groups)
            packed = ops.qconv_prepack(weight, scale, 1.0, zero_point, *geometry, list(input_shape))
            self._run = ops.qconv_pointwise.default.op
            self._arguments = (
                1.0,
                zero_point,
                packed,
                scale,
                zeros,
                bias,
                *geometry,
                *result,
                "none",
                [],
                "",
            )
        else:
            packed = ops.qlinear_prepack(weight, list(input_shape))
            self._run = ops.qlinear_pointwise.default.op
            self._arguments = (1.0, zero_point, packed, scale, zeros, bias, *result, "none", [], "")

    def __call__(self, codes: Tensor) -> Tensor:
        return self._run(codes, *self._arguments)
