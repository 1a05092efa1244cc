import pytest
import torch

from qat_plugin.numerics import packing
from qat_plugin.numerics.arithmetic import quantize
from qat_plugin.numerics.formats import get_format
from qat_plugin.numerics.packing import pack, packed_size, unpack
from qat_plugin.numerics.tiling import Tiling
from tests.numerics.cases import FLOATS, INTEGERS


def random_codes(fmt, shape):
    torch.manual_seed(0)
    return quantize(torch.randn(shape) * fmt.max, torch.tensor(1.0), None, fmt, Tiling())


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(packing, "_CHUNK", 64)


@pytest.mark.parametrize("fmt", INTEGERS, ids=lambda fmt: fmt.name)
def test_integers_pack_as_the_digits_of_one_little_endian_number(fmt):
    codes = random_codes(fmt, (23, 7)).T
    number = sum((code % 2**fmt.bits) << (fmt.bits * i) for i, code in enumerate(codes.flatten().tolist()))
    assert pack(codes, fmt).numpy().tobytes() == number.to_bytes(-(-161 * fmt.bits // 8), "little")


@pytest.mark.parametrize("name", ["int2", "uint2", "int4", "uint4", "int16", *(fmt.name for fmt in FLOATS)])
def test_bytes_equal_onnxs_raw_data(name):
    onnx = pytest.importorskip("onnx")
    if not hasattr(onnx.TensorProto, name.upper()):
        pytest.skip(f"this onnx has no {name}")
    fmt, dtype = (
        get_format(name),
        onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name.upper())),
    )
    codes = random_codes(fmt, (999,))
    expected = onnx.numpy_helper.from_array(codes.float().numpy().astype(dtype)).raw_data
    assert pack(codes, fmt).numpy().tobytes() == expected


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 64), (3, 43)])
def test_unpack_undoes_pack(shape):
    for fmt in INTEGERS + FLOATS:
        codes = random_codes(fmt, shape)
        data = pack(codes, fmt)
        restored = unpack(data, fmt, shape)
        assert data.shape == (packed_size(fmt, codes.numel()),)
        assert restored.dtype == fmt.dtype and torch.equal(restored.float(), codes.float()), fmt.name


def test_eight_bit_codes_are_not_copied():
    fmt = get_format("int8")
    codes = random_codes(fmt, (4, 4))
    assert unpack(pack(codes, fmt), fmt, codes.shape).data_ptr() == codes.data_ptr()


def test_wrong_sizes_and_dtypes_fail_before_any_allocation():
    with pytest.raises(ValueError, match=r"500000000000000 bytes.*\(3,\)"):
        unpack(torch.zeros(3, dtype=torch.uint8), get_format("int4"), (10**15,))
    with pytest.raises(ValueError, match=r"int8.*float32"):
        pack(torch.zeros(3), get_format("int4"))
