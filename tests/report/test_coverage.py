"""Every product is counted, however it is spelled, and as quantized only if its weight is."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import deform_conv2d

from qat_plugin import Rule, calibrate, convert, load_quantized, prepare, register_layer, save_quantized
from qat_plugin.model import tree
from qat_plugin.report.summary import coverage
from tests.language_models import llama, with_lora
from tests.training.layer_checks import WEIGHTS_ONLY, assert_deploys, float_matrices, quantized, rounded

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Then(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.layer, self.product = nn.Linear(8, 8), product

    def forward(self, x):
        return self.product(self.layer(x))


def ones(*shape):
    return torch.ones(shape)


def image(x):
    return x.view(1, 2, 4, 4)


# Each gets a [4, 8] matrix.
SPELLINGS = {
    "mv": (lambda x: x.mv(ones(8)), 32),
    "addmv": (lambda x: torch.addmv(ones(4), x, ones(8)), 32),
    "dot": (lambda x: x[0].dot(x[1]), 8),
    "vecdot": (lambda x: torch.linalg.vecdot(x, x), 32),
    "addbmm": (lambda x: torch.addbmm(ones(2, 3), x.view(2, 2, 8), ones(2, 8, 3)), 96),
    "inner": (lambda x: torch.inner(x, ones(3, 8)), 96),
    "multi_dot": (lambda x: torch.linalg.multi_dot([x, ones(8, 2), ones(2, 5)]), 64 + 40),
    "linalg.matmul": (lambda x: torch.linalg.matmul(x, ones(8, 3)), 96),
    "keywords": (lambda x: torch.mm(mat2=ones(8, 3), input=x), 96),
    "aten": (lambda x: torch.ops.aten.mm.default(x, ones(8, 3)), 96),
    "in place": (lambda x: ones(4, 3).addmm_(x, ones(8, 3)), 96),
    "sparse": (lambda x: torch.sparse.mm(torch.eye(4).to_sparse(), x), 4 * 8),
    "bilinear": (lambda x: F.bilinear(x, x, ones(3, 8, 8)), 4 * 3 * 64),
    "convolution": (
        lambda x: torch.convolution(
            image(x), ones(3, 2, 3, 3), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
        ),
        3 * 4 * 18,
    ),
    "deformable": (lambda x: deform_conv2d(image(x), ones(1, 18, 2, 2), ones(3, 2, 3, 3)), 3 * 4 * 18),
    "attention": (lambda x: F.scaled_dot_product_attention(*[image(x)] * 3), 2 * 2 * 4**3),
    "grouped": (lambda x: F.grouped_mm(x, ones(2, 8, 4), offs=torch.tensor([1, 4], dtype=torch.int32)), 128),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_product_is_counted(name, mode):
    product, expected = SPELLINGS[name]
    model = prepare(Then(product))
    with mode():
        calibrate(model, [torch.randn(4, 8)])
    assert sum(coverage(model).float_products.values()) == expected
    assert coverage(model).multiply_adds == 256 / (256 + expected)


def test_products_in_a_scripted_submodule_are_counted():
    model = Then(torch.jit._script.script(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))))
    assert coverage(calibrate(prepare(model), [torch.randn(4, 8)])).multiply_adds == 1 / 5


def test_a_layer_that_the_plan_leaves_float_still_counts():
    model = Then(nn.Linear(8, 8))
    model.forward = lambda x: model.product(model.layer(x)) @ model.layer.weight
    assert coverage(calibrate(prepare(model), [torch.randn(4, 8)])).multiply_adds == 1 / 3


def test_products_that_make_a_weight_do_not_count():
    model = Then(nn.utils.spectral_norm(nn.Linear(8, 8)))
    assert coverage(calibrate(prepare(model), [torch.randn(4, 8)])).multiply_adds == 1


def mixtral(implementation):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=32, num_hidden_layers=1, num_local_experts=4, **sizes)
    config._attn_implementation, config._experts_implementation = "eager", implementation
    config.use_cache = False
    return transformers.MixtralForCausalLM(config).eval()


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm", "fallback"])
def test_experts_that_a_rule_keeps_float_count_as_float(implementation, monkeypatch):
    tokens, reference = torch.randint(32, (2, 6)), mixtral("eager")
    with FlopCounterMode(display=False) as flops:
        reference(tokens)
    if implementation == "fallback":
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    model = mixtral(implementation.replace("fallback", "grouped_mm"))
    calibrate(prepare(model, rules=[Rule("*.experts", None)]), [tokens])
    in_linears = 12 * sum(it.weight.numel() for it in reference.modules() if isinstance(it, nn.Linear))
    assert coverage(model).multiply_adds == pytest.approx(2 * in_linears / flops.get_total_flops())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.down = nn.Parameter(torch.randn(12, 8)), nn.Parameter(torch.randn(12, 4))

    def forward(self, x):
        return (x @ self.weight.T.clone()).relu() @ self.down


@pytest.fixture
def gated(monkeypatch):
    monkeypatch.setattr("qat_plugin.model.layers.own_forward._registered", {})
    return Gated()


def test_only_the_products_of_a_registered_weight_count_as_quantized(gated):
    register_layer(Gated, "weight")
    assert coverage(quantized(gated, torch.randn(3, 8))).multiply_adds == 8 / (8 + 4)


def test_a_second_registration_adds_a_weight_and_a_repeated_one_replaces_it(gated, tmp_path):
    for weight, axis in (("down", 0), ("weight", 0), ("down", 1)):
        register_layer(Gated, weight, axis)
    x = torch.randn(3, 8)
    expected = (x @ rounded(gated.weight).T).relu() @ rounded(gated.down, axis=1)
    torch.testing.assert_close(quantized(gated, x, scheme=WEIGHTS_ONLY)(x), expected)
    model = quantized(gated, x)
    assert (coverage(model).weights, coverage(model).multiply_adds) == (1, 1)
    assert sum(op.input is not None for *_, op in tree.weight_ops(model)) == 1
    assert float_matrices(assert_deploys(model, Gated(), tmp_path, x)) == []
    restored = prepare(Gated()).eval()
    restored.load_state_dict(copy.deepcopy(model.state_dict()))
    assert torch.equal(restored(x), model(x))


def test_a_model_stored_when_only_the_last_registration_counted_still_loads(gated, tmp_path):
    register_layer(Gated, "down", 1)
    stored = quantized(gated, x := torch.randn(3, 8))
    save_quantized(convert(stored), tmp_path)
    register_layer(register_layer(Gated, "weight"), "down", 1)
    restored = prepare(Gated()).eval()
    restored.load_state_dict(stored.state_dict())
    assert torch.equal(restored(x), stored(x))
    assert torch.equal(load_quantized(Gated(), tmp_path)(x), convert(stored)(x))


def test_a_merged_adapter_is_no_float_weight():
    assert coverage(prepare(with_lora(llama()), "w4")).weights == coverage(prepare(llama(), "w4")).weights


def test_a_misspelt_registration_can_be_corrected(gated):
    register_layer(register_layer(Gated, "dwon"), "down", 1)
    with pytest.warns(UserWarning, match="'dwon', which .*Gated lacks"):
        assert coverage(prepare(gated)).weights == 1 / 3


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_registered_experts_are_quantized(implementation, gated, tmp_path):
    model, tokens = mixtral(implementation), torch.randint(32, (2, 6))
    experts = type(model.model.layers[0].mlp.experts)
    register_layer(experts, "gate_up_proj", 1)
    half = sum(op.multiply_adds for *_, op in tree.weight_ops(quantized(model, tokens)))
    register_layer(experts, "down_proj", 1)
    whole = quantized(model, tokens)
    assert sum(op.multiply_adds for *_, op in tree.weight_ops(whole)) - half == 12 * 2 * 32 * 16
    assert not any("experts" in where for where in coverage(whole).float_products)
    assert_deploys(whole, mixtral(implementation), tmp_path, tokens, decibels=30)
