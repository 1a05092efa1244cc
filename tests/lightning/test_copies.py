"""Moving averages and other copies that are made around a fit."""

import copy
import gc
import pickle
import weakref

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from qat_plugin import QATCallback, Rule, Schedule, convert, load_checkpoint, load_quantized
from qat_plugin.model import tree
from tests.lightning.runs import (
    EVERY_PHASE,
    assert_integer_twin,
    differences,
    fit,
    outputs,
    scales,
    seeded,
)
from tests.models import Classifier, Net, loader, sqnr, trainer


@torch.no_grad()
def blend(average, net):
    for old, new in zip(average.state_dict().values(), net.state_dict().values(), strict=True):
        if old.is_floating_point():
            old.data.lerp_(new, 0.3)


def as_the_source_quantizes(net, average):
    """The trained network's quantizers on the average's weights."""
    twin = copy.deepcopy(net)
    tree.state_of(twin).saved_apart = True
    twin.load_state_dict(dict(average.state_dict()))
    return outputs(twin)


class Holder:
    """As YOLO's ModelEMA, but with names that give nothing away."""

    def __init__(self, net):
        self.module = copy.deepcopy(net).eval().requires_grad_(False)


class Keeping(Classifier):
    """Makes a copy in the hook `when`, and checks in each validation that it is quantized like the net."""

    def __init__(self, when="on_train_start", kind="submodule"):
        super().__init__()
        self.when, self.kind, self.agreed = when, kind, []
        self.make("__init__")

    def make(self, now):
        if now == self.when and self.kept is None:
            self.build()

    def build(self):
        if self.kind == "submodule":
            self.shadow = copy.deepcopy(self.net).requires_grad_(False)
        elif self.kind == "plain":
            self.holder = Holder(self.net)
        else:
            self.holder = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)

    @property
    def kept(self):
        return self.holder.module if hasattr(self, "holder") else getattr(self, "shadow", None)

    def on_fit_start(self):
        self.make("on_fit_start")

    def on_train_start(self):
        self.make("on_train_start")

    def training_step(self, batch, batch_idx):
        self.make(f"step {self.global_step}")
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        if self.kept is not None:
            self.holder.update_parameters(self.net) if self.kind == "torch" else blend(self.kept, self.net)

    def validation_step(self, batch, batch_idx):
        if self.kept is not None:
            with torch.inference_mode(False):
                expected = as_the_source_quantizes(self.net, self.kept)
            self.agreed.append(torch.equal(outputs(self.kept), expected))

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), lr=1e-2)

    def on_load_checkpoint(self, checkpoint):
        if self.kept is None:
            self.build()


@pytest.mark.parametrize(
    ("when", "kind", "scheme"),
    [
        ("on_fit_start", "submodule", "w8a8"),
        ("on_train_start", "torch", "w4a4"),
        ("__init__", "torch", "w8a8"),
        ("step 3", "submodule", "w8a8"),  # the step that records the data flow
        ("step 9", "plain", "w8a8"),
    ],
)
def test_a_moving_average_is_quantized_like_its_source(tmp_path, when, kind, scheme):
    qat = QATCallback(scheme, schedule=EVERY_PHASE)
    model, *_ = fit(tmp_path, seeded(Keeping, when, kind), qat=qat, val=loader(1), max_epochs=4)
    assert len(model.agreed) > 1 and all(model.agreed)
    assert scales(model.net) and not differences(scales(model.kept), scales(model.net))
    assert not torch.equal(outputs(model.kept), outputs(model.net))
    assert_integer_twin(model.kept, convert(model.kept))
    assert torch.equal(outputs(pickle.loads(pickle.dumps(model.kept))), outputs(model.kept))
    if kind != "plain":
        assert_integer_twin(model.kept, qat.quantized_model.kept)


def test_a_moving_average_changes_nothing_in_the_training_of_its_source(tmp_path):
    runs = [fit(tmp_path, seeded(make), max_epochs=1) for make in (Keeping, Classifier)]
    (with_copy, qat, _), (alone, other, _) = runs
    assert torch.equal(outputs(with_copy), outputs(alone))
    assert qat.report.coverage == other.report.coverage


