"""What gathering and saving the report costs, beside a training step: python -m benchmarks.report"""

import tempfile
import time
from typing import Any

import torch
import torchvision
from lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from qat_plugin import QATCallback
from qat_plugin.experiments.tasks import Classifier, LanguageModel
from qat_plugin.model.calls import Call
from qat_plugin.report.gather import make_report

STEPS = 3


class LastStep(Callback):
    def on_train_batch_start(self, *args: Any) -> None:
        self.began = time.perf_counter()

    def on_train_batch_end(self, *args: Any) -> None:
        self.seconds = time.perf_counter() - self.began


def measure(name: str, model: LightningModule, scheme: str, data: DataLoader, inputs: torch.Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        qat, step = QATCallback(scheme, dirpath=folder), LastStep()
        quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        Trainer(max_steps=STEPS, accelerator="cpu", callbacks=[qat, step], **quiet).fit(model, data)
        began = time.perf_counter()
        make_report(model, qat.quantized_model, [Call("", (inputs,), {})]).save(folder)
        seconds = time.perf_counter() - began
    print(f"{name}, {scheme}: the report takes {seconds:.1f} s, or {seconds / step.seconds:.1f} steps")


if __name__ == "__main__":
    torch.manual_seed(0)
    images, tokens = torch.randn(16, 3, 224, 224), torch.randint(1000, 9000, (2, 129))
    pictures = DataLoader(TensorDataset(images, torch.arange(16)), 16)
    measure("ResNet-18", Classifier(torchvision.models.resnet18()), "w8a8", pictures, images)
    language_model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")
    measure("SmolLM2-135M", language_model, "w4", DataLoader(tokens, 2), tokens[:, :-1])  # type: ignore[arg-type]
