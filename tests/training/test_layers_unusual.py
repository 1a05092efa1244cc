"""Layers that are subclassed, reparametrized, tied, declared by the user or used in unusual ways."""

import copy
from functools import partial

import pytest
import torch
from timm.layers import BatchNormAct2d, Conv2dSame, StdConv2d
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from qat_plugin import QATCallback, Rule, calibrate, convert, prepare, register_layer
from qat_plugin.model import tree
from qat_plugin.report.summary import coverage, describe_plan
from tests.models import Classifier, images, loader, sqnr, trainer, with_trained_norms
from tests.training.layer_checks import (
    SIXTEEN_BITS,
    WEIGHTS_ONLY,
    assert_deploys,
    flat,
    float_matrices,
    quantized,
    rounded,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Doubling(nn.Linear):
    def forward(self, x, factor=2):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x) * factor


@pytest.mark.parametrize(
    "build", [partial(Conv2dSame, 3, 4, 3, stride=2), partial(StdConv2d, 3, 4, 3), partial(Doubling, 8, 4)]
)
def test_a_subclass_keeps_its_own_forward(build, tmp_path):
    layer, x = build(), images()
    assert sqnr(layer(x), quantized(layer, x, scheme=SIXTEEN_BITS)(x)) > 70
    oracle = copy.deepcopy(layer)
    oracle.weight.data = rounded(layer.weight)
    torch.testing.assert_close(quantized(layer, x, scheme=WEIGHTS_ONLY)(x), oracle(x))
    converted = assert_deploys(quantized(layer, x), layer, tmp_path, x)
    assert isinstance(converted, type(layer)) and float_matrices(converted) == []


def test_a_subclass_keeps_its_arguments_and_the_attributes_it_sets():
    x = torch.randn(2, 8)
    layer = quantized(Doubling(8, 4), x)
    torch.testing.assert_close(layer(x=x, factor=4), 2 * layer(x))
    assert layer.calls == 4  # calibrate runs its first batch twice


def test_a_forward_set_on_the_instance_is_kept_and_listed():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].forward = torch.neg
    assert torch.equal(prepare(model)[0](torch.ones(4)), -torch.ones(4))
    assert "replaced" in coverage(model).float_layers["0"]


REPARAMETRIZATIONS = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "old weight norm": nn.utils.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "pruned": partial(prune.l1_unstructured, amount=0.5),
}


@pytest.mark.parametrize("how", REPARAMETRIZATIONS)
@pytest.mark.parametrize(
    ("kind", "name"), [(nn.Linear, "weight"), (Doubling, "weight"), (nn.GRU, "weight_hh_l0")]
)
def test_a_derived_weight_is_rounded_as_the_layer_uses_it(how, kind, name, tmp_path):
    def build():
        return REPARAMETRIZATIONS[how](kind(8, 4), name=name)

    layer, x = build(), torch.randn(5, 8)
    keys = list(layer.state_dict())
    optimizer = torch.optim.SGD(prepare(layer, WEIGHTS_ONLY).parameters(), lr=0.1)
    flat(layer(x)).square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in layer.parameters()) and list(layer.state_dict()) == keys
    optimizer.step()
    converted = convert(layer)  # before any forward has derived the weight anew
    with torch.no_grad():
        actual, oracle = flat(layer.eval()(x)), kind(8, 4)
        for key, parameter in oracle.named_parameters():
            parameter.copy_(rounded(getattr(layer, key)) if "weight" in key else getattr(layer, key))
        torch.testing.assert_close(actual, flat(oracle(x)))
        torch.testing.assert_close(flat(converted(x)), actual)
    assert float_matrices(assert_deploys(layer, build(), tmp_path, x)) == []


class Tied(nn.Module):
    def __init__(self, functional=False):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9, bias=False)
        self.head.weight, self.functional = self.words.weight, functional

    def forward(self, words):
        x = self.mix(self.words(words))
        return x @ self.words.weight.T if self.functional else self.head(x)


WORDS = torch.arange(9)


@pytest.mark.parametrize("scheme", [WEIGHTS_ONLY, "w8a8"])
def test_a_tied_weight_of_one_scheme_is_stored_once(scheme, tmp_path):
    converted = assert_deploys(quantized(Tied(), WORDS, scheme=scheme), Tied(), tmp_path, WORDS, decibels=40)
    assert converted.head.integer.packed is converted.words.integer.packed


