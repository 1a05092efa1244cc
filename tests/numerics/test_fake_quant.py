import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from qat_plugin.numerics import reference
from qat_plugin.numerics.arithmetic import clipped, dequantize, quantize
from qat_plugin.numerics.fake_quant.api import fake_quantize
from qat_plugin.numerics.formats import get_format
from qat_plugin.numerics.scales import qparams_from_range
from qat_plugin.numerics.tiling import WHOLE, Tiling
from tests.numerics.cases import Case, cases, quick

UINT8 = get_format("uint8")
TILINGS = [Tiling(), Tiling(1), Tiling(1, 4), Tiling(1, 3), Tiling(-1, WHOLE)]


def clipping_case(tiling, name="uint8", shape=(2, 8, 3, 5), learned=False):
    torch.manual_seed(0)
    x, fmt = torch.randn(shape), get_format(name)
    scale, zero_point = qparams_from_range(*tiling.min_max(x * 0.7), fmt, symmetric=False)
    if learned:
        scale.requires_grad_()
        zero_point = None if zero_point is None else zero_point.requires_grad_()
    return Case(x.requires_grad_(), scale, zero_point, fmt, tiling)


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda _: None):
        function()
    return saved


@quick
@given(cases(), st.booleans())
def test_codes_and_values_equal_the_reference(case, saturate):
    codes = quantize(*case, saturate=saturate)
    value = fake_quantize(*case, saturate=saturate)
    assert (codes.dtype, value.dtype) == (case.fmt.dtype, case.x.dtype)
    assert_array_equal(codes.float(), reference.quantize(*case.numpy(), saturate=saturate))
    assert_array_equal(value, reference.fake_quantize(*case.numpy(), saturate=saturate))
    assert_array_equal(value.float(), dequantize(codes, case.scale, case.zero_point, case.tiling))


@quick
@given(cases(), st.booleans(), st.booleans())
def test_straight_through_gradient_equals_the_reference(case, is_leaf, saturate):
    x, upstream = case.x.requires_grad_(), torch.randn_like(case.x)
    y = fake_quantize(x if is_leaf else x.clone(), *case[1:], saturate=saturate)
    y.backward(upstream)
    expected = reference.gradients(*case.numpy(), upstream.numpy())[0]
    assert_array_equal(y.detach(), reference.fake_quantize(*case.numpy(), saturate=saturate))
    assert_array_equal(x.grad, expected)
    assert_array_equal(clipped(*case), expected == 0)


@quick
@given(cases())
def test_learned_gradients_equal_the_reference(case):
    leaves = [tensor.requires_grad_() for tensor in case[:3] if tensor is not None]
    upstream = torch.randn_like(case.x)
    actual = torch.autograd.grad(fake_quantize(*case), leaves, upstream)
    expected = reference.gradients(*case.numpy(), upstream.numpy())
    assert_array_equal(actual[0], expected[0])
    for got, wanted, size in zip(
        actual[1:], expected[1:], (case.fmt.max, case.scale.max().item()), strict=False
    ):
        assert_allclose(got, wanted, rtol=1e-4, atol=2e-5 * size)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_mask_is_exact_for_each_float_around_the_clipping_points(dtype):
    torch.manual_seed(0)
    bits = torch.int32 if dtype == torch.float32 else torch.int64
    for scale in torch.randn(100).mul(3).exp():
        zero_point = torch.randint(256, ()).float()
        ties = (torch.tensor([[-0.5], [255.5]], dtype=dtype) - zero_point) * scale
        x = (ties.view(bits) + torch.arange(-6, 7, dtype=bits)).view(dtype).requires_grad_()
        case = Case(x, scale, zero_point, UINT8, Tiling())
        fake_quantize(*case).sum().backward()
        assert_array_equal(x.grad, reference.gradients(*case.numpy(), np.ones(x.shape))[0])
        assert 0 < x.grad.sum() < x.numel()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("tiling", TILINGS[:3])
