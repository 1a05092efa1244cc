import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, built from a copy of the checkout and unpacked beside that copy."""
    root = tmp_path_factory.mktemp("wheel")
    source, site = root / "source", root / "site"
    for folder in ("qat_plugin", "configs", "recipes"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    return site


def test_the_wheel_is_one_package_with_every_file(site):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["qat_plugin"]
    source = site.parent / "source"
    assert files(source / "qat_plugin") <= files(site / "qat_plugin")
    for folder in ("configs", "recipes"):
        assert files(source / folder) == files(site / "qat_plugin" / "experiments" / folder)
    assert (site / "qat_plugin" / "py.typed").exists()
    assert "qat_plugin.experiments.cli:main" in next(site.glob("*/entry_points.txt")).read_text()


@pytest.mark.slow
def test_an_installed_sweep_runs_parallel_jobs_on_one_baseline(site, command, project, results, tmp_path):
    short = ("pretrain={trainer:{max_epochs:1}}", "trainer.max_epochs=1", "trainer.accelerator=cpu")
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep")
    output = command("-m", *project, *short, *launcher, "engine=reference,qnnpack", source=site)
    assert str(site / "qat_plugin") in (tmp_path / "sweep" / "0" / ".hydra" / "hydra.yaml").read_text()
    assert "engine=qnnpack" in output.rpartition("latency (ms)")[2]
    assert [results(tmp_path / "sweep" / job)["engine"] for job in "01"] == ["reference", "qnnpack"]
    assert len(list(tmp_path.rglob("float.ckpt"))) == 1
