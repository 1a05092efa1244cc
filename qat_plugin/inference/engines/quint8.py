"""The x86, fbgemm and qnnpack kernels: the only file that uses torch's deprecated quantized tensors."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from qat_plugin.inference.engines.interface import Grid, Product
from qat_plugin.inference.engines.reference import multipliers
from qat_plugin.inference.engines.scaling import scale_and_bias
from qat_plugin.numerics.ops import Conv

_ENGINE_LOCK = threading.Lock()


@cache
def _tensors_exist() -> bool:
    try:
        # Torch warns of the deprecation once in a process. Users can do nothing about it, so spend it here.
        with _ENGINE_LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _wrap(torch.zeros(1, dtype=torch.uint8), 1.0, 0)
        return hasattr(torch.ops.quantized, "conv2d_prepack")
    except (AttributeError, RuntimeError):
        return False


def available(backend: str) -> bool:
    return _tensors_exist() and backend in torch.backends.quantized.supported_engines


def refusal(backend: str, product: Product, output: Grid | None) -> str | None:
    """Why this backend must not run the product, if it must not."""
    if output is None:
        has_kernel = backend != "qnnpack" and not isinstance(product.op, Conv)
        return None if has_kernel else "no kernel with float output"
    if backend == "qnnpack" and multipliers(product, output).max() >= 255:
        return "the output scale is too fine"
    return None


class Quint8Kernel:
    integer = True

    def __init__(self, backend: str, product: Product, output: Grid | None) -> None:
        ops, op = torch.ops.quantized, product.op
        self.name, self._zero_point, self._output = backend, product.input.zero_point, output
        scale, bias = scale_and_bias(product, output)
        zeros = torch.zeros(len(scale), dtype=torch.int64)
        weight = torch._make_per_channel_quantized_tensor(
            product.weight.contiguous(), scale.double(), zeros, 0
        )
        with _global_engine(backend):
            if isinstance(op, Conv):
                name = f"conv{len(op.stride)}d"
                pack = getattr(ops, f"{name}_prepack")
                self._packed = pack(weight, bias, op.stride, op.padding, op.dilation, op.groups)
                self._run = getattr(ops, name).new
            else:
                self._packed = ops.linear_prepack(weight, bias)
                with_floats = ops.linear_with_input_q_dq_qweight_dq_output_fp32
                self._run = (ops.linear if output else with_floats).default

    def __call__(self, codes: Tensor) -> Tensor:
        if self._output is None:
            return self._run(codes.float().sub_(self._zero_point), 1.0, self._zero_point, self._packed)
        x = _wrap(codes, 1.0, self._zero_point)
        return _unwrap(self._run(x, self._packed, 1.0, self._output.zero_point), codes)


def can_add(a: Tensor, a_grid: Grid, b_grid: Grid, output: Grid) -> bool:
    # The kernel's float32 error grows with the ratio of the scales.
    return a.is_cpu and max(a_grid.scale, b_grid.scale) < 1024 * output.scale and _tensors_exist()


def add(a: Tensor, a_grid: Grid, b: Tensor, b_grid: Grid, output: Grid) -> Tensor:
    """Four times faster than plain ops, and twelve times faster than oneDNN's add, on AVX2."""
    layout = torch.channels_last if a.ndim == 4 and not a.is_contiguous() else torch.contiguous_format
    a, b, size = a.contiguous(memory_format=layout), b.contiguous(memory_format=layout), a.numel()
    # Operands of unequal rank keep torch from choosing another kernel when the global engine is qnnpack.
    left = _wrap(a.as_strided((1, size), (size, 1)), a_grid.scale, a_grid.zero_point)
    right = _wrap(b.as_strided((size,), (1,)), b_grid.scale, b_grid.zero_point)
    total = torch.ops.quantized.add.default(left, right, output.scale, output.zero_point)
    return a.new_empty(0).set_(total.untyped_storage(), 0, a.shape, a.stride())


@contextmanager
def _global_engine(backend: str) -> Iterator[None]:
    """Packing reads the global engine. Packed weights remember theirs, so calls do not."""
    with _ENGINE_LOCK:
        found = torch.backends.quantized.engine
        torch.backends.quantized.engine = backend
        try:
            yield
        finally:
            torch.backends.quantized.engine = found


def _wrap(codes: Tensor, scale: float, zero_point: int) -> Tensor:
    """View codes as a quantized tensor, without a copy."""
    empty = torch._empty_affine_quantized((0,), scale=scale, zero_point=zero_point, dtype=torch.quint8)
    return empty.set_(codes.untyped_storage(), codes.storage_offset(), codes.shape, codes.stride())


def _unwrap(x: Tensor, like: Tensor) -> Tensor:
    """View a quantized tensor as codes. `int_repr` copies, and takes longer than many a convolution."""
    return like.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
