"""Lightning's and torch's own ways to load give the trained model, or say how to get it."""

import contextlib
import importlib
import subprocess
import sys
import warnings
from pathlib import Path

import lightning as L
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.core import saving
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from qat_plugin import QATCallback, Schedule, Scheme, calibrate, convert, load_checkpoint, prepare
from qat_plugin.model import tree
from tests.fixtures import make_release2
from tests.lightning.runs import differences, fit, outputs, scales, seeded
from tests.models import Classifier, Net, images, loader, sqnr, trainer

NAMES_THE_CALL = r"load_checkpoint\(model, path\)"
KINDS = ["full", "weights"]


@contextlib.contextmanager
def as_in_another_program():
    """Lightning as it is where the plugin has never run."""
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((saving, "_load_state"), (_CheckpointConnector, "restore_model")):
            patch.setattr(owner, name, getattr(owner, name).__wrapped__)
        yield


def save(run, folder):
    for kind in KINDS:
        run.save_checkpoint(folder / kind, weights_only=kind == "weights")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    model, _, run = fit(folder, None, saver, qat=QATCallback("w8a8", schedule=Schedule("1ep", None, None)))
    save(run, folder)
    return model, folder


def predicted(folder, model, path):
    return trainer(folder).predict(model, loader(1), ckpt_path=path)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_program_that_has_used_the_plugin_gets_the_trained_model(trained, kind):
    model, folder = trained
    loaded = Classifier.load_from_checkpoint(folder / kind)
    assert torch.equal(outputs(loaded), outputs(model))
    assert torch.equal(outputs(convert(loaded)), outputs(convert(model)))
    assert torch.equal(predicted(folder, Classifier(), folder / kind), outputs(model, images()))
    assert type(L.LightningDataModule.load_from_checkpoint(folder / kind)) is L.LightningDataModule


@pytest.mark.parametrize("kind", KINDS)
def test_any_other_program_is_told_the_call_to_use(trained, kind):
    path = trained[1] / kind
    weights = torch.load(path, weights_only=True)["state_dict"]
    ways = [
        lambda: Classifier.load_from_checkpoint(path),
        lambda: predicted(trained[1], Classifier(), path),
        lambda: Classifier().load_state_dict(weights),
        lambda: Net().load_state_dict({k[4:]: v for k, v in weights.items() if k.startswith("net.")}),
        lambda: prepare(Classifier()).load_state_dict(dict(weights)),  # the copy has no scales
    ]
    for load in ways:
        with as_in_another_program(), pytest.raises(RuntimeError, match=NAMES_THE_CALL):
            load()


def test_a_fit_without_the_callback_does_not_go_on_in_float(trained, tmp_path):
    old = make_release2.FOLDER / "learning.ckpt"
    for model, path in ((Classifier(), trained[1] / "full"), (make_release2.Module(), old)):
        with pytest.raises(RuntimeError, match="give the Trainer its QATCallback"):
            trainer(tmp_path, max_epochs=5).fit(model, loader(), ckpt_path=path)


@pytest.mark.parametrize("program", [contextlib.nullcontext, as_in_another_program])
def test_strict_false_gives_the_float_weights_and_says_so(trained, program):
    model, folder = trained
    with program(), pytest.warns(UserWarning, match=NAMES_THE_CALL):
        loaded = Classifier.load_from_checkpoint(folder / "full", strict=False)
    assert not tree.is_prepared(loaded) and not differences(loaded.state_dict(), model.state_dict())
    assert torch.equal(outputs(load_checkpoint(loaded, folder / "full")), outputs(model))


