"""Linear layers and convolutions, against torch's float layers and on every engine."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from qat_plugin import Fixed, MinMax, QuantSpec, Scheme, convert
from qat_plugin.inference.kernels import resolve_engine
from tests.models import sqnr
from tests.training.layer_checks import (
    SIXTEEN_BITS,
    WEIGHTS_ONLY,
    assert_deploys,
    float_matrices,
    quantized,
    rounded,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.* runs as float")

LAYERS = {
    "linear": (partial(nn.Linear, 6, 5), (2, 3, 6)),
    "linear on a vector": (partial(nn.Linear, 6, 5, bias=False), (6,)),
    "gpt2": (partial(Conv1D, 5, 6), (2, 3, 6)),
    "1d": (partial(nn.Conv1d, 4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (2, 4, 11)),
    "1d unbatched": (partial(nn.Conv1d, 4, 6, 3, padding=1, padding_mode="circular"), (4, 9)),
    "2d": (partial(nn.Conv2d, 4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2), (2, 4, 9, 8)),
    "2d depthwise": (partial(nn.Conv2d, 8, 8, 3, padding=1, groups=8, bias=False), (2, 8, 6, 6)),
    "2d unbatched": (partial(nn.Conv2d, 4, 6, 3, padding="valid"), (4, 7, 6)),
    "2d same, even": (partial(nn.Conv2d, 4, 6, (2, 4), padding="same", dilation=(3, 1)), (2, 4, 7, 6)),
    "2d same, odd": (partial(nn.Conv2d, 4, 6, (3, 5), padding="same"), (2, 4, 7, 6)),
    "2d reflect": (partial(nn.Conv2d, 4, 6, 3, padding=(1, 2), padding_mode="reflect"), (2, 4, 7, 6)),
    "2d replicate": (partial(nn.Conv2d, 4, 6, 2, padding="same", padding_mode="replicate"), (2, 4, 7, 6)),
    "2d circular": (partial(nn.Conv2d, 4, 6, 3, padding=(2, 1), padding_mode="circular"), (2, 4, 7, 6)),
    "3d": (partial(nn.Conv3d, 4, 6, (2, 3, 1), (1, 2, 1), (1, 0, 2), (2, 1, 1), 2), (2, 4, 5, 6, 4)),
    "3d unbatched": (partial(nn.Conv3d, 2, 4, 2, padding="same", padding_mode="reflect"), (2, 4, 5, 4)),
    "transposed 1d": (partial(nn.ConvTranspose1d, 4, 6, 3, 2, 1, 1, groups=2), (2, 4, 7)),
    "transposed 2d": (partial(nn.ConvTranspose2d, 4, 6, (3, 2), (2, 3), (1, 0), dilation=2), (2, 4, 5, 4)),
    "transposed 2d unbatched": (partial(nn.ConvTranspose2d, 4, 8, 2, 2, groups=4), (4, 5, 4)),
    "transposed 3d": (partial(nn.ConvTranspose3d, 4, 2, 2, 2, bias=False), (2, 4, 3, 2, 3)),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def case(name):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    return build(), torch.randn(shape)


@every_layer
def test_sixteen_bits_give_the_float_layers_output_and_gradients(name):
    layer, x = case(name)
    prepared = quantized(layer, x * 1.01, scheme=SIXTEEN_BITS)
    results = []
    for model in (layer, prepared):
        y = model(x.requires_grad_())
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])])
    for expected, actual in zip(*results, strict=True):
        assert expected.shape == actual.shape and sqnr(expected, actual) > 70
    assert not torch.equal(results[0][0], results[1][0])


@every_layer
def test_each_output_channel_has_its_own_scale(name, tmp_path):
    layer, x = case(name)
    prepared, oracle = quantized(layer, x, scheme=WEIGHTS_ONLY), copy.deepcopy(layer)
    by_column = name.startswith(("transposed", "gpt2"))
    groups = layer.weight.chunk(getattr(layer, "groups", 1))
    oracle.weight.data = torch.cat([rounded(group, axis=int(by_column)) for group in groups])
    torch.testing.assert_close(prepared(x), oracle(x))
    converted = assert_deploys(prepared, layer, tmp_path, x)
    torch.testing.assert_close(converted.weight + 0, oracle.weight.data)
    assert float_matrices(converted) == []


class Feeding(nn.Module):
    """Shows the codes that a layer writes: its reader multiplies them by one."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.reader = layer, nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.reader.weight)

    def forward(self, x):
        return self.reader(self.layer(x).unsqueeze(-1))


@every_layer
@pytest.mark.parametrize("engine", ["x86", "fbgemm", "onednn", "qnnpack", "reference", "auto"])
def test_an_integer_layer_is_within_one_code_of_its_twin(name, engine):
    try:
        resolve_engine(engine)
    except ValueError:
        pytest.skip(f"no {engine} on this CPU")
    layer, x = case(name)
    prepared = quantized(Feeding(layer), x, engine=engine)
    step = prepared.reader._qat.ops["weight"].input.quantizer.scale
    with torch.no_grad():
        apart = ((convert(prepared)(x) - prepared(x)) / step).abs().round()
    assert apart.max() <= 1 and apart.mean() < 0.05


@pytest.mark.parametrize("name", ["gpt2", "2d reflect", "transposed 1d"])
def test_an_int8_layer_survives_saving_and_copying(name, tmp_path):
    layer, x = case(name)
    assert_deploys(quantized(layer, x), layer, tmp_path, x)


def test_the_input_is_rounded_before_it_is_padded_and_multiplied():
    layer, x = case("2d replicate")
    tenths = Scheme(None, QuantSpec("int8", qparams=Fixed(0.1, 0)))
    torch.testing.assert_close(quantized(layer, x, scheme=tenths)(x), layer((x / 0.1).round() * 0.1))


@pytest.mark.parametrize("name", ["2d", "transposed 1d", "gpt2"])
def test_activations_by_channel_lie_on_the_layers_channel_axis(name, tmp_path):
    layer, x = case(name)
    axis = 2 if name == "gpt2" else 1
    scheme = Scheme(None, QuantSpec("int4", qparams=MinMax(), granularity="channel", narrow_range=True))
    prepared = quantized(layer, x, scheme=scheme)
    torch.testing.assert_close(prepared(x), layer(rounded(x, axis)))
    assert_deploys(prepared, layer, tmp_path, x)


@pytest.mark.parametrize("output_padding", [0, 1, 2])
@pytest.mark.parametrize("size", [(13, 10), (14, 12), (2, 6, 15, 11)])
def test_a_transposed_convolution_honours_output_size(size, output_padding):
    torch.manual_seed(0)
    layer, x = nn.ConvTranspose2d(4, 6, 3, 3, 1, output_padding, groups=2), torch.randn(2, 4, 5, 4)
    expected = layer(x, size)
    assert sqnr(expected, quantized(layer, x, scheme=SIXTEEN_BITS)(x, size)) > 70
    prepared = quantized(layer, x)
    assert sqnr(prepared(x, output_size=size), convert(prepared)(x, output_size=size)) > 60


def test_a_bilinear_layer_runs_on_its_rounded_weight(tmp_path):
    torch.manual_seed(0)
    layer, inputs = nn.Bilinear(4, 3, 2), (torch.randn(5, 4), torch.randn(5, 3))
    prepared = quantized(layer, *inputs, scheme=WEIGHTS_ONLY)
    expected = nn.functional.bilinear(*inputs, rounded(layer.weight), layer.bias)
    torch.testing.assert_close(prepared(*inputs), expected)
    assert_deploys(prepared, layer, tmp_path, *inputs)
