"""The public functions against ONNX's test vectors and its reference runtime."""

import importlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from qat_plugin.functional import dequantize, fake_quantize, quantize
from qat_plugin.numerics.formats import FORMATS, get_format
from qat_plugin.numerics.scales import qparams_from_range
from qat_plugin.numerics.tiling import WHOLE, Tiling
from tests.numerics.cases import cases, quick

onnx = pytest.importorskip("onnx")
ONNX_FORMATS = [fmt for fmt in FORMATS.values() if hasattr(onnx.TensorProto, fmt.name.upper())]
TORCH_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float8_e8m0fnu": torch.float8_e8m0fnu}


def vectors(op_type):
    importlib.import_module(f"onnx.backend.test.case.node.{op_type.lower()}")
    everything = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    found = [case for case in everything if [node.op_type for node in case.model.graph.node] == [op_type]]
    assert found
    return pytest.mark.parametrize("vector", found, ids=lambda case: case.name)


def read(vector):
    """A vector's inputs and outputs as tensors, and its attributes."""
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in vector.model.graph.node[0].attribute}
    attributes.pop("output_dtype", None)
    ((inputs, outputs),) = vector.data_sets
    return [to_torch(array) for array in inputs], [to_torch(array) for array in outputs], attributes


def format_of(value_info):
    return onnx.TensorProto.DataType.Name(value_info.type.tensor_type.elem_type).lower()


def to_torch(array):
    array = onnx.numpy_helper.to_array(array) if isinstance(array, onnx.TensorProto) else np.asarray(array)
    return torch.from_numpy(array.astype(np.float32)).to(TORCH_DTYPES.get(array.dtype.name, torch.float32))


def to_numpy(tensor, name):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name.upper()))
    return tensor.float().numpy().astype(dtype)


def run_onnx(op_type, inputs, **attributes):
    node = onnx.helper.make_node(op_type, ["x", "scale", "zero_point"], ["y"], **attributes)
    evaluator = importlib.import_module("onnx.reference").ReferenceEvaluator(node)
    return evaluator.run(None, dict(zip(node.input, inputs, strict=True)))[0]


@vectors("QuantizeLinear")
def test_quantize_passes_onnxs_vectors(vector):
    inputs, (expected,), attributes = read(vector)
    codes = quantize(*inputs, format=format_of(vector.model.graph.output[0]), **attributes)
    assert_array_equal(codes.float(), expected, strict=True)


@vectors("DequantizeLinear")
def test_dequantize_passes_onnxs_vectors(vector):
    (codes, *qparams), (expected,), attributes = read(vector)
    name = format_of(vector.model.graph.input[0])
    values = dequantize(codes.to(get_format(name).dtype), *qparams, format=name, **attributes)
    torch.testing.assert_close(values, expected, rtol=0, atol=0)


@vectors("DynamicQuantizeLinear")
def test_dynamic_qparams_pass_onnxs_vectors(vector):
    (x,), expected, _ = read(vector)
    qparams = qparams_from_range(*Tiling().min_max(x), get_format("uint8"), symmetric=False)
    actual = [quantize(x, *qparams, format="uint8").float(), *qparams]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@quick
@given(
    cases(st.sampled_from(ONNX_FORMATS), [torch.float32]).filter(
        lambda case: case.tiling.block_size != WHOLE
    ),
    st.sampled_from(["float", "float16", "bfloat16"]),
    st.booleans(),
    st.booleans(),
)
def test_random_tensors_agree_with_onnxs_reference(case, scale_type, x_is_float32, saturate):
    x, scale, zero_point, fmt, tiling = case
    if zero_point is None or fmt.is_float:
        zero_point = torch.zeros_like(scale)
    # ONNX's reference casts the quotient to int32 before it saturates, so keep that finite.
    x = (x / tiling.expand(scale, x.shape)).clamp(-6e4, 6e4) * tiling.expand(scale.clamp(1e-3, 1), x.shape)
    x = to_numpy(x, "float" if x_is_float32 else scale_type)
    qparams = to_numpy(scale.clamp(1e-3, 1), scale_type), to_numpy(zero_point, fmt.name)
    options = {"axis": tiling.axis or 0, "block_size": tiling.block_size or 0}
    codes = run_onnx("QuantizeLinear", [x, *qparams], saturate=saturate, **options)
    values = to_torch(run_onnx("DequantizeLinear", [codes, *qparams], **options))

    x, *qparams = map(to_torch, (x, *qparams))
    options |= {"format": fmt.name, "saturate": saturate}
    actual = quantize(x, *qparams, **options)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(actual.float(), to_torch(codes), **exactly)
    torch.testing.assert_close(dequantize(actual, *qparams, **options), values, **exactly)
    torch.testing.assert_close(fake_quantize(x, *qparams, **options).to(values.dtype), values, **exactly)


def test_python_numbers_e8m0_scales_and_int32_biases_are_accepted():
    x = torch.tensor([-9.0, 0.25, 0.75, 9.0])
    assert quantize(x, 0.5, 3, format="uint3").tolist() == [0, 3, 5, 7]
    assert fake_quantize(x, torch.tensor(0.5).to(torch.float8_e8m0fnu), format="int3").tolist() == [
        -2,
        0,
        1,
        1.5,
    ]
    assert dequantize(torch.tensor([-(2**30), 3], dtype=torch.int32), 0.5, format="int32").tolist() == [
        -(2**29),
        1.5,
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gradients_reach_the_input_and_the_scale(dtype):
    x = torch.tensor([0.25, 9.0], dtype=dtype, requires_grad=True)
    scale = torch.ones(1, dtype=dtype, requires_grad=True)
    fake_quantize(x, scale, format="int3").sum().backward()
    assert (x.grad.tolist(), scale.grad.tolist()) == ([1, 0], [-0.25 + 3])


@pytest.mark.parametrize(
    ("qparams", "options", "message"),
    [
        ((torch.ones(2),), {}, r"axis=1.*shape \(5,\), got \(2,\)"),
        ((torch.ones(2, 2),), {}, r"block_size=None.*got \(2, 2\)"),
        ((torch.ones(2, 2),), {"block_size": 2}, r"shape \(2, 3\), got \(2, 2\)"),
        ((torch.ones(2, 1),), {"block_size": -1}, "block_size must be positive"),
        ((torch.ones(5), torch.ones(2)), {}, r"zero_point.*\(5,\), got \(2,\)"),
        ((torch.ones(5),), {"axis": 2}, "axis=2 is out of range"),
        ((0.0,), {}, "positive and finite, got 0.0"),
        ((1.0,), {"format": "int64"}, "Unknown format 'int64'"),
    ],
)
@pytest.mark.parametrize("function", [quantize, dequantize, fake_quantize])
def test_bad_arguments_are_named(function, qparams, options, message):
    with pytest.raises(ValueError, match=message):
        function(torch.ones(2, 5), *qparams, **{"format": "int8", **options})