def test_half_inputs_are_computed_in_float32(dtype, learned, tiling):
    case = clipping_case(tiling, learned=learned)
    x = case.x.detach().to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        y = fake_quantize(x, *case[1:])
    y.sum().backward()
    wide = case._replace(x=x.float()).numpy()
    expected = reference.gradients(*wide, np.ones(x.shape))
    assert torch.equal(y, torch.from_numpy(reference.fake_quantize(*wide)).to(dtype))
    assert_array_equal(x.grad.float(), expected[0])
    if learned:
        assert_allclose(case.scale.grad, expected[1], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize(("learned", "clips"), [(False, False), (False, True), (True, True)])
def test_the_output_keeps_the_layout_and_may_be_overwritten(tiling, learned, clips):
    case = clipping_case(tiling, learned=learned)
    x = case.x.contiguous(memory_format=torch.channels_last)
    y = fake_quantize(x, *case[1:], mask=clips)
    assert y.stride() == x.stride()
    y.mul_(2).sum().backward()
    assert torch.equal(case.x.grad, torch.where(clipped(*case) & clips, 0.0, 2.0))


def test_backward_keeps_nothing_new_after_relu_and_one_byte_elsewhere():
    x, *rest = clipping_case(Tiling())
    after_relu, other = x.relu(), x * 2
    assert saved_by(lambda: fake_quantize(other, *rest, mask=False)) == []
    kept = saved_by(lambda: fake_quantize(after_relu, *rest))
    assert [t.data_ptr() for t in kept if t.ndim] == [after_relu.data_ptr()]
    assert [t.nbytes for t in saved_by(lambda: fake_quantize(other, *rest))] == [x.numel()]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("before", [torch.relu, torch.tanh, torch.clone])
def test_activation_checkpointing_gives_the_same_gradient(reentrant, before):
    x, *rest = clipping_case(Tiling())
    (expected,) = torch.autograd.grad(fake_quantize(before(x), *rest).square().sum(), x)
    checkpoint(
        lambda t: fake_quantize(t, *rest).square(), before(x), use_reentrant=reentrant
    ).sum().backward()
    assert torch.equal(x.grad, expected)


@pytest.mark.parametrize("tiling", [Tiling(), Tiling(0)])
@pytest.mark.parametrize("name", ["int4", "float4e2m1"])
def test_infinities_clip_and_nan_stays_visible(tiling, name):
    fmt, scale = get_format(name), torch.ones(tiling.scale_shape((1, 2)), requires_grad=True)
    y = fake_quantize(torch.tensor([[np.inf, -np.inf]]), scale, None, fmt, tiling)
    y.backward(torch.tensor([[1.0, 2.0]]))
    assert y.tolist() == [[fmt.max, fmt.min]]
    assert scale.grad.item() == fmt.max + 2 * fmt.min
    assert fake_quantize(torch.tensor([[np.nan]]), scale, None, fmt, tiling).isnan().all()


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("shape", [(0, 8), (2, 0)])
@pytest.mark.parametrize("learned", [False, True])
def test_empty_tensors_pass_through(tiling, shape, learned):
    case = clipping_case(tiling, shape=shape, learned=learned)
    fake_quantize(*case).sum().backward()
    assert case.x.grad.shape == quantize(*case).shape == shape


@pytest.mark.parametrize("without_data", [lambda: torch.device("meta"), FakeTensorMode])
@pytest.mark.parametrize("name", ["uint8", "float8e4m3fn"])
def test_no_value_is_read_from_a_tensor_on_another_device(without_data, name):
    for tiling in TILINGS[:3]:
        for learned in (False, True):
            with without_data():
                case = clipping_case(tiling, name, learned=learned)
                fake_quantize(*case).sum().backward()
            assert case.x.grad.shape == case.x.shape


@pytest.mark.parametrize("tiling", TILINGS[:2])
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("before", [torch.relu, torch.clone])
def test_a_gradient_penalty_can_differentiate_twice(tiling, learned, before):
    x, *rest = clipping_case(tiling, learned=learned)
    weight, inputs = torch.tensor(3.0, requires_grad=True), before(x)
    (slope,) = torch.autograd.grad((fake_quantize(inputs, *rest) * weight).sum(), inputs, create_graph=True)
    slope.square().sum().backward()
    assert weight.grad == 2 * weight * (~clipped(inputs, *rest)).sum()


def test_it_compiles_as_one_graph_with_the_same_values_and_gradients():
    fixed, learned = clipping_case(Tiling()), clipping_case(Tiling(), learned=True)
    blocked = clipping_case(Tiling(1, 4), "float4e2m1", learned=True)

    def run():
        per_token = TILINGS[-1]
        qparams = qparams_from_range(*per_token.min_max(fixed.x), UINT8, symmetric=False, scale_format="e4m3")
        dynamic = fake_quantize(fixed.x, *qparams, UINT8, per_token, mask=False)
        return torch.stack([fake_quantize(*fixed), fake_quantize(*learned), fake_quantize(*blocked), dynamic])

    leaves = [fixed.x, *learned[:3], *blocked[:2]]
    eager, compiled = run(), torch.compile(run, fullgraph=True, backend="aot_eager")()
    assert torch.equal(compiled, eager)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in (compiled, eager)))
