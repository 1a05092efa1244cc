"""Chooses the kernel that runs an integer product, and offers the other operations on codes."""

from functools import cache, partial

import torch
from torch import Tensor

from qat_plugin.inference.engines import onednn, quint8, reference, rewrites, scaling
from qat_plugin.inference.engines.interface import Grid, Kernel, Product
from qat_plugin.inference.engines.reference import Pair, ReferenceKernel, dequantize, quantize
from qat_plugin.inference.engines.rewrites import Shape
from qat_plugin.numerics.ops import Conv, ConvTranspose, Linear

__all__ = ["add", "dequantize", "max_pool", "quantize", "resolve_engine", "select_kernel"]

_FASTEST_FIRST = ("x86", "fbgemm", "onednn", "qnnpack", "reference")


def resolve_engine(engine: str) -> str:
    """The backend that `engine` means on this machine."""
    usable = [backend for backend in _FASTEST_FIRST if _available(backend)]
    if engine == "auto":
        return usable[0]
    if engine not in usable:
        problem = "is not in this build of torch for this CPU" if engine in _FASTEST_FIRST else "is unknown"
        raise ValueError(f"Engine {engine!r} {problem}. Use engine='auto', or one of: {', '.join(usable)}.")
    return engine


def select_kernel(engine: str, product: Product, output: Grid | None, input_shape: Shape) -> Kernel:
    """A kernel that maps codes to codes on `output`, or to float32, within one code of exact arithmetic.

    It is the engine's own if that is exact, else oneDNN's, else the reference; its name says which.
    `input_shape` only guides the packing: the kernel takes any batch and image size.
    """
    backend = resolve_engine(engine)
    if backend == "reference":
        return ReferenceKernel(product, output)
    reason = scaling.refusal(product, output) if product.weight.is_cpu else "not on the CPU"
    if reason:
        return ReferenceKernel(product, output, f"float ({reason})")
    kernel = _rewritten(backend, output, product, tuple(max(size, 1) for size in input_shape))
    if not kernel.integer:
        return ReferenceKernel(product, output, kernel.name)
    return rewrites.Checked(kernel, product, output)


def add(engine: str, a: Tensor, a_grid: Grid, b: Tensor, b_grid: Grid, output: Grid) -> Tensor:
    """The sum of two tensors of one shape, as codes saturated to 0..255."""
    if a.shape != b.shape:
        raise ValueError(f"Codes to add must have one shape, got {tuple(a.shape)} and {tuple(b.shape)}.")
    fused = engine != "reference" and quint8.can_add(a, a_grid, b_grid, output)
    return (quint8.add if fused else reference.add)(a, a_grid, b, b_grid, output)


def max_pool(
    engine: str,
    codes: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`F.max_pool2d` on codes. Plain ops come close to the engines' own kernels, so all share them."""
    return reference.max_pool(codes, kernel_size, stride, padding, dilation, ceil_mode)


def _available(backend: str) -> bool:
    if backend == "onednn":
        return onednn.available()
    return backend == "reference" or quint8.available(backend)


def _rewritten(backend: str, output: Grid | None, product: Product, shape: Shape) -> Kernel:
    """Reduce every product to a matrix product or a 2-d or 3-d convolution."""
    if isinstance(product.op, Linear):
        return rewrites.Rows(product, shape, partial(_first_exact, backend, output))
    if isinstance(product.op, ConvTranspose):
        return rewrites.Phases(product, shape, partial(_rewritten, backend, output))
    if len(product.op.stride) == 1:
        return rewrites.OneRowImage(product, shape, partial(_first_exact, backend, output))
    return _first_exact(backend, output, product, shape)


def _first_exact(backend: str, output: Grid | None, product: Product, shape: Shape) -> Kernel:
    grouped = isinstance(product.op, Conv) and product.op.groups > 1
    wide = int(product.weight.min()) < -64 or int(product.weight.max()) > 64
    reasons = []
    for candidate in filter(_available, dict.fromkeys((backend, "onednn"))):
        if reason := _refusal(candidate, product, output):
            reasons.append(reason)
        elif wide and _saturates(candidate, grouped):
            return rewrites.Halves(product, shape, partial(_first_exact, candidate, output))
        else:
            return _pack(candidate, product, output, shape)
    return ReferenceKernel(product, output, f"float ({reasons[-1]})")


def _refusal(backend: str, product: Product, output: Grid | None) -> str | None:
    if backend == "onednn":
        return onednn.refusal(product, output)
    return quint8.refusal(backend, product, output)


def _pack(backend: str, product: Product, output: Grid | None, shape: Shape) -> Kernel:
    if backend == "onednn":
        return onednn.OnednnKernel(product, output, shape)
    return quint8.Quint8Kernel(backend, product, output)


@cache
def _saturates(backend: str, grouped: bool) -> bool:
    """Whether the backend adds pairs of products in 16 bits, which 2 * 255 * 127 overflows.

    CPUs without VNNI do. Grouped convolutions have kernels of their own, which may even with it.
    """
    convolutions = [Conv((1, 1), (1, 1), (1, 1), groups) for groups in ((8, 32) if grouped else (1,))]
    for op in convolutions if grouped else (*convolutions, Linear()):
        shapes = ((32, 32 // op.groups, 3, 3), (1, 32, 8, 8)) if isinstance(op, Conv) else ((32, 32), (8, 32))
        weight = torch.full(shapes[0], 127, dtype=torch.int8, device="cpu")
        product = Product(op, weight, weight.new_ones(32).float(), weight.new_zeros(32).int(), Grid(1.0, 0))
        codes, output = weight.new_full(shapes[1], 255, dtype=torch.uint8), Grid(127.0 * weight[0].numel(), 0)
        got = _pack(backend, product, output, shapes[1])(codes)
        if (got.int() - ReferenceKernel(product, output)(codes)).abs().max() > 1:
            return True
    return False
