import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qat_plugin.numerics import reference
from qat_plugin.numerics.fake_quant import cpu
from qat_plugin.numerics.formats import get_format
from qat_plugin.numerics.scales import qparams_from_range
from qat_plugin.numerics.tiling import WHOLE, Tiling

pytestmark = pytest.mark.skipif(
    not shutil.which("gcc") or not torch.backends.mkl.is_available(), reason="needs gcc with OpenMP"
)
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
formats = st.sampled_from(["int2", "uint2", "int4", "uint4", "int8", "uint8", "int16"]).map(get_format)
tilings = st.sampled_from([Tiling(), Tiling(0), Tiling(-1, 32), Tiling(-1, 8), Tiling(-1, WHOLE)])
shapes = st.sampled_from([(1, 32), (5, 96), (3, 7, 64), (9, 5, 26, 32)])


def operands(seed, shape, fmt, tiling, shifted):
    """A quarter of the values are ties, and some clip on either side."""
    generator = torch.Generator().manual_seed(seed)
    scale = torch.rand(tiling.scale_shape(shape), generator=generator) + 0.01
    zero_point = torch.randint(fmt.min, fmt.max + 1, scale.shape, generator=generator).float()
    steps = torch.randn(shape, generator=generator) * (fmt.max - fmt.min) / 2
    steps = steps.where(torch.rand(shape, generator=generator) > 0.25, steps.round() + 0.5)
    return steps * tiling.expand(scale, shape), scale, zero_point if shifted else None


def arrays(*tensors):
    return [None if tensor is None else tensor.detach().numpy() for tensor in tensors]


@seeded
@given(st.integers(0, 999), shapes, formats, tilings, st.booleans(), st.booleans(), st.booleans())
def test_values_and_gradients_equal_the_reference(seed, shape, fmt, tiling, shifted, learned, channels_last):
    x, scale, zero_point = operands(seed, shape, fmt, tiling, shifted)
    if channels_last and x.ndim == 4 and tiling.block_size is None:
        x = x.contiguous(memory_format=torch.channels_last)
    for leaf in (x, scale, zero_point)[: 2 + shifted if learned else 1]:
        leaf.requires_grad_()
    upstream = torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    result = cpu.fake_quantize(x, scale, zero_point, fmt, cpu.row_width(x, fmt, tiling)).result
    result.backward(upstream)

    inputs = (*arrays(x, scale, zero_point), fmt, tiling)
    np.testing.assert_array_equal(result.detach(), reference.fake_quantize(*inputs))
    grad_x, grad_scale, grad_zero_point = reference.gradients(*inputs, upstream.numpy())
    np.testing.assert_array_equal(x.grad, grad_x)
    if learned:
        np.testing.assert_allclose(scale.grad, grad_scale, rtol=1e-3, atol=1e-3 * fmt.max)
    if learned and shifted:
        np.testing.assert_allclose(zero_point.grad, grad_zero_point, rtol=1e-3, atol=1e-3)


@seeded
@given(st.integers(0, 999), shapes, formats, tilings.filter(lambda t: t.axis is not None), st.booleans())
def test_scales_from_each_rows_range_equal_the_plain_ones(seed, shape, fmt, tiling, symmetric):
    symmetric &= fmt.signed
    x = operands(seed, shape, fmt, tiling, False)[0]
    x[0] = [x[0], 0, x[0].abs(), -x[0].abs()][seed % 4]

    width = cpu.row_width(x, fmt, tiling)
    result, *qparams = cpu.fake_quantize_min_max(x, fmt, tiling, width, symmetric=symmetric)

    expected = qparams_from_range(*tiling.min_max(x), fmt, symmetric=symmetric)
    np.testing.assert_equal(arrays(*qparams), arrays(*expected))
    np.testing.assert_array_equal(result, reference.fake_quantize(*arrays(x, *expected), fmt, tiling))


@seeded
@given(st.integers(0, 999), shapes, formats.filter(lambda fmt: fmt.bits <= 8))
def test_codes_give_the_result_back_and_ends_are_the_extremes(seed, shape, fmt):
    x, scale, zero_point = operands(seed, shape, fmt, Tiling(), True)
    result, codes, ends = cpu.fake_quantize(
        x, scale, zero_point, fmt, x.numel(), with_codes=True, with_ends=True
    )
    assert codes.tensor.dtype == torch.uint8
    assert torch.equal(codes.expand(codes.tensor), result)
    assert ends == (min(0, x.min()), max(0, x.max()))


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows_in_the_ends(odd):
    x = torch.tensor([1.0, odd, -1.0])
    result, _, ends = cpu.fake_quantize(x, torch.tensor(1.0), None, get_format("int4"), 3, with_ends=True)
    assert not np.isfinite(ends).all()
    np.testing.assert_array_equal(result, np.clip(x.numpy(), -8, 7))


@pytest.mark.parametrize("tiling", [Tiling(), Tiling(0)])
def test_the_gradient_can_be_differentiated_again(tiling):
    fmt = get_format("int4")
    x, scale, _ = operands(0, (4, 32), fmt, tiling, False)
    gain = torch.ones_like(x, requires_grad=True)
    result = cpu.fake_quantize(x.requires_grad_(), scale, None, fmt, cpu.row_width(x, fmt, tiling)).result
    torch.autograd.grad((result * gain).sum(), x, create_graph=True)[0].sum().backward()
    mask = reference.gradients(*arrays(x, scale, None), fmt, tiling, np.ones(x.shape, np.float32))[0]
    np.testing.assert_array_equal(gain.grad, mask)


@pytest.mark.parametrize(
    ("x", "tiling"),
    [
        (torch.ones(4, 8)[:, ::2], Tiling()),
        (torch.ones(4, 8, dtype=torch.bfloat16), Tiling()),
        (torch.ones(4, 8, device="meta"), Tiling()),
        (torch.ones(0, 8), Tiling()),
        (torch.ones(4, 8), Tiling(1)),
        (torch.ones(4, 10), Tiling(1, 4)),
    ],
)
def test_what_is_not_dense_float32_in_whole_rows_is_left_to_the_plain_ops(x, tiling):
    assert cpu.row_width(x, get_format("int8"), tiling) == 0
