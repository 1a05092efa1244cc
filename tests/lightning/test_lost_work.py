import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from qat_plugin import QATCallback, load_checkpoint
from qat_plugin.report import monitor
from tests.lightning.runs import Watch, assert_integer_twin, differences, fit, seeded, state
from tests.models import Classifier


def limit_disks(monkeypatch, room):
    """`room(path)` is the size of the largest file that fits there."""
    write = Path.write_bytes

    def write_what_fits(path, data):
        write(path, data[: room(str(path))])
        if len(data) > room(str(path)):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_what_fits)


def test_the_rescue_tries_disks_until_the_whole_checkpoint_fits(tmp_path, monkeypatch):
    for name in ("temporary", "root"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    limit_disks(monkeypatch, lambda path: 2**30 if path.startswith(f"{tmp_path}/root/") else 4096)
    model, qat = seeded(), QATCallback(dirpath=tmp_path / "out")
    with pytest.raises(RuntimeError, match="No space left") as caught:
        fit(tmp_path / "root", model, qat=qat, max_epochs=1)
    (path,) = tmp_path.rglob("trained.ckpt*")
    assert str(path) in str(caught.value) and path.is_relative_to(tmp_path / "root")
    assert not differences(state(load_checkpoint(Classifier(), path)), state(model))
    assert_integer_twin(model, qat.quantized_model)


def fit_on_full_disks(tmp_path, monkeypatch, strategy):
    monkeypatch.setattr(
        tempfile,
        "mkdtemp",
        lambda *args, **kwargs: (tmp_path / "made").mkdir(exist_ok=True) or str(tmp_path / "made"),
    )
    limit_disks(monkeypatch, lambda path: 4096)
    model, qat = seeded(), QATCallback()
    with pytest.raises(RuntimeError, match="(?s)No space left.*could not be saved anywhere"):
        fit(tmp_path, model, qat=qat, max_epochs=1, strategy=strategy, devices=1)
    assert_integer_twin(model, qat.quantized_model)
    assert qat.report.layers


def test_with_every_disk_full_the_results_stay_in_memory(tmp_path, monkeypatch):
    fit_on_full_disks(tmp_path, monkeypatch, "auto")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the launch forks")
def test_with_every_disk_full_a_forked_worker_hands_the_results_back(tmp_path):
    """In a new process: once `torch.export` has run, a forked child of torch 2.16 cannot run backward."""
    script = (
        "import sys, pathlib, pytest; from tests.lightning.test_lost_work import fit_on_full_disks; "
        "fit_on_full_disks(pathlib.Path(sys.argv[1]), pytest.MonkeyPatch(), 'ddp_fork')"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=300)


def test_a_failed_report_does_not_take_the_model_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "make_report", lambda *args: 1 / 0)
    model, qat = seeded(), QATCallback()
    with pytest.raises(RuntimeError, match="still has its quantized_model"):
        fit(tmp_path, model, qat=qat, max_epochs=1)
    assert_integer_twin(model, qat.quantized_model)
    with pytest.raises(RuntimeError, match="no report"):
        _ = qat.report


@pytest.mark.parametrize("named", [True, False])
def test_an_unwritable_folder_is_refused_before_the_first_step(tmp_path, monkeypatch, named):
    folder = tmp_path / ("out" if named else "run/quantized")
    limit_disks(monkeypatch, lambda path: 0 if path.startswith(str(folder)) else 2**30)
    steps, saver = Watch(lambda model: None), ModelCheckpoint(tmp_path / "run/checkpoints")
    with pytest.raises(ValueError, match=f"could not be saved in {folder}"):
        fit(tmp_path, None, steps, saver, qat=QATCallback(dirpath=folder if named else None))
    assert not steps.during and not folder.exists()
