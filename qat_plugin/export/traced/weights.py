"""A weight op's weight and bias as the tensors that an ONNX file stores."""

import torch
from torch import nn

from qat_plugin.export.traced.placeholders import Stored, container
from qat_plugin.inference.integer_op import IntegerOp
from qat_plugin.numerics.tiling import Tiling


def packed_weight(op: IntegerOp, folded: bool = False) -> Stored:
    """The codes as they were trained."""
    packed = op.packed
    assert packed is not None
    scale, zero_point = packed.qparams()
    if folded and op.norm is not None and scales_take_gain(op):
        scale = scale * op.norm.gain.view(-1, *[1] * (scale.ndim - 1))
    name, holder = f"{op.name}.weight".lstrip("."), container(packed.format).name
    return Stored(name, holder, packed.unpacked(), scale, zero_point, packed.tiling, packed.spec.scale_format)


def scales_take_gain(op: IntegerOp) -> bool:
    spec = op.scheme.weight
    return spec is not None and spec.granularity != "tensor" and spec.scale_format == "float32"


def integer_product(
    op: IntegerOp, layer: nn.Module, folded: bool, whole_bytes: bool
) -> tuple[Stored, Stored]:
    """The weight and the int32 bias that the integer kernels multiply and add."""
    assert op.packed is not None and op.input is not None
    product, holder = op.product(layer, folded), container(op.packed.format, whole_bytes=whole_bytes)
    codes, scale, bias, zero_point = product.weight, product.weight_scale, product.bias, None
    if holder.bits < 8:
        rows, trained = codes.flatten(1), op.packed.qparams()[1]
        zero_point = (
            rows.new_zeros(len(rows), dtype=torch.int8)
            if trained is None
            else trained.expand(len(rows)).char()
        )
        # A negative gain has turned int4's -8 into 8. Such a channel keeps the sign in its scale instead.
        fits = (rows.amin(1) + zero_point >= holder.min) & (rows.amax(1) + zero_point <= holder.max)
        sign = torch.where(fits, 1, -1).char()
        codes = (rows * sign[:, None] + zero_point[:, None]).view(codes.shape)
        scale, bias = scale * sign, bias * sign
    tiling = Tiling(0)
    if op.packed.spec.granularity == "tensor" and bool((scale == scale[0]).all()):
        tiling, scale, zero_point = Tiling(), scale[0], None if zero_point is None else zero_point[0]
    prefix, type_name = f"{op.name}.".lstrip("."), holder.name if holder.bits < 8 else "int8"
    # onnxruntime would put a 2-bit weight between 8-bit activations into a kernel that refuses it.
    widen = holder.bits == 2 and container(op.input.format).bits == 8
    return (
        Stored(f"{prefix}weight", type_name, codes, scale, zero_point, tiling, widen=widen),
        Stored(f"{prefix}bias", "int32", bias, scale * product.input.scale, None, tiling),
    )
