"""A fit that ends worse on the monitored metric than it began says so."""

import json
import math
import re

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from qat_plugin import QATCallback
from tests.models import Classifier, loader, trainer


class Stepped(Classifier):
    """It trains on the validation data, down the loss or up."""

    def __init__(self, ascends):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Flatten(), nn.Linear(192, 4)))
        self.ascends = ascends

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := super().training_step(batch, batch_idx), on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, maximize=self.ascends)


def fit(folder, model, watcher, sanity=2, epochs=1, **options):
    qat = QATCallback(dirpath=folder / "out", **options)
    run = trainer(folder, qat, watcher, max_epochs=epochs, num_sanity_val_steps=sanity)
    run.fit(model, loader(), loader())
    assert run.num_sanity_val_steps == (math.inf if sanity == -1 else sanity)
    return qat, json.loads((folder / "out" / "report.json").read_text())


def loss_of(model):
    with torch.no_grad():
        return float(F.cross_entropy(model(loader().dataset.tensors[0]), loader().dataset.tensors[1]))


@pytest.mark.parametrize("convert_from", ["last", "best"])
def test_the_warning_and_the_report_give_both_values_on_all_the_data(tmp_path, convert_from):
    began = loss_of(model := Stepped(ascends=True))
    with pytest.warns(UserWarning, match="ended worse than it began: val_loss was .* before the first step"):
        qat, saved = fit(
            tmp_path, model, ModelCheckpoint(monitor="val_loss"), -1, epochs=2, convert_from=convert_from
        )
    values = [float(it) for it in re.findall(r"\d+\.\d+", saved["setback"])]
    assert values == pytest.approx([began, loss_of(qat.quantized_model)], rel=1e-3)
    assert saved["setback"] in str(qat.report)


@pytest.mark.parametrize(("ascends", "mode"), [(False, "min"), (True, "max")])
def test_a_fit_that_improves_is_silent(tmp_path, ascends, mode):
    qat, saved = fit(tmp_path, Stepped(ascends), EarlyStopping("val_loss", mode=mode), -1)
    assert "setback" not in saved and "worse" not in str(qat.report)


@pytest.mark.parametrize(("metric", "sanity"), [("val_loss", 0), ("val_loss", 2), ("train_loss", -1)])
def test_without_a_whole_validation_before_training_the_first_one_counts(tmp_path, metric, sanity):
    with pytest.warns(UserWarning, match=f"{metric} was .* at step 4, and is .* at step 8"):
        fit(tmp_path, Stepped(ascends=True), EarlyStopping(metric), sanity, epochs=2)
