"""The end of a fit: converting, saving, and losing nothing if either fails."""

import copy
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Trainer
from torch import nn

from qat_plugin.config.schedule import Phase
from qat_plugin.export.convert import convert
from qat_plugin.export.saved import check_free, save_quantized
from qat_plugin.lightning import checkpoints, distributed, norms, reading
from qat_plugin.lightning.run import Run
from qat_plugin.report.gather import make_report
from qat_plugin.report.report import Report
from qat_plugin.training import snapshot, tree
from qat_plugin.training.ranges import Ranges

Dirpath = str | os.PathLike[str] | None


class Results(NamedTuple):
    model: nn.Module
    report: Report


def check_can_finish(trainer: Trainer, module: nn.Module, dirpath: Dirpath, best: bool) -> None:
    """Refuse now what would otherwise fail after the whole fit."""
    if tree.is_converted(module):
        raise ValueError("An integer model cannot be trained. Fit the module that it was converted from.")
    if best and not _is_smoke_test(trainer) and getattr(trainer.checkpoint_callback, "monitor", None) is None:
        raise ValueError(
            "convert_from='best' needs a ModelCheckpoint that ranks its checkpoints. Add "
            "ModelCheckpoint(monitor='val_loss') to the Trainer's callbacks, or use convert_from='last'."
        )
    if best and "ModelParallelStrategy" in distributed.strategy_names(trainer):
        raise ValueError(
            "convert_from='best' cannot load into a module that ModelParallelStrategy shards; use 'last'."
        )
    if dirpath is not None:
        files, path = url_to_fs(os.fspath(dirpath))
        outer = PurePosixPath(path).parents if "file" in files.protocol else ()
        for folder in (path, *map(str, outer)):
            if files.isfile(folder):
                raise ValueError(f"dirpath is {os.fspath(dirpath)!r}, but {folder} is a file; name a folder.")
        check_free(dirpath)


def forget_best(trainer: Trainer) -> None:
    """Make ModelCheckpoint rank anew, since float scores would win for good. Its files stay."""
    ranking: Any = trainer.checkpoint_callback
    if ranking is not None:
        ranking.best_k_models, ranking.kth_best_model_path = {}, ""
        ranking.best_model_path, ranking.best_model_score = "", None
        ranking.kth_value = torch.tensor(torch.inf if ranking.mode == "min" else -torch.inf)


def finish(trainer: Trainer, dirpath: Dirpath, best: bool, run: Run | None) -> Results:
    module, directory = trainer.lightning_module, _directory(trainer, dirpath)
    failure = None
    try:
        norms.share_statistics(trainer)
        if run is not None:
            run.aids.compensate()  # if the fit ended while it calibrated
        Ranges(module).end_calibration()
        with weights_to_convert(trainer, best):
            converted = convert(module)
            precision = trainer.precision_plugin.forward_context
            seen = (run.aids.sample, run.history, precision, run.aids.class_axes) if run else ()
            results = Results(converted, make_report(module, converted, *seen))
        if trainer.is_global_zero and (dirpath is not None or not _is_smoke_test(trainer)):
            save_quantized(converted, directory)
            results.report.save(directory)
            module.print(f"The integer model and its report are in {directory}")
    except Exception as error:
        failure = error
    if trainer.strategy.reduce_boolean_decision(failure is not None, all=False):
        raise RuntimeError(
            f"Training finished, but converting or saving failed: {failure or 'see the other ranks'}\n"
            f"The trained state is saved in {_rescue(trainer, directory)}. Open it with load_checkpoint."
        ) from failure
    return results


@contextmanager
def weights_to_convert(trainer: Trainer, best: bool) -> Iterator[None]:
    """Put the best checkpoint into the module for a while, if asked to."""
    module, path = trainer.lightning_module, getattr(trainer.checkpoint_callback, "best_model_path", "")
    if best and trainer.world_size > 1 and torch.distributed.is_initialized():
        checkpoint = trainer.strategy.broadcast(
            reading.read_checkpoint(path) if path and trainer.is_global_zero else {}
        )
    else:
        checkpoint = reading.read_checkpoint(path) if best and path else {}
    if reading.phase_of(checkpoint) < Phase.FAKE_QUANT:
        if best and not _is_smoke_test(trainer):
            warnings.warn(
                "No checkpoint was ranked since quantization began, so the last weights are converted.",
                stacklevel=2,
            )
        yield
        return
    last = {"state_dict": copy.deepcopy(module.state_dict()), snapshot.KEY: snapshot.take(module)}
    try:
        checkpoints.load(module, checkpoint)
        yield
    finally:
        checkpoints.load(module, last)


def _is_smoke_test(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def _directory(trainer: Trainer, dirpath: Dirpath) -> str:
    if dirpath is not None:
        return os.fspath(dirpath)
    folder = os.fspath(
        getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir or "."
    ).rstrip("/")
    return os.path.join(
        os.path.dirname(folder) if os.path.basename(folder) == "checkpoints" else folder, "quantized"
    )


def _rescue(trainer: Trainer, directory: str) -> str:
    folder = trainer.strategy.broadcast(_writable(directory) if trainer.is_global_zero else "")
    trainer.save_checkpoint(path := os.path.join(folder, "trained.ckpt"), weights_only=False)
    return path


def _writable(directory: str) -> str:
    """`directory`, or a temporary folder if that is what cannot be written."""
    files, root = url_to_fs(directory)
    try:
        files.makedirs(root, exist_ok=True)
        files.touch(probe := f"{root}/trained.ckpt.partial")
        files.rm(probe)
    except OSError:
        return tempfile.mkdtemp(prefix="qat_plugin_")
    return directory
