"""One weight of a converted layer, and the choice of what computes its product."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat_plugin.config.engines import exchanges_codes, multiplies_integers
from qat_plugin.config.specs import Scheme
from qat_plugin.inference import engines
from qat_plugin.inference.engines.interface import Grid, Kernel, Product
from qat_plugin.inference.modules import FoldedNorm
from qat_plugin.inference.scope import hand_on
from qat_plugin.inference.stored import Frozen, FrozenQuantizer, PackedWeight, uint8_offset
from qat_plugin.inference.tensor import IntegerTensor, describe, value_of
from qat_plugin.inference.values import LayerOutput
from qat_plugin.numerics import ops
from qat_plugin.numerics.arithmetic import quantize
from qat_plugin.numerics.scales import MIN_SCALE
from qat_plugin.training.folding import BIAS_LIMIT, fold_bias, rounded_bias
from qat_plugin.training.slots import Slot

# Below this many weights, unpacking costs little and is exact, which the bfloat16 kernel is not.
_FEW_WEIGHTS = 2**16


class IntegerUnit(Frozen):
    """The converted twin of `FakeQuantUnit`. Codes and scales are its state; packed kernels are a cache."""

    def __init__(
        self,
        name: str,
        slot: Slot,
        packed: PackedWeight | None,
        input: FrozenQuantizer | None,
        *,
        engine: str,
        dtype: torch.dtype,
        feeds_codes: bool,
    ) -> None:
        super().__init__({})
        self.name, self.slot, self.packed, self.input = name, slot, packed, input
        self.engine, self.dtype, self.feeds_codes = engine, dtype, feeds_codes
        self.scheme = Scheme(packed.spec if packed else None, input.spec if input else None)
        self.exchanges_codes = slot.op is not None and exchanges_codes(self.scheme)
        self.norm: FoldedNorm | None = None

    def fold(self, norm: FoldedNorm) -> None:
        vars(self)["norm"] = norm  # it keeps its own place among the model's modules

    def __call__(self, layer: Any, x: Tensor) -> Tensor:
        op, packed, input = self.slot.op, self._modules.get("packed"), self._modules.get("input")
        assert op is not None
        if not (self.exchanges_codes and (isinstance(x, IntegerTensor) or x.is_cpu)):
            return self._in_float(layer, x.to_float() if isinstance(x, IntegerTensor) else x)
        assert isinstance(packed, PackedWeight) and isinstance(input, FrozenQuantizer)
        shape, dtype, channels_last = describe(x)
        self._check(shape, packed.shape)
        value = LayerOutput(self, layer, value_of(x).codes(input.grid), folded=False)
        if isinstance(op, ops.Linear) and not self.feeds_codes and self.norm is None:
            return value.real().to(dtype)
        result = IntegerTensor.of(value, op.output_shape(shape, packed.shape), dtype, channels_last)
        return hand_on(result) if self.norm is None else result

    def run(self, compute: Callable[[], Any], x: Any) -> Any:
        return compute()

    def quantize_input(self, x: Tensor) -> Tensor:
        return x if self.input is None else self.input(x.to_float() if isinstance(x, IntegerTensor) else x)

    def weight(self, layer: Any) -> Tensor:
        """The weight in float, laid out as [out, in, ...]. It is made anew each time, and not kept."""
        if self.packed is None:
            return self.slot.standardize(layer.read_weight(self.slot))
        weight = self.packed.real()
        if self.holds_gain:
            weight = (weight / self._gain(weight.ndim)).nan_to_num(0, 0, 0)
        return weight.to(self.dtype)

    def rows(self, layer: Any, indices: Tensor) -> Tensor:
        assert self.packed is not None
        rows = self.packed.rows(indices.reshape(-1))
        return rows.to(self.dtype).view(*indices.shape, self.packed.shape[1])

    @property
    def holds_gain(self) -> bool:
        """Whether the codes were trained with BatchNorm's gain in them, as per-tensor ones are."""
        return self.norm is not None and self.packed is not None and self.packed.spec.granularity == "tensor"

    def folds(self, norm: FoldedNorm, ndim: int) -> bool:
        assert self.packed is not None and self.slot.input_axis is not None
        if "folds" not in self.cache and norm is self.norm:
            # A negative gain negates its channel's codes, and int8 has no 128.
            self.cache["folds"] = self.holds_gain or not bool((self._centered()[norm.gain < 0] == -128).any())
        return norm is self.norm and ndim + self.slot.input_axis == 1 and self.cache["folds"]

    def multiply(self, layer: Any, codes: Tensor, folded: bool, output: Grid | None) -> Tensor:
        """Run the integer kernel, packing it on first use."""
        unbatched = self.slot.input_axis != -1 and codes.ndim == -(self.slot.input_axis or 0)
        codes = codes[None] if unbatched else codes
        key = (folded, output and output[:2])
        if (kernel := self.cache.get(key)) is None:
            kernel = self.cache[key] = self._pack(layer, folded, output, tuple(codes.shape))
            if not kernel.integer and self.engine != "reference":
                warnings.warn(
                    f"{self.name} runs as {kernel.name} on the engine {self.engine!r}.", stacklevel=2
                )
        return kernel(codes)[0] if unbatched else kernel(codes)

    def product(self, layer: Any, folded: bool) -> Product:
        """The int8 weight and int32 bias, with BatchNorm folded in if asked."""
        assert self.packed is not None and self.input is not None and self.slot.op is not None
        codes, grid = self._centered(), self.input.grid
        scale, bias = self.packed.qparams()[0].expand(len(codes)), self.slot.read_bias(layer)
        if self.norm is not None and folded != self.holds_gain:
            scale = scale * self.norm.gain if folded else (scale / self.norm.gain).nan_to_num(0, 0, 0)
        if self.norm is not None and folded:
            bias = fold_bias(bias, self.norm.gain, self.norm.shift)
        bias = torch.zeros_like(scale) if bias is None else bias.detach().float()
        # A nearly dead channel's bias would overflow int32, so it gets a coarser scale and smaller codes.
        coarse = torch.maximum(scale.abs(), bias.abs() / grid.scale / BIAS_LIMIT).clamp(min=MIN_SCALE)
        if not torch.equal(coarse, scale):
            codes = (codes * (scale / coarse).view(-1, *[1] * (codes.ndim - 1))).round_().to(torch.int8)
        steps = (bias / (grid.scale * coarse)).round().clamp(-BIAS_LIMIT, BIAS_LIMIT)
        return Product(self.slot.op, codes, coarse, steps.int(), grid)

    def kernel(self, layer: Any) -> tuple[str, bool]:
        """Name what computes this product, and say whether it multiplies integers."""
        if self.exchanges_codes:
            assert self.packed is not None and self.input is not None
            used = [kernel for key, kernel in self.cache.items() if isinstance(key, tuple)]
            if not used:
                shape = (1, self.packed.shape[1] * self.slot.groups, *[64] * (len(self.packed.shape) - 2))
                folded = self.norm is not None and self.folds(self.norm, len(shape))
                used = [self._pack(layer, folded, Grid(1.0, 0) if self.feeds_codes else None, shape)]
            return ", ".join(dict.fromkeys(k.name for k in used)), all(k.integer for k in used)
        kernel = self._row_kernel()
        if isinstance(kernel, engines.DynamicKernel):
            return f"{kernel.name}, dynamic", True
        unpacked = "float" if self.packed is None else "float from packed weights"
        return (
            unpacked if kernel is None else f"{kernel.name} to {kernel.max_rows} rows, then {unpacked}"
        ), False

    def _in_float(self, layer: Any, x: Tensor) -> Tensor:
        """The product for every input that does not arrive as static uint8 codes."""
        assert self.slot.op is not None
        bias, kernel = self.slot.read_bias(layer), self._row_kernel() if x.is_cpu and x.numel() else None
        if isinstance(kernel, engines.DynamicKernel):
            result = kernel(*self._dynamic_codes(x.reshape(-1, x.shape[-1])))
        elif kernel is not None and x.numel() <= kernel.max_rows * x.shape[-1]:
            result = kernel(self.quantize_input(x).reshape(-1, x.shape[-1]).float())
        else:
            if self.exchanges_codes:
                bias = self._off_cpu_bias(bias, x)
            return self.slot.op(self.quantize_input(x), self.weight(layer), bias)
        return (result if bias is None else result.add_(bias)).to(x.dtype).view(*x.shape[:-1], -1)

    def _off_cpu_bias(self, bias: Tensor | None, x: Tensor) -> Tensor | None:
        assert self.packed is not None and self.input is not None
        warnings.warn(
            f"Integer kernels run on the CPU; on {x.device.type} the model computes in float.", stacklevel=2
        )
        affine = None if self.norm is None else (self.norm.gain, self.norm.shift)
        step = self.input.qparams(x)[0] * self.packed.qparams()[0]
        return rounded_bias(bias, step, affine, self.holds_gain, self.dtype)

    def _dynamic_codes(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        input = self.input
        assert input is not None
        scale, zero_point = input.qparams(rows)
        offset = uint8_offset(input.spec)
        codes = quantize(rows, scale, zero_point, input.format, input.tiling)
        shift = torch.full_like(scale, offset) if zero_point is None else zero_point + offset
        # Wrapping around is what is wanted: int8's -128 is the byte 128, and must become 0.
        return codes.view(torch.uint8).add_(offset), scale.expand(len(rows), 1), shift.expand(len(rows), 1)

    def _row_kernel(self) -> engines.DynamicKernel | engines.WeightKernel | None:
        if "rows" not in self.cache:
            self.cache["rows"] = self._select_row_kernel()
        return self.cache["rows"]

    def _select_row_kernel(self) -> engines.DynamicKernel | engines.WeightKernel | None:
        packed = self.packed
        if (
            packed is None
            or not isinstance(self.slot.op, ops.Linear)
            or self.holds_gain
            or not packed.codes.is_cpu
        ):
            return None
        (scale, zero_point), (rows, width) = packed.qparams(), packed.shape
        if multiplies_integers(self.scheme):
            return engines.select_dynamic_kernel(
                self.engine, self._centered(), scale.expand(rows).contiguous()
            )
        fmt = packed.format
        if fmt.is_float or fmt.max > 127 or math.prod(packed.shape) < _FEW_WEIGHTS:
            return None
        by_block = [
            None if t is None else t.reshape(rows if t.ndim else 1, -1).expand(rows, -1)
            for t in (scale, zero_point)
        ]
        codes = packed.unpacked().to(torch.int8)
        return engines.select_weight_kernel(
            self.engine, codes, *by_block, packed.spec.block_size or width, fmt.bits
        )  # type: ignore[arg-type,call-arg]

    def _pack(self, layer: Any, folded: bool, output: Grid | None, shape: tuple[int, ...]) -> Kernel:
        return engines.select_kernel(
            self.engine, self.product(layer, folded), output and Grid(*output[:2]), shape
        )

    def _centered(self) -> Tensor:
        """The codes less their zero point, as int8."""
        assert self.packed is not None
        codes, zero_point = self.packed.unpacked().to(torch.int8), self.packed.qparams()[1]
        return (
            codes
            if zero_point is None
            else codes - zero_point.to(torch.int8).view(-1, *[1] * (codes.ndim - 1))
        )

    def _gain(self, ndim: int) -> Tensor:
        assert self.norm is not None
        return self.norm.gain.view(-1, *[1] * (ndim - 1))

    def _check(self, shape: tuple[int, ...], weight: tuple[int, ...]) -> None:
        axis, channels = self.slot.input_axis or -1, weight[1] * self.slot.groups
        if len(shape) < -axis or shape[axis] != channels or (axis < -1 and len(shape) > 1 - axis):
            raise RuntimeError(
                f"{self.name} takes {channels} channels on axis {axis}, but got the shape {shape}."
            )

    def extra_repr(self) -> str:
        return f"engine={self.engine}"
