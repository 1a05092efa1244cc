"""The accuracy benchmark's task: Fashion-MNIST, its batches and a small MobileNet."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from lightning import Callback, Trainer, seed_everything
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from qat_plugin.experiments.images import FashionMNIST
from qat_plugin.experiments.tasks import Classifier

BATCH_SIZE = 128
VALIDATION_IMAGES = 10_000


class Images(NamedTuple):
    pixels: Tensor
    labels: Tensor


class Shuffled:
    """Batches in an order that depends on the seed alone, so that every tool sees the same ones."""

    def __init__(self, images: Images, seed: int) -> None:
        self._images, self._generator = images, torch.Generator().manual_seed(seed)

    def __len__(self) -> int:
        return math.ceil(len(self._images.labels) / BATCH_SIZE)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        pixels, labels = self._images
        for rows in torch.randperm(len(labels), generator=self._generator).split(BATCH_SIZE):
            yield pixels[rows], labels[rows]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 3 * inputs
        self.expand = nn.Sequential(*_conv_norm(inputs, wide, 1), nn.ReLU())
        self.depthwise = nn.Sequential(*_conv_norm(wide, wide, 3, stride, groups=wide), nn.ReLU())
        self.project = nn.Sequential(*_conv_norm(wide, outputs, 1))
        self.adds = (inputs, stride) == (outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.project(self.depthwise(self.expand(x)))
        return y + x if self.adds else y


class MobileNet(nn.Module):
    """Four inverted residual blocks, after MobileNetV2 (Sandler et al., arXiv 1801.04381)."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.bn = _conv_norm(1, 8, 3, 2)
        shapes = [(8, 16, 2), (16, 16, 1), (16, 32, 2), (32, 32, 1)]
        self.blocks = nn.Sequential(*(InvertedResidual(*shape) for shape in shapes))
        self.widen = nn.Sequential(*_conv_norm(32, 96, 1), nn.ReLU())
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(96, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.widen(self.blocks(torch.relu(self.bn(self.stem(images)))))
        return self.head(self.pool(features).flatten(1))


def read(folder: str, validation: bool) -> tuple[Images, Images]:
    """Images to train on and to score on: the test set, or else the end of the training set."""
    train, test = (Images(*split.tensors) for split in FashionMNIST(folder).read())
    if not validation:
        return train, test
    pixels, labels = (tensor.tensor_split([-VALIDATION_IMAGES]) for tensor in train)
    return Images(pixels[0], labels[0]), Images(pixels[1], labels[1])


def fit(
    model: Classifier, images: Images, seed: int, callbacks: Sequence[Callback] = (), epochs: int = 1
) -> None:
    seed_everything(seed, verbose=False)
    trainer = Trainer(accelerator="cpu", max_epochs=epochs, barebones=True, callbacks=list(callbacks))
    trainer.fit(model, Shuffled(images, seed))


@torch.no_grad()
def score(model: nn.Module, images: Images) -> tuple[float, float]:
    """Accuracy in percent, and cross-entropy."""
    model.eval()
    logits = torch.cat([model(batch) for batch in images.pixels.split(BATCH_SIZE)])
    hits = int((logits.argmax(1) == images.labels).sum())
    return 100 * hits / len(logits), float(cross_entropy(logits, images.labels))


def _conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]
