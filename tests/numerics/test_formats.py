import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from qat_plugin.numerics import reference
from qat_plugin.numerics.arithmetic import quantize
from qat_plugin.numerics.fake_quant.api import fake_quantize
from qat_plugin.numerics.formats import get_format
from qat_plugin.numerics.tiling import Tiling
from tests.numerics.cases import FLOATS, INTEGERS

ml_dtypes = pytest.importorskip("ml_dtypes")

ORACLES = {
    "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "float8e5m2": ml_dtypes.float8_e5m2,
    "float8e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "float6e2m3": ml_dtypes.float6_e2m3fn,
    "float6e3m2": ml_dtypes.float6_e3m2fn,
    "float4e2m1": ml_dtypes.float4_e2m1fn,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("fmt", FLOATS, ids=lambda fmt: fmt.name)
def test_every_code_and_tie_agrees_with_ml_dtypes(fmt, saturate):
    oracle = ORACLES[fmt.name]
    info = ml_dtypes.finfo(oracle)
    assert (fmt.bits, fmt.min, fmt.max) == (info.bits, float(info.min), float(info.max))

    values = np.arange(2**fmt.bits, dtype=np.uint8).view(oracle).astype(np.float32)
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    grid = np.append(grid, 2 * grid[-1] - grid[-2])  # The tie with this one is where overflow begins.
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, np.float32([1e30, np.inf])])
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    x = np.concatenate([points, -points])
    expected = (np.clip(x, fmt.min, fmt.max) if saturate else x).astype(oracle).astype(np.float32)

    arguments = (torch.from_numpy(x), torch.tensor(1.0), None, fmt, Tiling())
    codes = quantize(*arguments, saturate=saturate).float().numpy()
    assert_array_equal(codes, expected)
    assert_array_equal(np.signbit(codes[expected == 0]), np.signbit(expected[expected == 0]))
    assert_array_equal(fake_quantize(*arguments, saturate=saturate), expected)
    assert_array_equal(reference.quantize(x, 1.0, None, fmt, Tiling(), saturate=saturate), expected)


def test_integer_formats_saturate_at_the_limits_of_their_width():
    for fmt in INTEGERS:
        codes = quantize(torch.tensor([-1e9, 1e9]), torch.tensor(1.0), None, fmt, Tiling()).tolist()
        half = 2 ** (int(fmt.name.lstrip("uint")) - 1)
        assert codes == ([0, 2 * half - 1] if fmt.name.startswith("u") else [-half, half - 1])


@pytest.mark.parametrize("name", ["int1", "uint17", "INT8", "fp8", None])
def test_an_unknown_format_lists_the_known_ones(name):
    with pytest.raises(ValueError, match=rf"{name}.*int2 to int16.*float4e2m1"):
        get_format(name)