@pytest.mark.parametrize(
    ("when", "kind", "scheme"), [("on_train_start", "submodule", "w8a8"), ("__init__", "torch", "w4a4")]
)
def test_a_moving_average_survives_checkpoints_resuming_and_a_second_fit(tmp_path, when, kind, scheme):
    def run(*callbacks, model=None, **options):
        qat = QATCallback(scheme, dirpath=tmp_path / "quantized")
        return fit(tmp_path, model or seeded(Keeping, when, kind), *callbacks, qat=qat, **options)[0]

    unbroken = run(L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    expected = outputs(unbroken.kept)
    assert torch.equal(outputs(run(ckpt_path=tmp_path / "epoch=0.ckpt").kept), expected)
    loaded = load_checkpoint(Keeping(when, kind), tmp_path / "epoch=1.ckpt")
    assert torch.equal(outputs(loaded.kept), expected)
    assert_integer_twin(unbroken.kept, convert(loaded).kept)
    assert_integer_twin(unbroken.kept, load_quantized(Keeping("__init__", kind), tmp_path / "quantized").kept)
    again = run(model=loaded.train(), max_steps=2)
    assert not differences(scales(again.kept), scales(again.net))


class Timm(L.Callback):
    def __init__(self, when, whole):
        self.when, self.whole = when, whole

    def make(self, now, module):
        if now == self.when:
            self.kept = ModelEmaV3(module if self.whole else module.net, decay=0.7)

    def setup(self, trainer, module, stage):
        self.make("setup", module)

    def on_fit_start(self, trainer, module):
        self.make("on_fit_start", module)

    def on_train_start(self, trainer, module):
        self.make("on_train_start", module)

    def on_train_batch_end(self, trainer, module, *_):
        self.kept.update(module if self.whole else module.net)


@pytest.mark.parametrize(
    ("when", "order", "whole"),
    [("setup", 1, True), ("on_fit_start", -1, False), ("on_train_start", -1, True)],
)
def test_timms_average_in_a_callback_is_quantized(tmp_path, when, order, whole):
    timm, qat = Timm(when, whole), QATCallback()
    model, *_ = fit(tmp_path, None, *[qat, timm][::order], qat=qat, max_epochs=1)
    average = timm.kept.module
    assert torch.equal(outputs(average), as_the_source_quantizes(model if whole else model.net, average))
    assert_integer_twin(average, convert(average))


def test_an_average_is_quantized_in_an_evaluation_from_a_checkpoint(tmp_path):
    model, _, run = fit(tmp_path, max_epochs=1)
    run.save_checkpoint(path := tmp_path / "last.ckpt")
    trainer(tmp_path, timm := Timm("setup", False), QATCallback()).test(seeded(), loader(1), path, False)
    assert not differences(scales(timm.kept.module), scales(model.net))


def test_an_average_of_a_fit_that_ends_while_calibrating_converts(tmp_path):
    class Stopping(Keeping):
        def on_train_batch_end(self, *_):
            super().on_train_batch_end()
            self.trainer.should_stop = tree.state_of(self).progress.planned

    model, qat, _ = fit(tmp_path, seeded(Stopping), qat=QATCallback("w4a4", schedule=Schedule(2, None, None)))
    assert_integer_twin(model.kept, qat.quantized_model.kept)


class Frozen(Classifier):
    def on_train_start(self):
        self.teacher = copy.deepcopy(self.net).eval()
        self.others = [copy.deepcopy(self.net)]

    def training_step(self, batch, batch_idx):
        if self.global_step == 3:
            self.best = copy.deepcopy(self.net)
            self.scales_then = scales(self.net)
        with torch.no_grad():
            target = self.teacher(batch[0])
        return super().training_step(batch, batch_idx) + (self(batch[0]) - target).square().mean()


def test_copies_whose_weights_never_move_stay_what_they_were(tmp_path):
    model, qat, _ = fit(tmp_path, seeded(Frozen))
    for teacher in (model.teacher, model.others[0], qat.quantized_model.teacher):
        assert torch.equal(outputs(teacher), outputs(seeded()))
    assert "copy" in qat.report.coverage.float_layers["teacher"]
    assert not differences(scales(model.best), model.scales_then)
    assert differences(scales(model.net), model.scales_then)
    assert_integer_twin(model.best, qat.quantized_model.best)


def test_each_average_follows_its_own_source_and_a_rule_keeps_one_float(tmp_path):
    class Pair(Classifier):
        def __init__(self):
            super().__init__()
            self.second = Net()
            self.float_ema = copy.deepcopy(self.net)

        def forward(self, x):
            return self.net(x) + self.second(5 * x)

        def on_train_start(self):
            self.ema = nn.ModuleList([copy.deepcopy(self.second), copy.deepcopy(self.net)])

    model, *_ = fit(tmp_path, seeded(Pair), qat=QATCallback(rules=[Rule("float_ema", None)]), max_epochs=1)
    assert not differences(scales(model.ema[0]), scales(model.second))
    assert not differences(scales(model.ema[1]), scales(model.net))
    assert sqnr(outputs(seeded(Pair).float_ema), outputs(model.float_ema)) == float("inf")


def test_a_deep_copy_follows_its_own_source_among_parts_with_equal_weights(tmp_path):
    class Twins(Classifier):
        def __init__(self):
            super().__init__()
            self.second = copy.deepcopy(self.net)

        def forward(self, x):
            return self.net(x) + self.second(5 * x)

        def on_train_start(self):
            self.ema = copy.deepcopy(self.second)

    model, *_ = fit(tmp_path, seeded(Twins), max_epochs=1)
    assert differences(scales(model.second), scales(model.net))
    assert not differences(scales(model.ema), scales(model.second))


@pytest.mark.parametrize("is_submodule", [False, True])
def test_follow_quantizes_an_early_average_that_nothing_gives_away(tmp_path, is_submodule):
    model = seeded()
    average = copy.deepcopy(model.net)
    if is_submodule:
        model.shadow = average
    qat = QATCallback()
    qat.follow(average)
    blending = LambdaCallback(on_train_batch_end=lambda *_: blend(average, model.net))
    fit(tmp_path, model, blending, qat=qat, max_epochs=1)
    assert torch.equal(outputs(average), as_the_source_quantizes(model.net, average))
    assert_integer_twin(average, convert(average))


def test_deep_copies_that_only_variables_hold_follow_if_averaged_and_are_not_kept_alive(tmp_path):
    copies = {}

    def after_step(trainer, model, *_):
        if not copies:
            copies.update({name: copy.deepcopy(model.net) for name in ("average", "trained", "dropped")})
        blend(copies["average"], model.net)
        copies["trained"](loader().dataset.tensors[0]).sum().backward()
        torch.optim.SGD(copies["trained"].parameters(), 1e-4).step()
        if model.global_step == 3:
            dropped = weakref.ref(copies.pop("dropped"))
            gc.collect()
            assert dropped() is None

    model, *_ = fit(tmp_path, None, LambdaCallback(on_train_batch_end=after_step), max_epochs=1)
    assert "dropped" not in copies
    assert not differences(scales(copies["average"]), scales(model.net))
    assert differences(scales(copies["trained"]), scales(model.net))


def test_a_probe_that_only_has_the_shape_of_a_layer_stays_float(tmp_path):
    class Probing(L.Callback):
        def __init__(self):
            self.probe = nn.Linear(8, 4)

        def on_train_batch_end(self, *_):
            optimizer = torch.optim.SGD(self.probe.parameters(), 0.01)
            self.probe(torch.ones(8)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    model = seeded()
    probing = Probing()
    fit(tmp_path, model, probing, max_epochs=1)
    assert probing.probe.weight.shape == model.net.head.weight.shape
    assert type(probing.probe) is nn.Linear


def test_an_average_that_matches_nothing_is_named(tmp_path):
    holder = L.Callback()
    holder.ema = nn.Sequential(nn.Linear(3, 5))
    with pytest.warns(UserWarning, match="Callback.ema looks like a moving average.*deepcopy"):
        fit(tmp_path, None, holder, val=loader(1), max_steps=2)


@pytest.mark.parametrize(("when", "kind"), [("on_train_start", "submodule"), ("__init__", "torch")])
def test_an_average_across_equalizing_computes_what_its_source_does(tmp_path, when, kind):
    model = seeded(Keeping, when, kind)
    model.configure_optimizers = lambda: torch.optim.SGD(model.net.parameters(), lr=0)
    fit(tmp_path, model, qat=QATCallback(equalize=True, schedule=Schedule(2, None, None)), max_steps=4)
    assert any(
        not torch.equal(*pair) for pair in zip(model.net.parameters(), seeded().net.parameters(), strict=True)
    )
    torch.testing.assert_close(list(model.kept.parameters()), list(model.net.parameters()))


def test_an_average_that_rules_treat_otherwise_than_its_source_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holder.module follows the weights.*same rules"):
        fit(tmp_path, seeded(Keeping, "__init__", "torch"), qat=QATCallback(rules=[Rule("net.head", None)]))


def test_a_copy_that_is_trained_in_its_own_right_is_refused(tmp_path):
    class Growing(Classifier):
        def on_train_start(self):
            self.second = copy.deepcopy(self.net)
            self.trainer.optimizers[0].add_param_group({"params": self.second.parameters()})

        def forward(self, x):
            return self.net(x) + self.second(x)

    with pytest.raises(ValueError, match="Growing.second was copied.*before prepare"):
        fit(tmp_path, seeded(Growing))


def test_an_average_that_is_swapped_in_to_validate_leaves_training_as_it_was(tmp_path):
    class Swapping(Timm):
        def on_validation_start(self, trainer, module):
            self.live = copy.deepcopy(module.state_dict())
            module.load_state_dict(self.kept.module.state_dict())
            assert torch.equal(outputs(module), outputs(self.kept.module))

        def on_validation_end(self, trainer, module):
            module.load_state_dict(self.live)

    swapped = fit(tmp_path, None, Swapping("setup", True), val=loader(1))[0]
    assert torch.equal(outputs(swapped), outputs(fit(tmp_path)[0]))