def test_a_checkpoint_with_nothing_rounded_is_a_float_one(trained, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        save(fit(tmp_path, qat=QATCallback(Scheme()), max_steps=3)[2], tmp_path)
    for path in (trained[1] / "epoch=0.ckpt", tmp_path / "full"):
        Classifier().load_state_dict(torch.load(path)["state_dict"])
    assert not tree.is_prepared(Classifier.load_from_checkpoint(trained[1] / "epoch=0.ckpt"))


@pytest.mark.parametrize("name", ["learning", "weights_only"])
def test_an_unmarked_checkpoint_of_the_second_release_gives_the_trained_model(trained, name):
    path = make_release2.FOLDER / f"{name}.ckpt"
    expected = safetensors.torch.load_file(make_release2.FOLDER / "expected.safetensors")[path.name]
    assert sqnr(expected, make_release2.outputs(make_release2.Module.load_from_checkpoint(path))) > 60


class Lenient(Classifier):
    def __init__(self):
        super().__init__()
        self.strict_loading = False


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_that_loads_leniently_is_not_float_in_silence(tmp_path, kind):
    model, _, run = fit(tmp_path, seeded(Lenient), max_steps=3)
    save(run, tmp_path)
    assert torch.equal(outputs(Lenient.load_from_checkpoint(tmp_path / kind)), outputs(model))
    with as_in_another_program():
        with pytest.warns(UserWarning, match=NAMES_THE_CALL):
            Lenient.load_from_checkpoint(tmp_path / kind)
        with pytest.warns(UserWarning, match="add the following callbacks.*QATCallback"):
            predicted(tmp_path, Lenient(), tmp_path / kind)


def test_an_averages_checkpoint_is_marked_and_has_the_scales(tmp_path):
    saver = ModelCheckpoint(tmp_path, "averaged")
    model, *_ = fit(tmp_path, None, WeightAveraging(), saver, max_epochs=1)
    weights = torch.load(saver.best_model_path)["state_dict"]
    with pytest.raises(RuntimeError, match=NAMES_THE_CALL):
        Classifier().load_state_dict(weights)
    (fresh := prepare(Classifier())).load_state_dict(weights)
    assert torch.equal(outputs(fresh), outputs(model))


@pytest.mark.parametrize("scheme", ["w8a8", "w4"])
def test_a_module_that_was_prepared_by_hand_is_stored_as_quantized_without_the_callback(tmp_path, scheme):
    model = prepare(Classifier(), scheme)
    if scheme == "w8a8":
        calibrate(model, [images()])
    (run := trainer(tmp_path, max_steps=2)).fit(model, loader())
    run.save_checkpoint(path := tmp_path / "a.ckpt", weights_only=False)
    assert torch.equal(outputs(load_checkpoint(Classifier(), path)), outputs(model))
    with as_in_another_program(), pytest.raises(RuntimeError, match=NAMES_THE_CALL):
        Classifier.load_from_checkpoint(path)
    assert "on_save_checkpoint" not in vars(convert(model))


@pytest.mark.parametrize(("scheme", "parts"), [("w8a8", ["net"]), ("w4", ["net.stem", "net.head"])])
def test_parts_that_were_prepared_by_hand_do_not_pass_for_float_ones(tmp_path, scheme, parts):
    def prepared():
        module = Classifier()
        for name in parts:
            prepare(module.get_submodule(name), scheme)
        return module

    model = prepared()
    if scheme == "w8a8":
        calibrate(model.net, [images()])
    (run := trainer(tmp_path, max_steps=2)).fit(model, loader())
    run.save_checkpoint(path := tmp_path / "a.ckpt", weights_only=True)
    with pytest.raises(RuntimeError, match=NAMES_THE_CALL):
        Classifier.load_from_checkpoint(path)
    assert torch.equal(outputs(load_checkpoint(Classifier(), path)), outputs(model))
    assert torch.equal(predicted(tmp_path, prepared(), path), outputs(model, images()))


def test_scales_are_kept_for_a_models_own_earlier_weights_and_for_no_others():
    def calibrated():
        return calibrate(prepare(seeded(Net)), [images()])

    model = calibrated()
    before = scales(model)
    earlier = {key: it.clone() for key, it in model.state_dict().items()}
    earlier["head.weight"] *= 1.05
    with pytest.warns(UserWarning, match="the scales stay as they are"):
        model.load_state_dict(earlier)
    assert not differences(scales(model), before)
    unrelated = Net().state_dict()
    for receiver, weights in ((calibrated(), earlier), (model, unrelated)):
        with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="other weights"):
            receiver.load_state_dict(weights)
    model.load_state_dict(unrelated, strict=False)
    prepare(Net()).load_state_dict(unrelated)  # it has no scales yet


@pytest.mark.slow
def test_pytorch_lightning_gets_the_trained_model_too(trained):
    class Other(importlib.import_module("pytorch_lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

    expected = outputs(load_checkpoint(Classifier(), path := trained[1] / "full"))
    assert torch.equal(outputs(Other.load_from_checkpoint(path).net), expected)


@pytest.mark.slow
def test_a_program_without_the_package_is_told_the_call_to_use(trained):
    script = """
import sys, lightning, torch
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.ModuleDict({"stem": torch.nn.Conv2d(3, 8, 3)})
Module.load_from_checkpoint(sys.argv[1], strict=False)
assert "qat_plugin" not in sys.modules
Module.load_from_checkpoint(sys.argv[1])
"""
    command = [sys.executable, "-c", script, str(trained[1] / "weights")]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert "load_checkpoint(model, path)" in done.stderr.rpartition("RuntimeError")[2], done.stderr
    assert "RuntimeError: Error(s) in loading" in done.stderr