@pytest.mark.parametrize("head", [SIXTEEN_BITS, None])
def test_each_use_of_a_tied_weight_is_quantized_as_asked(head, tmp_path):
    model = quantized(Tied(), WORDS, scheme=WEIGHTS_ONLY, rules=[Rule("head", head)])
    weight = model.words.weight
    assert model.head.weight is weight
    converted = assert_deploys(model, Tied(), tmp_path, WORDS)
    torch.testing.assert_close(converted.words(WORDS), rounded(weight))
    assert sqnr(weight, converted.head.weight + 0) > 70


def test_a_weight_that_the_parent_multiplies_by_stays_float_and_says_why(tmp_path):
    model = quantized(Tied(functional=True), WORDS)
    assert "computes with its weight" in coverage(model).float_layers["words"]
    assert_deploys(model, Tied(functional=True), tmp_path, WORDS)


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.first, self.read_from, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.read = read

    def forward(self, x):
        return self.last(self.read(self.first(x), self.read_from.weight))


@pytest.mark.parametrize("how", [lambda layer: layer, parametrizations.weight_norm])
@pytest.mark.parametrize(
    ("read", "counts"),
    [
        (lambda x, weight: F.linear(x, F.normalize(weight) * torch.ones(4)), True),
        (lambda x, weight: x + weight[:3], True),
        (lambda x, weight: weight, True),
        (lambda x, weight: x.to(weight.dtype).type_as(weight) + weight.new_ones(4), False),
        (lambda x, weight: x @ torch.ones_like(weight), False),
    ],
)
def test_only_a_reader_of_a_weights_values_keeps_it_float(read, counts, how):
    model, x = Reader(read), torch.randn(3, 4)
    how(model.read_from)
    calibrate(prepare(model, WEIGHTS_ONLY), [x])
    assert list(coverage(model).float_layers) == ["read_from"] * counts
    torch.testing.assert_close(convert(model)(x), model(x))


class Penalized(Classifier):
    def training_step(self, batch, batch_idx):
        weight = self.net.head.weight
        penalty = sum(p.square().sum() for p in self.parameters()) + (weight @ weight.T).norm()
        return super().training_step(batch, batch_idx) + 1e-4 * penalty


def test_a_penalty_on_the_weights_leaves_them_quantized(tmp_path):
    trainer(tmp_path, QATCallback(), max_steps=2).fit(model := Penalized(), loader())
    assert coverage(model).float_layers == {} and coverage(model).multiply_adds == 1


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.never, self.in_eval = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(4, 4)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.head(self.twice(20 * self.twice(x.mean((1, 2))).relu()))
        return x if self.training else self.in_eval(x)


@pytest.mark.filterwarnings("ignore:.*has no range yet")
def test_layers_that_training_never_calls_are_listed_and_convert(tmp_path):
    trainer(tmp_path, QATCallback(), max_steps=4).fit(model := Classifier(Irregular()), loader())
    unranged = [line.split()[0] for line in describe_plan(model).splitlines() if "no training batch" in line]
    assert unranged == ["net.never", "net.in_eval"]
    assert_deploys(model.eval(), Classifier(Irregular()), tmp_path, images(), decibels=40)


def test_a_layer_called_twice_has_a_range_that_covers_both_inputs():
    model, x = Irregular().eval(), images()
    assert sqnr(model(x), quantized(model, x, scheme=SIXTEEN_BITS)(x)) > 60


def dense_class():
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.randn(8, 4))

        def forward(self, x):
            return x @ self.kernel

    return Dense


class Declared(dense_class()):
    pass


def test_a_registered_layer_is_quantized_along_its_own_axis(tmp_path):
    register_layer(Declared, weight="kernel", channel_axis=1)
    layer, x = Declared(), torch.randn(3, 8)
    torch.testing.assert_close(quantized(layer, x, scheme=WEIGHTS_ONLY)(x), x @ rounded(layer.kernel, axis=1))
    assert float_matrices(assert_deploys(quantized(layer, x), Declared(), tmp_path, x)) == []


def test_the_plan_lists_an_unknown_layer_and_counts_it_as_float():
    plan = describe_plan(
        quantized(nn.Sequential(nn.Linear(12, 8, bias=False), dense_class()()), torch.ones(12))
    )
    assert "'kernel'" in plan and "register_layer" in plan
    assert "75.0% of the weights and 75.0% of the multiply-adds" in plan  # 12 * 8 against 8 * 4


@pytest.mark.parametrize("wrong", [{"weight": "kernal"}, {"weight": "kernel", "channel_axis": 2}])
def test_a_wrong_registration_is_refused(wrong):
    with pytest.raises(ValueError, match="Correct the call of register_layer"):
        prepare(register_layer(dense_class(), **wrong)())
    with pytest.raises(TypeError, match="not an instance"):
        register_layer(nn.Linear(2, 2))


