"""Chooses the kernel that runs an integer product, and offers the other operations on codes."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from qat_plugin.inference.kernels import (
    avx512,
    compiled,
    onednn,
    quint8,
    reference,
    rewrites,
    saturation,
    scaling,
)
from qat_plugin.inference.kernels.dynamic import DynamicKernel
from qat_plugin.inference.kernels.interface import Grid, IntegerProduct, Kernel, NaNError, Shape
from qat_plugin.inference.kernels.reference import Pair, ReferenceKernel, dequantize
from qat_plugin.inference.kernels.verified import Verified
from qat_plugin.inference.kernels.weight_only import ByteKernel, Int4Kernel, WeightKernel
from qat_plugin.numerics import pairs
from qat_plugin.numerics.products import Conv, ConvTranspose, Linear

__all__ = [
    "DynamicKernel",
    "WeightKernel",
    "add",
    "average",
    "dequantize",
    "gate",
    "look_up",
    "max_pool",
    "quantize",
    "resolve_engine",
    "select_dynamic_kernel",
    "select_kernel",
    "select_weight_kernel",
]

# On AVX2, oneDNN's convolutions take 0.5 to 1.0 of fbgemm's time. qnnpack is for ARM, which has neither.
_FASTEST_FIRST = ("onednn", "x86", "fbgemm", "qnnpack", "reference")


def resolve_engine(engine: str) -> str:
    """The backend that `engine` means on this machine."""
    usable = [backend for backend in _FASTEST_FIRST if _available(backend)]
    if engine == "auto":
        return usable[0]
    if engine not in usable:
        problem = "is not in this build of torch for this CPU" if engine in _FASTEST_FIRST else "is unknown"
        raise ValueError(f"Engine {engine!r} {problem}. Use engine='auto', or one of: {', '.join(usable)}.")
    return engine


def select_kernel(engine: str, product: IntegerProduct, output: Grid | None, input_shape: Shape) -> Kernel:
    """A kernel that maps codes to codes on `output`, or to float32, within one code of exact arithmetic.

    It is the engine's own if that runs it rightly on this CPU, else oneDNN's or fbgemm's, else the reference;
    its name says which. `input_shape` only guides the packing: the kernel takes any batch and image size.
    """
    backend = resolve_engine(engine)
    if engine == "auto" and isinstance(product.op, Linear) and _available("fbgemm"):
        backend = "fbgemm"  # As fast as oneDNN on many rows, and two to four times faster on one.
    elif engine == "auto" and _available("avx512"):
        backend = "avx512"
    if backend == "reference":
        return ReferenceKernel(product, output)
    reason = scaling.refusal(product, output) if product.weight.is_cpu else "not on the CPU"
    if reason:
        return ReferenceKernel(product, output, f"float ({reason})")
    kernel = _rewritten(backend, output, product, _runnable(product, input_shape))
    if not kernel.integer:
        return ReferenceKernel(product, output, kernel.name)
    return rewrites.Checked(kernel, product, output)


def select_weight_kernel(
    engine: str, codes: Tensor, scale: Tensor, zero_point: Tensor | None, block_size: int, bits: int
) -> WeightKernel | None:
    """A kernel for float inputs and int8 codes [out, in] with scales [out, blocks].

    None if nothing beats dequantizing the weight.
    """
    if resolve_engine(engine) == "reference" or not codes.is_cpu or codes.shape[1] % block_size:
        return None
    if bits <= 4 and Int4Kernel.fits(codes, block_size):
        return Int4Kernel(codes, scale, zero_point, block_size)
    return ByteKernel(codes, scale, zero_point, block_size) if _available("fbgemm") else None


def select_dynamic_kernel(engine: str, codes: Tensor, scale: Tensor) -> DynamicKernel | None:
    """A kernel for inputs quantized row by row and int8 codes [out, in] with scales [out].

    None if no integer kernel runs it.
    """
    product = IntegerProduct(
        Linear(), codes, scale, codes.new_zeros(len(codes), dtype=torch.int32), Grid(1.0, 0)
    )
    kernel = select_kernel(engine, product, None, (128, codes.shape[1]))
    return DynamicKernel(kernel, product) if kernel.integer else None


def quantize(x: Tensor, grid: Grid) -> Tensor:
    """Codes on `grid`, in any layout. Raises NaNError if `x` holds NaN."""
    if (codes := compiled.quantize(x, grid)) is not None:
        return codes
    if x.numel() and x.detach().amax().isnan():
        raise NaNError
    return reference.quantize(x, grid)


def add(engine: str, a: Tensor, a_grid: Grid, b: Tensor, b_grid: Grid, output: Grid) -> Tensor:
    """The sum of two tensors of one shape, as codes on `output`."""
    if a.shape != b.shape:
        raise ValueError(f"Codes to add must have one shape, got {tuple(a.shape)} and {tuple(b.shape)}.")
    if engine != "reference":
        if (total := compiled.add(a, a_grid, b, b_grid, output)) is not None:
            return total
        if quint8.can_add(a, a_grid, b_grid, output):
            return quint8.add(a, a_grid, b, b_grid, output).clamp_(output.low, output.high)
    return reference.add(a, a_grid, b, b_grid, output)


def look_up(codes: Tensor, table: Tensor) -> Tensor:
    """`table[codes]`, for a table of 256 codes or floats."""
    found = compiled.look_up(codes, table)
    return reference.look_up(codes, table) if found is None else found


def average(codes: Tensor, table: Tensor) -> Tensor:
    """The mean of the floats `table[codes]` over each image's pixels, as [batch, channels, 1, 1]."""
    means = compiled.average(codes, table)
    return reference.average(codes, table) if means is None else means


