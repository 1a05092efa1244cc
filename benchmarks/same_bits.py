"""Digests of seeded fits with every preset and technique, to show that a change alters no bit.

Run it on one machine before and after the change, and compare what it prints.
"""

import contextlib
import hashlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import qat_plugin as qp
from qat_plugin.config.presets import PRESETS

PER_TENSOR = qp.Scheme(
    qp.QuantSpec("int4", qparams=qp.MSE()), qp.QuantSpec("uint8", qparams=qp.Percentile(), symmetric=False)
)


class Net(L.LightningModule):
    """A fold, a residual add, a concatenation, attention and a pair of Linears."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.BatchNorm2d(16), nn.ReLU())
        self.block.extend([nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16)])
        self.side, self.down = nn.Conv2d(16, 16, 1), nn.Conv2d(32, 32, 2, 2)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.head = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = self.down(torch.cat([self.side(x), F.relu(x + self.block(x))], 1))
        return self.head(self.encoder(x.flatten(2).transpose(1, 2)).mean(1))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


def cases() -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each with a name, the callback's options and the Trainer's."""
    for name in PRESETS:
        yield name, {"scheme": name}, {}
    yield "per tensor", {"scheme": PER_TENSOR}, {}
    for option in ({"distill": "logits"}, {"distill": "outputs"}, {"equalize": True}, {"compensate": True}):
        yield str(option), {"scheme": "w4a4", **option}, {}
    together = {"distill": "logits", "equalize": True, "compensate": True, "verify": True}
    yield "all, late", {"scheme": "w4a8", "schedule": qp.Schedule(6), **together}, {}
    yield "all, accumulated", {"scheme": "w4a4", **together}, {"accumulate_grad_batches": 2}
    yield "re-estimation", {"scheme": "w4a4", "schedule": qp.Schedule(0, "75%", None)}, {}
    yield "no freeze", {"scheme": "w4a4", "schedule": qp.Schedule(0, None, None)}, {}
    yield "ends calibrating", {"scheme": "w4a8", "compensate": True}, {"max_steps": 2}
    for engine in ("qnnpack", "reference"):
        yield engine, {"engine": engine}, {}
    for precision in ("bf16-mixed", "64-true"):
        yield precision, {"scheme": "w4a4", "distill": "logits"}, {"precision": precision}


def digest(model: nn.Module, converted: nn.Module, x: Tensor) -> str:
    """Of the weights, the quantizers, the integer model's tensors, and both models' outputs."""
    state, x = model.state_dict(), x.to(next(model.parameters()).dtype)
    quantizers = state._metadata[""]["qat_plugin"]["quantizers"]
    with torch.no_grad():
        parts = [state, quantizers, converted.state_dict(), [model.eval()(x), converted(x)]]
    tensors = [[leaf for leaf in tree_leaves(part) if isinstance(leaf, Tensor)] for part in parts]
    data = [b"".join(tensor.double().numpy().tobytes() for tensor in part) for part in tensors]
    return " ".join(hashlib.sha256(part).hexdigest()[:8] for part in data)


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    x = torch.randn(96, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    data = DataLoader(TensorDataset(x, x.flatten(1)[:, :4].argmax(1)), 4)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    for name, options, trainer_options in cases():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            model, qat = Net(), qp.QATCallback(**options, dirpath=folder)
            L.Trainer(callbacks=[qat], accelerator="cpu", max_epochs=1, **quiet, **trainer_options).fit(
                model, data
            )
        print(f"{name:24}{digest(model, qat.quantized_model, x[:8])}", flush=True)
    for options in ({}, {"equalize": True}, {"compensate": True}, {"equalize": True, "compensate": True}):
        torch.manual_seed(0)
        model = qp.calibrate(qp.prepare(Net(), "w4a8"), x.split(32), **options)
        print(f"{' '.join(['calibrate', *options]):32}{digest(model, qp.convert(model), x[:8])}", flush=True)


if __name__ == "__main__":
    main()
