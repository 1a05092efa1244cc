"""torchvision's Swin, whose attention hands the weights of its Linears to a function."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import swin_transformer as swin
from torchvision.models.video.swin_transformer import ShiftedWindowAttention3d

from qat_plugin import (
    QATCallback,
    Rule,
    convert,
    export_onnx,
    load_checkpoint,
    load_quantized,
    prepare,
    save_quantized,
)
from qat_plugin.model import tree
from qat_plugin.model.layers.window_attention import WindowAttention
from qat_plugin.report.summary import coverage
from tests.models import Classifier, images, loader, sqnr, trainer
from tests.training.layer_checks import WEIGHTS_ONLY, assert_deploys, quantized, rounded

V1, V2 = swin.ShiftedWindowAttention, swin.ShiftedWindowAttentionV2


def tiny_swin(version):
    parts = (
        {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
        if version == 2
        else {}
    )
    return swin.SwinTransformer(
        [2, 2], 8, [2, 1], [2, 2], [2, 2], stochastic_depth_prob=0, num_classes=4, **parts
    )


@pytest.mark.parametrize(
    ("cls", "window", "shift", "sizes"),
    [
        *((cls, [4, 3], [2, 1], sizes) for cls in (V1, V2) for sizes in ((8, 6), (9, 7), (3, 7), (2, 3))),
        (V1, [2, 2], [0, 0], (4, 5)),
        (ShiftedWindowAttention3d, [2, 3, 3], [1, 1, 1], (3, 7, 6)),
        (ShiftedWindowAttention3d, [4, 3, 3], [2, 1, 1], (3, 2, 5)),
    ],
)
@pytest.mark.parametrize("rules", [[], [Rule("proj", None)]])
def test_values_and_gradients_are_torchvisions_with_rounded_weights(cls, window, shift, sizes, rules):
    oracle, x = cls(8, window, shift, 2), torch.randn(2, *sizes, 8)
    nn.init.normal_(oracle.qkv.bias)  # version 2 ignores the keys' part of it
    model = quantized(oracle, x, scheme=WEIGHTS_ONLY, rules=rules)
    for name, layer in oracle.named_modules():
        if isinstance(layer, nn.Linear) and not (rules and name == "proj"):
            layer.weight.data = rounded(layer.weight)
    for module in (oracle, model):
        module(x).square().mean().backward()
    torch.testing.assert_close(model(x), oracle(x))
    for ours, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("version", [1, 2])
def test_a_fit_gives_integer_kernels_for_every_linear(version, tmp_path):
    qat, model, x = QATCallback(), Classifier(tiny_swin(version)), images()
    (fit := trainer(tmp_path, qat, max_epochs=1)).fit(model, loader())
    converted = assert_deploys(
        model.eval(), Classifier(tiny_swin(version)), tmp_path / "saved", x, decibels=35
    )
    integer = {name for name, layer, op in tree.weight_ops(converted) if op.kernel(layer)[1]}
    assert integer >= {name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    fit.save_checkpoint(path := tmp_path / "last.ckpt")
    assert torch.equal(load_checkpoint(Classifier(tiny_swin(version)), path).eval()(x), model(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_leaves_the_gradients_alone(reentrant):
    x = torch.randn(2, 4, 4, 8, requires_grad=True)
    plain = quantized(V2(8, [2, 2], [1, 1], 2), x.detach()).train()
    again = copy.deepcopy(plain)
    plain(x).square().sum().backward()
    checkpoint(again, x, use_reentrant=reentrant).square().sum().backward()
    for a, b in zip(plain.parameters(), again.parameters(), strict=True):
        assert torch.equal(a.grad, b.grad)


def test_a_subclass_with_its_own_forward_stays_float_and_says_why():
    class Own(V1):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = Own(8, [2, 2], [1, 1], 2), torch.randn(2, 4, 4, 8)
    model = quantized(nn.Sequential(layer, nn.Linear(8, 8)), x)
    assert "computes with its weight" in coverage(model).float_layers["0.qkv"]
    assert torch.equal(model[0](x), layer(x))


def test_stored_models_whose_attention_read_the_weights_keep_their_values(monkeypatch, tmp_path):
    net, x = tiny_swin(2).eval(), images()
    with monkeypatch.context() as patch:
        patch.setattr(WindowAttention, "accepts", lambda module: False)
        old = quantized(net, x)
        never_called = convert(prepare(copy.deepcopy(net), "w8a8-dynamic"))
        save_quantized(never_called, tmp_path)
    model = prepare(copy.deepcopy(net))
    model.load_state_dict(old.state_dict())
    assert "features.1.0.attn.qkv" in coverage(model).float_layers
    assert torch.equal(model(x), old(x))
    assert torch.equal(load_quantized(net, tmp_path)(x), never_called(x))


@pytest.mark.slow
@pytest.mark.parametrize("cls", [V1, V2])
def test_it_exports_with_a_dynamic_batch(cls, tmp_path):
    import onnxruntime

    x, path = torch.randn(2, 5, 4, 8), tmp_path / "swin.onnx"
    model = quantized(cls(8, [2, 2], [1, 1], 2), x)
    assert export_onnx(model, path, x, dynamic_shapes=({0: "batch"},)).sqnr_db > 35
    y = torch.randn(3, 5, 4, 8)
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": y.numpy()})
    assert sqnr(model(y), torch.from_numpy(result)) > 35
