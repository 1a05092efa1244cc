"""Files of format version 1, which every later release must open."""

import safetensors.torch
import torch

from qat_plugin import load_checkpoint, load_quantized
from tests.fixtures.make_v1 import FOLDER, Module, fit
from tests.lightning.runs import outputs, phase
from tests.models import sqnr

EXPECTED = safetensors.torch.load_file(FOLDER / "expected.safetensors")


def test_a_version_1_checkpoint_gives_the_outputs_that_it_gave_and_resumes(tmp_path):
    path, x = FOLDER / "checkpoint.ckpt", EXPECTED["input"]
    # Another CPU may round a tie the other way, but that is far less than quantization changes.
    assert sqnr(EXPECTED["fake_quantized"], outputs(load_checkpoint(Module(), path), x)) > 70
    assert sqnr(EXPECTED["fake_quantized"], outputs(Module.load_from_checkpoint(path), x)) < 60
    trainer = fit(tmp_path, ckpt_path=path)
    assert trainer.global_step == 8 and phase(trainer.lightning_module) == "QPARAMS_FROZEN"


def test_a_version_1_saved_model_gives_the_outputs_that_it_gave():
    torch.testing.assert_close(load_quantized(Module(), FOLDER)(EXPECTED["input"]), EXPECTED["integer"])
