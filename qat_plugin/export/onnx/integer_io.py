"""Graph inputs and outputs as integer codes."""

import json
from collections.abc import Sequence

import onnx_ir as ir
from torch import Tensor

from qat_plugin.export.onnx.editing import Editor, data_type
from qat_plugin.export.onnx.lowering import static_qparams, to_codes
from qat_plugin.export.onnx.marks import Marks, Static, container
from qat_plugin.export.onnx.placement import quantize, quantizer_of, readers
from qat_plugin.numerics.formats import get_format
from qat_plugin.numerics.scales import qparams_from_range

METADATA_KEY, VERSION = "qat_plugin.quantized_io", 1


def add_output_quantizers(graph: ir.Graph, marks: Marks, examples: Sequence[Tensor]) -> None:
    """Training leaves a model's last output in float, so its range is taken from the example's."""
    for value, example in zip(list(graph.outputs), examples, strict=True):
        index = quantizer_of(value)
        if example.is_floating_point() and (index is None or marks[index].codes.is_float):
            codes = get_format("uint8")
            scale, zero_point = qparams_from_range(example.min(), example.max(), codes, symmetric=False)
            assert zero_point is not None
            quantize(value, marks.add(Static(codes, float(scale), int(zero_point))))


def expose_codes(model: ir.Model, marks: Marks) -> dict[str, Static]:
    """Cut the graph at the quantizers next to its float inputs and outputs, and return them by name."""
    graph, found = model.graph, {}
    for position, value in enumerate(graph.outputs):
        if (index := quantizer_of(value)) is not None and (node := value.producer()) is not None:
            codes = to_codes(Editor(model, node), node.inputs[0], marks[index], whole_bytes=True)[0]
            codes.name, value.name = value.name, f"{value.name}_float"
            codes.shape, codes.dtype = value.shape, data_type(_type_name(marks[index]))
            graph.outputs[position] = codes
            found[str(codes.name)] = marks[index]
    for value in graph.inputs:
        if value.dtype == ir.DataType.FLOAT:
            found[str(value.name)] = _expose_input(model, value, marks)
    described = {
        name: {"scale": it.scale, "zero_point": it.zero_point, "min": it.codes.min, "max": it.codes.max}
        for name, it in found.items()
    }
    model.metadata_props[METADATA_KEY] = json.dumps({"version": VERSION, "tensors": described})
    return found


def _expose_input(model: ir.Model, value: ir.Value, marks: Marks) -> Static:
    nodes = readers(value)
    indices = {quantizer_of(node.outputs[0]) for node in nodes}
    if len(indices) != 1 or (index := indices.pop()) is None or marks[index].codes.is_float:
        raise ValueError(
            f"quantized_io=True needs the input {value.name!r} to go straight into one static, per-tensor "
            "integer quantizer. Quantize the first layer with a scheme such as 'w8a8' and move any "
            "preprocessing out of forward, or leave quantized_io out."
        )
    type_name = _type_name(marks[index])
    value.dtype = data_type(type_name)
    for editor in (Editor(model, node) for node in nodes):
        editor.replace(editor.op("DequantizeLinear", value, *static_qparams(editor, marks[index], type_name)))
    return marks[index]


def _type_name(quantizer: Static) -> str:
    return container(quantizer.codes, whole_bytes=True).name
