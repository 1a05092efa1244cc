"""Digests of seeded fits, of every engine's plans and of exported files, to show that a change alters no bit.

Run it on one machine before and after the change, and compare what it prints.

python -m benchmarks.same_bits [fits calibration loops plans files]
"""

import argparse
import contextlib
import hashlib
import importlib.util
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import qat_plugin as qp
from qat_plugin.config.presets import PRESETS
from qat_plugin.config.targets import TARGETS
from qat_plugin.report.summary import describe_plan

PER_TENSOR = qp.Scheme(
    qp.QuantSpec("int4", qparams=qp.MSE()), qp.QuantSpec("uint8", qparams=qp.Percentile(), symmetric=False)
)
IMAGES = torch.randn(96, 3, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = IMAGES.flatten(1)[:, :4].argmax(1)
TOKENS = torch.randint(3, 96, (24, 12), generator=torch.Generator().manual_seed(0))
Lines = Iterator[tuple[str, str]]  # a case's name and its digest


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
    yield "reconstruct", {"scheme": "w4a4", "reconstruct": True}, {}
    yield "re-estimation", {"scheme": "w4a4", "schedule": qp.Schedule(0, "75%", None)}, {}
    yield "no freeze", {"scheme": "w4a4", "schedule": qp.Schedule(0, None, None)}, {}
    yield "ends calibrating", {"scheme": "w4a8", "compensate": True}, {"max_steps": 2}
    for engine in ("qnnpack", "reference"):
        yield engine, {"engine": engine}, {}
    for precision in ("bf16-mixed", "64-true"):
        yield precision, {"scheme": "w4a4", "distill": "logits"}, {"precision": precision}


def language_model() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, use_cache=False, **sizes))


def short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


def digest(model: nn.Module, converted: nn.Module, x: Tensor) -> str:
    """Of the weights, the quantizers, the integer model's tensors, and both models' outputs."""
    state = model.state_dict()
    quantizers = state._metadata[""]["qat_plugin"]["quantizers"]
    if x.is_floating_point():
        x = x.to(next(model.parameters()).dtype)
    with torch.no_grad():
        parts = [state, quantizers, converted.state_dict(), [model.eval()(x), converted(x)]]
    tensors = [[leaf for leaf in tree_leaves(part) if isinstance(leaf, Tensor)] for part in parts]
    return " ".join(short(b"".join(it.double().numpy().tobytes() for it in part)) for part in tensors)


def fits() -> Lines:
    data = DataLoader(TensorDataset(IMAGES, LABELS), 4)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    for name, options, trainer_options in cases():
        model = Net()
        with tempfile.TemporaryDirectory() as folder:
            qat = qp.QATCallback(**options, dirpath=folder)
            trainer = L.Trainer(callbacks=[qat], accelerator="cpu", max_epochs=1, **quiet, **trainer_options)
            trainer.fit(model, data)
        yield name, digest(model, qat.quantized_model, IMAGES[:8])


def calibration() -> Lines:
    for flags in ([], ["equalize"], ["compensate"], ["equalize", "compensate"], ["reconstruct"]):
        model = qp.calibrate(qp.prepare(Net(), "w4a8"), IMAGES.split(32), **dict.fromkeys(flags, True))
        yield " ".join(flags), digest(model, qp.convert(model), IMAGES[:8])


def loops() -> Lines:
    """A language model in `QATLoop`, which a new loop takes over halfway."""
    settings: list[dict[str, Any]] = [
        {"scheme": "w4", "compensate": True, "distill": "logits"},
        {"scheme": "w4", "engine": "llama.cpp"},
        {"scheme": "w2"},
        {"scheme": "w8a8-dynamic", "kv_cache": "int8"},
        {"scheme": "nvfp4", "engine": "vllm"},
    ]
    for options in settings:
        saved: list[dict[str, Any]] = []
        for half in TOKENS.chunk(2):
            model = language_model()
            loop = qp.QATLoop(model, total_steps=12, **options)
            optimizer = torch.optim.Adam(model.parameters(), 1e-3)
            for part, state in zip((model, loop, optimizer), saved, strict=False):
                part.load_state_dict(state)
            for tokens in half.split(2):
                with loop.step():
                    optimizer.zero_grad()
                    model(tokens, labels=tokens).loss.backward()
                    optimizer.step()
            saved = [part.state_dict() for part in (model, loop, optimizer)]
        yield " ".join(map(str, options.values())), digest(model, loop.finish(), TOKENS[:2])


def plans() -> Lines:
    """What each engine makes of each preset: the printed plan, or the refusal."""
    for engine in TARGETS:
        for preset in PRESETS:
            found = []
            for make, x in ((Net, IMAGES[:8]), (language_model, TOKENS[:2])):
                try:
                    model = qp.calibrate(qp.prepare(make(), preset, engine=engine), [x])
                    found.append(short(describe_plan(model).encode()))
                except ValueError as error:
                    found.append(f"refused {short(str(error).encode())}")
            yield f"{engine} {preset}", " ".join(found)


def files() -> Lines:
    example = (IMAGES[:2],)
    writers = {
        "auto": (qp.save_quantized, ["w8a8", "w2a2", "nvfp4"]),
        "onnxruntime": (lambda *to: qp.export_onnx(*to, example), ["w8a8", "w4a8", "w4", "w8a8-dynamic"]),
        "tensorrt": (lambda *to: qp.export_onnx(*to, example), ["w8a8", "fp8"]),
        "llama.cpp": (qp.export_gguf, ["w8", "w4", "ternary"]),
        "vllm": (qp.export_compressed_tensors, ["w8", "w4", "ternary", "fp8", "mxfp4", "nvfp4"]),
    }
    if importlib.util.find_spec("executorch"):
        writers["executorch"] = (lambda *to: qp.export_executorch(*to, example), ["w8a8"])
    for engine, (write, presets) in writers.items():
        make, x = (language_model, TOKENS) if engine in ("llama.cpp", "vllm") else (Net, IMAGES)
        for preset in presets:
            model = qp.calibrate(qp.prepare(make().eval(), preset, engine=engine), [x])
            with tempfile.TemporaryDirectory() as folder:
                write(qp.convert(model), Path(folder, "model"))
                written = sorted(it for it in Path(folder).rglob("*") if it.is_file())
                found = " ".join(short(it.read_bytes()) for it in written)
            yield f"{engine} {preset}", found


def main() -> None:
    parts = {part.__name__: part for part in (fits, calibration, loops, plans, files)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for part in parser.parse_args().parts:
        lines = parts[part]()
        while True:
            torch.manual_seed(0)
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                line = next(lines, None)
            if line is None:
                break
            print(f"{part:12}{line[0]:32}{line[1]}", flush=True)


if __name__ == "__main__":
    main()
