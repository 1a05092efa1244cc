import numpy as np
import pytest
from PIL import Image

PRETRAIN = ("pretrain={trainer:{max_epochs:1}}", "trainer.max_epochs=1")


@pytest.mark.slow
def test_a_sweep_shares_baselines_and_outlives_a_failed_job(qat_train, project, results, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)2 of 6 jobs failed.*scheme=w9 seed=0.*Unknown scheme"):
        qat_train("-m", *project, *PRETRAIN, "scheme=w8a8,w9,w2a2", "seed=0,1")
    sweep = tmp_path / "run0"
    assert sorted(path.parts[-3] for path in sweep.rglob("float.ckpt")) == ["0", "1"]

    accuracy = [results(sweep / job)["models"]["integer"]["metrics"]["val_acc"] for job in "45"]
    rows = (sweep / "summary.txt").read_text("utf-8").partition("scheme=w2a2")[2].splitlines()
    assert f"{np.mean(accuracy):.4f} ± {np.std(accuracy, ddof=1):.4f}" in rows[4]
    assert "integer" in rows[4]
    assert Image.open(sweep / "summary.png").format == "PNG"

    alone = qat_train(*project, *PRETRAIN, "scheme=w2a2", "seed=1")
    weights = "quantized/model.safetensors"
    assert (alone / weights).read_bytes() == (sweep / "5" / weights).read_bytes()


def test_a_sweep_refuses_the_ddp_that_restarts_the_command(qat_train, project):
    with pytest.raises(SystemExit, match="ddp_spawn"):
        qat_train("-m", *project, "trainer.devices=2", "trainer.strategy=ddp")
