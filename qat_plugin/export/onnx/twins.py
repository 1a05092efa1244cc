"""Stand-ins for a converted model's units and norms, which torch's exporter can trace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qat_plugin.export.onnx import weights
from qat_plugin.export.onnx.activations import StaticTwin, input_twin
from qat_plugin.export.onnx.marks import Marks, Stored, mark
from qat_plugin.inference import layouts
from qat_plugin.inference.assemble import child_name
from qat_plugin.inference.unit import IntegerUnit
from qat_plugin.numerics import ops
from qat_plugin.training import tree
from qat_plugin.training.folding import fold_bias
from qat_plugin.training.quantizer import tiled_shape


def install_twins(model: nn.Module, marks: Marks) -> None:
    """Make a converted model traceable, in place. It can no longer run."""
    for _, module, attached in list(tree.attachments(model)):
        for key, unit in attached.units.items():
            del module._modules[child_name(key)]  # or the exporter would replace its buffers by fakes
            attached.units[key] = UnitTwin(unit, module, marks)
        for handle, hook in module._forward_hooks.items():
            if hook is attached.output:
                twin = StaticTwin(marks, hook.spec, *hook.qparams(module).tolist())
                module._forward_hooks[handle] = partial(_quantize_output, twin)


def _quantize_output(twin: StaticTwin, module: nn.Module, args: Any, output: Any) -> Any:
    result = twin.on_output(module, args, output)
    return result if result is output else _strided_like(output, result)


def _strided_like(x: Tensor, marked: Tensor) -> Tensor:
    """Marks are contiguous, but a later `view` may need the strides of `x`. The graph keeps no such copy."""
    return marked if x.is_contiguous() else torch.ops.aten.copy(torch.empty_like(x), marked)


class UnitTwin:
    """Offers a layer what its `IntegerUnit` did."""

    def __init__(self, unit: IntegerUnit, layer: nn.Module, marks: Marks) -> None:
        self.unit, self.slot, self.packed, self.dtype = unit, unit.slot, unit.packed, torch.float32
        self.shape = self.slot.shape(layer) if unit.packed is None else tuple(unit.packed.shape)
        self.input = unit.input and input_twin(marks, unit.input, self.shape[1] * self.slot.groups)
        self.last: tuple[Tensor, int, Callable[[], Tensor]] | None = None
        if unit.packed is None:
            return
        self.tiled_shape = tiled_shape(self.shape, unit.packed.spec)
        # onnxruntime fuses a weight into its product only if no Transpose lies between them.
        op = self.slot.op
        self.swapped = (isinstance(op, ops.Linear) and not unit.exchanges_codes) or (
            isinstance(op, ops.ConvTranspose) and op.groups == 1 and self.tiled_shape == self.shape
        )

        def add(make: Callable[[], Stored]) -> int:
            return marks.add(lambda: make().transposed() if self.swapped else make())

        self.plain = marks.add(partial(weights.packed_weight, unit))
        self.weights, self.biases = {}, {}
        for folded in (False, True):
            if unit.exchanges_codes:
                parts = partial(weights.integer_product, unit, layer, folded, marks.whole_bytes)
                self.weights[folded] = add(lambda parts=parts: parts()[0])  # type: ignore[misc]
                self.biases[folded] = marks.add(lambda parts=parts: parts()[1])  # type: ignore[misc]
            else:
                self.weights[folded] = add(partial(weights.packed_weight, unit, folded))
        if unit.norm is not None:
            self.gain, self.shift = unit.norm.gain.clone(), unit.norm.shift.clone()
            self.folds = not unit.exchanges_codes or unit.folds(unit.norm, 1 - (self.slot.input_axis or 0))
            unit.norm.normalize = partial(self._normalize, unit.norm.normalize)  # type: ignore[method-assign]

    def __call__(self, layer: Any, x: Tensor) -> Tensor:
        x = self.quantize_input(x)
        if self.packed is None:
            assert self.slot.op is not None
            return self.slot.op(x, self.weight(layer), self.slot.read_bias(layer))
        result = self._product(layer, x, folded=False)
        if self.unit.norm is not None and self.folds and x.ndim + (self.slot.input_axis or 0) == 1:
            self.last = (result, result._version, partial(self._product, layer, x, folded=True))
        return result

    def run(self, compute: Callable[[], Any], x: Any) -> Any:
        return compute()

    def quantize_input(self, x: Tensor) -> Tensor:
        return x if self.input is None else _strided_like(x, self.input(x))

    def weight(self, layer: Any) -> Tensor:
        if self.packed is None:
            return self.unit.weight(layer)
        weight = mark("Stored", self.plain, [], self.tiled_shape).reshape(self.shape)
        return self._regained(weight, folded=False, axis=0)

    def rows(self, layer: Any, indices: Tensor) -> Tensor:
        if self.packed is None or self.packed.format.is_float:  # ONNX's Gather takes no small floats
            return F.embedding(indices, self.weight(layer))
        rows = mark("Rows", self.plain, [indices.reshape(-1)], (indices.numel(), self.shape[1]))
        return rows.reshape(*indices.shape, self.shape[1])

    def _normalize(self, in_float: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Compute the product again, folded. Unless another op reads the first, it is pruned."""
        if self.last is not None and x is self.last[0] and x._version == self.last[1]:
            return self.last[2]()
        return in_float(x)

    def _product(self, layer: Any, x: Tensor, folded: bool) -> Tensor:
        op, shape, bias = self.slot.op, self.tiled_shape, self.slot.read_bias(layer)
        assert op is not None
        weight = mark(
            "Stored", self.weights[folded], [], (shape[1], shape[0], *shape[2:]) if self.swapped else shape
        )
        if shape != self.shape:
            weight = weight.reshape(self.shape)
        if self.unit.exchanges_codes:
            if folded or bias is not None:
                bias = mark("Stored", self.biases[folded], [], shape[:1])
        else:
            weight = self._regained(weight, folded, axis=int(self.swapped))
            bias = fold_bias(bias, self.gain, self.shift) if folded else bias
        if self.unit.channels_last:
            weight = weight.clone(memory_format=layouts.weight_format(weight.ndim, True))
        if isinstance(op, ops.Linear) and self.swapped:
            if bias is None:
                return x @ weight
            # On matrices, onnxruntime would merge a ReLU with these two, and lose MatMulNBits.
            return (x[None] @ weight + bias).squeeze(0) if x.ndim == 2 else x @ weight + bias
        if isinstance(op, ops.ConvTranspose) and self.swapped:
            return torch.convolution(
                x, weight, bias, op.stride, op.padding, op.dilation, True, op.output_padding, 1
            )
        if isinstance(op, ops.Linear) and x.ndim != 2:  # only Gemm adds an int32 bias, and it takes matrices
            return op(x.reshape(-1, shape[1]), weight, bias).reshape(*x.shape[:-1], shape[0])
        return op(x, weight, bias)

    def _regained(self, weight: Tensor, folded: bool, axis: int) -> Tensor:
        """Put BatchNorm's gain in or take it out, where the stored scales could not."""
        if folded == self.unit.holds_gain or (folded and weights.scales_take_gain(self.unit)):
            return weight
        gain = self.gain if folded else self.gain.reciprocal().nan_to_num(0, 0, 0)
        return weight * gain.view(-1, *[1] * (weight.ndim - 1 - axis))
