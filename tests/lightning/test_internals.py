"""What happens on a Lightning whose private parts have moved."""

import pytest
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher

from qat_plugin import QATCallback, lightning_internals
from tests.lightning.runs import fit, seeded
from tests.models import loader, trainer


def test_a_moved_attribute_is_named_before_the_first_step(tmp_path, monkeypatch):
    run, model = trainer(tmp_path, QATCallback(), max_epochs=1), seeded()
    monkeypatch.delattr(run.fit_loop.epoch_loop, "_batches_that_stepped")
    with pytest.raises(
        RuntimeError, match=r"needs Trainer\.fit_loop\.epoch_loop\._batches_that_stepped.*Upgrade"
    ):
        run.fit(model, loader())
    assert run.global_step == 0


def test_a_moved_method_of_the_launcher_is_named():
    class MultiProcessingLauncher:
        def get_extra_results(self, trainer):
            return {}

    with pytest.raises(
        RuntimeError, match="_recover_results_in_main_process, which this version of Lightning"
    ):
        lightning_internals.extend_launcher(MultiProcessingLauncher, print, print)


def test_a_fit_in_one_process_leaves_the_launcher_alone(tmp_path):
    before = dict(vars(_MultiProcessingLauncher))
    fit(tmp_path, max_steps=1)
    assert dict(vars(_MultiProcessingLauncher)) == before