def gate(codes: Tensor, table: Tensor, gates: Tensor, output: Grid) -> Tensor:
    """The floats `table[codes]` times float32 gates [batch, channels, 1, 1], as codes on `output`."""
    gated = compiled.gate(codes, table, gates, output)
    return reference.gate(codes, table, gates, output) if gated is None else gated


def max_pool(
    engine: str,
    codes: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`F.max_pool2d` on codes."""
    size, step, pad, gap = map(_pair, (kernel_size, stride or kernel_size, padding, dilation))
    fused = engine != "reference" and quint8.can_max_pool(codes, size, gap)
    return (quint8.max_pool if fused else reference.max_pool)(codes, size, step, pad, gap, ceil_mode)


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _available(backend: str) -> bool:
    if backend == "onednn":
        return onednn.available()
    if backend == "avx512":
        return avx512.library() is not None
    return backend == "reference" or quint8.available(backend)


def _runnable(product: IntegerProduct, shape: Shape) -> Shape:
    """The nearest shape that the product can run on. `Checked` deals with inputs of the others."""
    op, weight, shape = product.op, product.weight.shape, tuple(max(size, 1) for size in shape)
    if isinstance(op, Linear):
        return (*shape[:-1], weight[1])
    sizes = shape[2:]
    if isinstance(op, Conv):
        axes = zip(sizes, weight[2:], op.padding, op.dilation, strict=True)
        sizes = tuple(max(n, gap * (size - 1) + 1 - 2 * pad) for n, size, pad, gap in axes)
    return (shape[0], weight[1] * op.groups, *sizes)


def _rewritten(backend: str, output: Grid | None, product: IntegerProduct, shape: Shape) -> Kernel:
    """Reduce every product to a matrix product or a 2-d or 3-d convolution."""
    if isinstance(product.op, Linear):
        return rewrites.Rows(product, shape, partial(_first_exact, backend, output))
    if isinstance(product.op, ConvTranspose):
        return rewrites.Phases(product, shape, partial(_rewritten, backend, output))
    if len(product.op.stride) == 1:
        return rewrites.OneRowImage(product, shape, partial(_rewritten, backend, output))
    if any(product.op.padding):
        return rewrites.Padded(product, shape, partial(_first_exact, backend, output))
    return _first_exact(backend, output, product, shape)


def _first_exact(backend: str, output: Grid | None, product: IntegerProduct, shape: Shape) -> Kernel:
    can_overflow = cache(partial(pairs.can_overflow, product.weight))
    family, reasons = saturation.family(product), []
    if backend == "avx512" and not avx512.runs(product, output):
        backend = "onednn"
    candidates: list[Callable[[], Kernel]] = []
    for candidate in filter(_available, dict.fromkeys((backend, "onednn", "fbgemm"))):
        if reason := _refusal(candidate, product, output):
            reasons.append(reason)
            continue
        pack = partial(_pack, candidate, output)
        wide = can_overflow(saturation.shifts_pairs(candidate, product))
        if not (wide and _saturates(candidate, family)):
            candidates.append(partial(pack, product, shape))
        elif family == "depthwise":
            reasons.append("8-bit weights saturate on this CPU")
        elif candidate == "avx512":
            candidates.append(partial(avx512.Avx512Kernel, product, output, words=True))
        if wide and family != "depthwise":
            candidates.append(partial(rewrites.Halves, product, shape, pack))
    return Verified(product, output, shape, candidates, reasons)


def _refusal(backend: str, product: IntegerProduct, output: Grid | None) -> str | None:
    if backend == "avx512":
        return None
    return onednn.refusal(product) if backend == "onednn" else quint8.refusal(backend, product, output)


def _pack(backend: str, output: Grid | None, product: IntegerProduct, shape: Shape) -> Kernel:
    if backend in ("onednn", "x86") and rewrites.Subsampled.fits(product):  # x86 may hand it to oneDNN
        return rewrites.Subsampled(product, shape, partial(_pack, backend, output))
    if backend == "avx512":
        return avx512.Avx512Kernel(product, output)
    if backend == "onednn":
        return onednn.OnednnKernel(product, output, shape)
    return quint8.Quint8Kernel(backend, product, output)


@cache
def _saturates(backend: str, family: saturation.Family) -> bool:
    # fbgemm has a kernel of its own for some groups, and gives the others to its dense one.
    if family == "grouped" and _saturates(backend, "dense"):
        return True
    return saturation.probe(partial(_pack, backend), family)
