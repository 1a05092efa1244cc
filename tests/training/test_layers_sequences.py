"""Embeddings, attention and recurrent layers, against torch's float layers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from qat_plugin import Rule, calibrate, convert, prepare
from qat_plugin.report.summary import coverage
from tests.models import sqnr
from tests.training.layer_checks import (
    SIXTEEN_BITS,
    WEIGHTS_ONLY,
    assert_deploys,
    flat,
    float_matrices,
    quantized,
    rounded,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*nested", "ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_rounded_weights(model):
    oracle = copy.deepcopy(model)
    for name, parameter in oracle.named_parameters():
        if "weight" in name and parameter.ndim > 1:
            parameter.data = rounded(parameter)
    return oracle


def gradients(model, *inputs):
    grads = torch.autograd.grad(flat(model(*inputs)).square().sum(), list(model.parameters()))
    return torch.cat([grad.to_dense().flatten() for grad in grads])


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"sparse": True}, {"scale_grad_by_freq": True}])
def test_an_embedding_looks_up_rounded_rows(options, tmp_path):
    layer, words = nn.Embedding(9, 5, **options), torch.tensor([[1, 2, 1], [8, 0, 2]])
    prepared, oracle = quantized(layer, words, scheme=WEIGHTS_ONLY), with_rounded_weights(layer)
    torch.testing.assert_close(prepared(words), oracle(words))
    torch.testing.assert_close(gradients(prepared, words), gradients(oracle, words))
    prepared(words).sum().backward()
    assert prepared.weight.grad.is_sparse == layer.sparse
    converted = assert_deploys(prepared, layer, tmp_path, words)
    assert float_matrices(converted) == []
    for odd in (words[:0], words[0, 0], words.int()):
        torch.testing.assert_close(converted(odd), oracle(odd))
        torch.testing.assert_close(prepared(odd), oracle(odd))


def test_an_embedding_with_max_norm_stays_float_and_says_why():
    model = prepare(nn.Sequential(nn.Embedding(9, 4, max_norm=1.0), nn.Linear(4, 2)))
    assert "max_norm" in coverage(model).float_layers["0"]


def test_an_embedding_bag_sums_rounded_rows(tmp_path):
    layer, inputs = nn.EmbeddingBag(9, 4), (torch.tensor([1, 2, 8, 0]), torch.tensor([0, 3]))
    prepared = quantized(layer, *inputs, scheme=WEIGHTS_ONLY)
    torch.testing.assert_close(prepared(*inputs), with_rounded_weights(layer)(*inputs))
    assert_deploys(prepared, layer, tmp_path, *inputs)


ATTENTIONS = {
    "plain": {},
    "batch first, no bias": {"batch_first": True, "bias": False},
    "own widths": {"kdim": 6, "vdim": 4},
    "extra keys": {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True},
}


def attention_case(name, batch=(3,)):
    layer = nn.MultiheadAttention(8, 2, dropout=0.3, **ATTENTIONS[name]).eval()
    for bias in (layer.in_proj_bias, layer.out_proj.bias):
        if bias is not None:
            nn.init.normal_(bias, std=0.2)
    sizes = ((4, 8), (5, layer.kdim), (5, layer.vdim))
    shapes = [(*batch, n, width) if layer.batch_first else (n, *batch, width) for n, width in sizes]
    return layer, tuple(map(torch.randn, shapes))


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("batch", [(3,), ()])
def test_attention_takes_every_mask_and_option_that_torchs_does(name, batch):
    layer, inputs = attention_case(name, batch)
    prepared, oracle = quantized(layer, *inputs, scheme=WEIGHTS_ONLY), with_rounded_weights(layer)
    causal, padding = torch.ones(4, 5, dtype=torch.bool).triu(1), torch.rand(*batch, 5) > 0.6
    padding[..., 0] = False
    by_head = torch.randn(2 * (batch[0] if batch else 1), 4, 5)
    for options in (
        {},
        {"need_weights": False},
        {"average_attn_weights": False, "attn_mask": by_head},
        {"key_padding_mask": padding, "attn_mask": causal},
        {"key_padding_mask": padding * -3.0, "attn_mask": by_head, "need_weights": False},
        {"attn_mask": causal, "is_causal": True},
        {"attn_mask": causal, "is_causal": True, "need_weights": False},
    ):
        torch.testing.assert_close(prepared(*inputs, **options), oracle(*inputs, **options), msg=str(options))
    torch.testing.assert_close(gradients(prepared, *inputs), gradients(oracle, *inputs))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_all_four_projections_of_attention_run_on_integers(name, tmp_path):
    layer, inputs = attention_case(name)
    assert sqnr(flat(layer(*inputs)), flat(quantized(layer, *inputs, scheme=SIXTEEN_BITS)(*inputs))) > 70
    converted = assert_deploys(quantized(layer, *inputs), layer, tmp_path, *inputs, decibels=45)
    ops = [(part, op) for part in (converted, converted.out_proj) for op in part._qat.ops.values()]
    assert [op.kernel(part)[1] for part, op in ops] == [True] * 4
    assert set(float_matrices(converted)) <= {(1, 1, 8)}


def test_attention_drops_weights_in_training_only():
    layer, inputs = attention_case("plain")
    prepared = quantized(layer, *inputs)
    assert (prepared(*inputs, average_attn_weights=False)[1] > 0).all()
    assert (prepared.train()(*inputs, average_attn_weights=False)[1] == 0).any()


def test_attention_refuses_a_mask_of_the_wrong_shape():
    layer, inputs = attention_case("plain")
    prepared = quantized(layer, *inputs)
    for mask in ({"key_padding_mask": torch.zeros(5, 3)}, {"attn_mask": torch.zeros(1, 5)}):
        with pytest.raises(RuntimeError, match=next(iter(mask))):
            prepared(*inputs, **mask)


encoder_layer = partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
TRANSFORMERS = {
    "encoder layer": (encoder_layer, lambda x: (x,)),
    "pre-norm": (partial(encoder_layer, norm_first=True, activation="gelu"), lambda x: (x, None, PADDING)),
    "encoder": (lambda: nn.TransformerEncoder(encoder_layer(), 2), lambda x: (x, None, PADDING)),
    "decoder layer": (partial(nn.TransformerDecoderLayer, 8, 2, 16), lambda x: (x, x[:1])),
    "whole": (partial(nn.Transformer, 8, 2, 1, 1, 16, batch_first=True), lambda x: (x, x[:, :3])),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer_stays_quantized_in_eval_without_gradients(name, tmp_path):
    build, arguments = TRANSFORMERS[name]
    model, inputs = build().eval(), arguments(torch.randn(2, 5, 8))
    expected = with_rounded_weights(model)(*inputs)  # with gradients, torch takes no fused path
    prepared = quantized(model, *inputs, scheme=WEIGHTS_ONLY)
    with torch.no_grad():
        torch.testing.assert_close(prepared(*inputs), expected)
        torch.testing.assert_close(convert(prepared)(*inputs), expected)
    assert_deploys(quantized(model, *inputs), model, tmp_path, *inputs, decibels=40)


def test_the_output_projection_of_float_attention_is_listed_as_float():
    x = torch.randn(2, 5, 8)
    rules = [Rule("*", "w8a8", layer_type=nn.Linear), Rule("*", None)]
    reasons = coverage(quantized(encoder_layer(), x, rules=rules)).float_layers
    assert reasons.keys() == {"self_attn", "self_attn.out_proj"}


RECURRENT = {
    "lstm": partial(nn.LSTM, 4, 6, 2, bidirectional=True),
    "projected lstm": partial(nn.LSTM, 4, 6, 2, proj_size=3, batch_first=True),
    "gru": partial(nn.GRU, 4, 6, 2, bias=False, bidirectional=True),
    "rnn": partial(nn.RNN, 4, 6, nonlinearity="relu"),
    "lstm cell": partial(nn.LSTMCell, 4, 6),
    "gru cell": partial(nn.GRUCell, 4, 6),
    "rnn cell": partial(nn.RNNCell, 4, 6),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_runs_on_rounded_weights(name, tmp_path):
    layer = RECURRENT[name]()
    x = torch.randn(3, 4) if "cell" in name else torch.randn(5, 3, 4)
    prepared, oracle = quantized(layer, x, scheme=WEIGHTS_ONLY).train(), with_rounded_weights(layer)
    state = oracle(x) if "cell" in name else oracle(x)[1]
    torch.testing.assert_close(prepared(x, hx=state), oracle(x, hx=state))
    torch.testing.assert_close(prepared(input=x[0]), oracle(x[0]))
    torch.testing.assert_close(gradients(prepared, x), gradients(oracle, x))
    converted = assert_deploys(prepared.eval(), layer, tmp_path, x)
    assert converted.double()(x.double()) is not None and float_matrices(converted) == []


def test_a_packed_sequence_stays_packed():
    layer = RECURRENT["lstm"]()
    x = pack_padded_sequence(torch.randn(5, 3, 4), [2, 5, 3], enforce_sorted=False)
    prepared = calibrate(prepare(copy.deepcopy(layer), WEIGHTS_ONLY), [(x,)])
    for model in (prepared, convert(prepared)):
        model.flatten_parameters()
        assert isinstance(model(x)[0], PackedSequence)
        torch.testing.assert_close(flat(model(x)), flat(with_rounded_weights(layer)(x)))
