"""The NumPy reference against torch's own fake-quant."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from qat_plugin.numerics import reference
from qat_plugin.numerics.tiling import Tiling
from tests.numerics.cases import INTEGERS, Case, quick, shapes


@st.composite
def per_channel_cases(draw):
    """Torch multiplies by a reciprocal and adds the zero point first, so these keep clear of ties."""
    shape, fmt = draw(shapes), draw(st.sampled_from([fmt for fmt in INTEGERS if fmt.bits <= 10]))
    tiling = Tiling(draw(st.integers(0, len(shape) - 1)))
    torch.manual_seed(draw(st.integers(0, 2**16)))
    scale = torch.randn(shape[tiling.axis]).exp()
    zero_point = torch.randint(fmt.min, fmt.max + 1, scale.shape).float()
    codes = torch.randint(fmt.min - fmt.max, 2 * fmt.max, shape) + torch.empty(shape).uniform_(-0.45, 0.45)
    x = (codes - tiling.expand(zero_point, shape)) * tiling.expand(scale, shape)
    return Case(x.requires_grad_(), scale, zero_point, fmt, tiling)


@quick
@given(per_channel_cases())
def test_value_and_mask_equal_torchs_per_channel_fake_quant(case):
    x, scale, zero_point, fmt, tiling = case
    upstream = torch.randn_like(x)
    y = torch.fake_quantize_per_channel_affine(x, scale, zero_point.int(), tiling.axis, fmt.min, fmt.max)
    y.backward(upstream)
    assert_array_equal(reference.fake_quantize(*case.numpy()), y.detach())
    assert_array_equal(reference.gradients(*case.numpy(), upstream.numpy())[0], x.grad)


@quick
@given(per_channel_cases())
def test_qparam_gradients_equal_autograd_through_a_straight_through_round(case):
    x, scale, zero_point, fmt, tiling = case
    leaves = [scale.double().requires_grad_(), zero_point.double().requires_grad_()]
    scales, zero_points = (tiling.expand(leaf, x.shape) for leaf in leaves)
    quotient, upstream = x / scales, torch.randn_like(x)
    codes = quotient + (quotient.round() - quotient).detach() + zero_points
    inside = (fmt.min <= codes.round()) & (codes.round() <= fmt.max)
    y = (torch.where(inside, codes, codes.detach().clamp(fmt.min, fmt.max)) - zero_points) * scales
    expected = torch.autograd.grad(y, leaves, upstream)
    for got, wanted in zip(reference.gradients(*case.numpy(), upstream.numpy())[1:], expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-5, atol=2e-3)
