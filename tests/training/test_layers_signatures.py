"""Models that are not called as `model(x)` for one tensor."""

import onnxruntime
import torch
from torch import nn
from torch.nn import functional as F

from qat_plugin import QATCallback, export_onnx
from tests.models import Classifier, loader, sqnr, trainer


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU())
        self.lstm, self.head = nn.LSTM(6, 6, batch_first=True), nn.Linear(6, 4)

    def forward(self, x, mask=None):
        features = self.encoder(x)
        steps, state = self.lstm(features if mask is None else features * mask)
        return {"logits": self.head(steps[:, -1]), "features": features, "state": state}


class CallsItsParts(Classifier):
    def training_step(self, batch, batch_idx):
        x = batch[0][:, 0]
        return F.cross_entropy(self.net(x)["logits"], batch[1]) + self.net.encoder(-x).mean()


def test_keywords_dicts_tuples_and_direct_calls_survive_fit_convert_and_export(tmp_path):
    torch.manual_seed(0)
    trainer(tmp_path, qat := QATCallback(), max_steps=4).fit(model := CallsItsParts(Masked()), loader())
    trained, integer = model.eval().net, qat.quantized_model.net
    inputs = {"x": torch.randn(3, 5, 8), "mask": (torch.rand(3, 5, 1) > 0.3).float()}
    expected = trained(**inputs)
    torch.testing.assert_close(integer(**inputs), expected)
    torch.testing.assert_close(integer(inputs["x"]), trained(inputs["x"]))
    assert type(integer(**inputs)["state"]) is tuple
    features = integer.encoder(inputs["x"])
    assert type(features) is torch.Tensor
    torch.testing.assert_close(features, expected["features"])

    export_onnx(integer, path := tmp_path / "net.onnx", inputs)
    outputs = onnxruntime.InferenceSession(path).run(None, {key: x.numpy() for key, x in inputs.items()})
    for wanted, actual in zip((expected["logits"], features, *expected["state"]), outputs, strict=True):
        assert sqnr(wanted, torch.from_numpy(actual)) > 40
