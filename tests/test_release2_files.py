"""Files that the second release stored, which every later one must open."""

import json

import pytest
import safetensors.torch
import torch

from qat_plugin import QATCallback, QATLoop, convert, load_checkpoint, load_quantized, prepare, save_quantized
from tests.fixtures import make_release2 as made
from tests.fixtures.make_release2 import CONVOLUTIONAL, DECODERS, EXPERTS, FOLDER, Decoder, Module, outputs
from tests.lightning.runs import differences, phase, scales
from tests.models import sqnr

EXPECTED = safetensors.torch.load_file(FOLDER / "expected.safetensors")
PICKLED = ["fitted", *CONVOLUTIONAL, *DECODERS]


def fresh(name):
    return made.mixtral() if name in EXPERTS else Decoder() if name in DECODERS else Module()


def opened(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def assert_gives(name, model):
    """Without the mean, which would hide a wrong scale. Another CPU may round a tie the other way."""
    mean = EXPECTED[name].mean(0)
    assert sqnr(EXPECTED[name] - mean, outputs(model) - mean) > 40


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_model_gives_its_outputs_and_converts_as_it_did(name, tmp_path):
    assert_gives(name, opened(name))
    assert_gives(f"{name}_converted", convert(opened(name)))
    assert_gives(f"{name}_converted", opened(f"{name}_converted"))
    save_quantized(opened(f"{name}_converted"), tmp_path)
    assert_gives(f"{name}_converted", load_quantized(fresh(name), tmp_path))


@pytest.mark.parametrize("name", [*PICKLED, *EXPERTS])
def test_a_saved_folder_gives_its_outputs(name):
    assert_gives(f"{name}_converted", load_quantized(fresh(name), FOLDER / name))


@pytest.mark.parametrize("name", [*CONVOLUTIONAL, *DECODERS, *EXPERTS])
def test_a_state_dict_loads_into_a_model_that_is_prepared_with_the_same_arguments(name):
    model = prepare(fresh(name), **(CONVOLUTIONAL | DECODERS | EXPERTS)[name])
    model.load_state_dict(opened(name) if name in EXPERTS else opened(name).state_dict())
    assert_gives(name, model)
    assert_gives(f"{name}_converted", convert(model))


def test_a_fitted_models_state_dict_has_its_scales():
    model = prepare(Module(), "w4a4", rules=made.options()["rules"])
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt", weights_only=True))
    assert_gives("fitted", model)


@pytest.mark.parametrize("name", ["calibrating", "learning", "frozen", "weights_only"])
def test_a_checkpoint_gives_its_outputs(name):
    assert_gives(f"{name}.ckpt", load_checkpoint(Module(), FOLDER / f"{name}.ckpt"))


def test_a_checkpoint_from_before_the_start_is_a_float_model():
    assert_gives("float.ckpt", Module.load_from_checkpoint(FOLDER / "float.ckpt"))


@pytest.mark.filterwarnings("ignore:.*compensat")
@pytest.mark.parametrize("name", made.CHECKPOINTS)
def test_a_checkpoint_resumes_with_its_teacher_and_keeps_frozen_scales(name, tmp_path):
    path = FOLDER / f"{name}.ckpt"
    qat = QATCallback("w4a4", dirpath=tmp_path, **made.options())
    trainer = made.fit(model := Module(), qat, ckpt_path=path)
    assert trainer.global_step == made.STEPS and phase(model) == "QPARAMS_FROZEN"
    stored = torch.load(path, weights_only=True)["callbacks"]["QATCallback"]["teacher"]
    assert stored and not differences(stored, qat.state_dict()["teacher"])
    assert sqnr(outputs(model), outputs(qat.quantized_model)) > 35
    if name == "frozen":
        assert not differences(scales(model), scales(opened("fitted")))


def test_a_loop_gives_its_outputs_and_goes_on():
    stored = torch.load(FOLDER / "loop.pt", weights_only=True)
    qat = QATLoop(model := Module(), "w4a4", total_steps=made.STEPS, **made.options())
    model.load_state_dict(stored["model"])
    qat.load_state_dict(stored["qat"])
    assert_gives("loop.pt", model)
    made.train(model, qat, slice(12, None))
    assert phase(model) == "QPARAMS_FROZEN"
    assert sqnr(outputs(qat.finish()), outputs(model)) > 35


@pytest.mark.filterwarnings("ignore:.*compensat")
def test_a_pickled_callback_fits_a_fresh_model_and_the_fitted_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in (Module(), opened("fitted").train()):
        made.fit(model, qat := opened("callback"))
        assert sqnr(outputs(model), outputs(qat.quantized_model)) > 35


def test_a_pickled_report_saves_all_that_it_saved(tmp_path):
    opened("report").save(tmp_path)
    now, then = (json.loads((it / "report.json").read_text()) for it in (tmp_path, FOLDER / "fitted"))
    assert now.keys() >= then.keys()
    assert [it["name"] for it in now["layers"]] == [it["name"] for it in then["layers"]]
    assert now["bytes"] == then["bytes"]