@pytest.mark.parametrize("need_weights", [False, True])
def test_the_plan_counts_the_float_products_of_attention(need_weights):
    x = torch.randn(6, 3, 8)
    plan = describe_plan(quantized(nn.MultiheadAttention(8, 2), x, x, x, None, need_weights))
    projections, scores = 4 * 18 * 8 * 8, 2 * 3 * 6 * 6 * 8
    assert f"{scores:,} multiply-adds" in plan
    assert f"{projections / (projections + scores):.1%} of the multiply-adds" in plan


@pytest.mark.parametrize(
    ("build", "shape", "expected"),
    [
        (partial(nn.Conv2d, 4, 6, 3, groups=2), (2, 4, 5, 5), 2 * 6 * 3 * 3 * 2 * 9),
        (partial(nn.ConvTranspose1d, 4, 6, 2, 2), (2, 4, 5), 2 * 5 * 4 * 6 * 2),
        (partial(nn.LSTM, 4, 6), (5, 2, 4), 10 * 4 * 6 * (4 + 6)),
        (partial(nn.GRUCell, 4, 6), (2, 4), 2 * 3 * 6 * (4 + 6)),
        (partial(nn.TransformerEncoderLayer, 4, 2, 8), (5, 2, 4), 10 * (4 * 16 + 2 * 32 + 2 * 5 * 4)),
    ],
)
@pytest.mark.parametrize("rules", [[], [Rule("1", None)]])
def test_multiply_adds_are_counted_whether_a_layer_is_quantized_or_not(build, shape, expected, rules):
    model = quantized(
        nn.Sequential(nn.Linear(1, shape[-1]), build()), torch.ones(*shape[:-1], 1), rules=rules
    )
    first = torch.Size(shape).numel()
    assert model[0]._qat.ops["weight"].multiply_adds == first
    inside = sum(op.multiply_adds for *_, op in tree.weight_ops(model))
    assert inside + sum(tree.state_of(model).progress.float_products.values()) == first + expected


def test_the_plan_counts_an_einsum_with_batch_indices():
    model = Reader(lambda x, _: torch.einsum("...ik, ...jk -> ...ij", x, x))
    assert coverage(quantized(model, torch.ones(5, 3, 4, 4))).float_products == {":einsum": 15 * 4**3}


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.SiLU, nn.PReLU])
def test_timms_norm_with_an_activation_is_folded(activation, tmp_path):
    norm = BatchNormAct2d(8, act_layer=activation, inplace=False, drop_layer=nn.Dropout)
    model, x = with_trained_norms(nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.Conv2d(8, 4, 1))), images()
    prepared = quantized(model, x)
    assert "folds 1" in describe_plan(prepared)
    assert ("fuses relu6" in describe_plan(prepared)) == (activation is nn.ReLU6)
    converted = assert_deploys(prepared, model, tmp_path, x, decibels=50)
    assert sqnr(model(x), converted(x)) > 25 and "1.running_var" not in converted.state_dict()


def test_a_batch_norm_that_is_not_folded_is_listed():
    layers = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, track_running_stats=False), nn.ReLU(), nn.BatchNorm2d(4)]
    reasons = coverage(quantized(nn.Sequential(*layers), images())).float_layers
    assert "running statistics" in reasons["1"] and "sole reader" in reasons["3"]


class StockKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.words = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Embedding(9, 4)
        self.attention, self.own = nn.MultiheadAttention(4, 2), Doubling(4, 4)

    def forward(self, words):
        x = self.own(self.norm(self.conv(self.words(words))).relu())
        return self.attention(x, x, x)[0]


@pytest.mark.slow
def test_calibrated_layers_compile_into_one_graph():
    words = WORDS[:8].view(4, 2)
    model = calibrate(prepare(StockKinds().eval()), [words])
    # Older torch cannot trace a module's `__dict__`, which a layer with its own forward needs.
    compiled = torch.compile(model, fullgraph=torch.__version__ >= "2.14", backend="aot_eager")
    torch.testing.assert_close(compiled(words), model(words))


def test_numbered_blocks_share_a_line_for_their_float_products():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    lines = describe_plan(quantized(encoder, torch.randn(6, 3, 8))).splitlines()
    (line,) = [line for line in lines if "stays float" in line]
    assert line.endswith(
        f"layers.*.self_attn stays float: {3 * 2 * 3 * 6 * 6 * 8:,} multiply-adds in 3 modules"
    )
