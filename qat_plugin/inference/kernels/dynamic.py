"""A linear layer whose input has a scale and a zero point of its own in every row."""

import torch
from torch import Tensor

from qat_plugin.inference.kernels import compiled
from qat_plugin.inference.kernels.interface import IntegerProduct, Kernel
from qat_plugin.inference.kernels.rewrites import Wrapper


class DynamicKernel(Wrapper):
    """Multiplies the raw codes on an integer kernel, then applies each row's zero point and scale."""

    def __init__(self, kernel: Kernel, product: IntegerProduct) -> None:
        self._kernel = kernel
        self._weight_sums = product.weight.sum(1, dtype=torch.int32) * product.weight_scale

    def __call__(
        self, x_codes: Tensor, x_scale: Tensor, x_zero_point: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """Map uint8 [rows, in], with float32 scales and zero points [rows, 1], to float32 [rows, out]."""
        y = self._kernel(x_codes)
        if compiled.rescale_rows_(y, x_scale, x_zero_point, self._weight_sums, bias) is not None:
            return y
        y.addcmul_(x_zero_point, self._weight_sums, value=-1).mul_(x_scale)
        return y if bias is None else y.add_(bias)
