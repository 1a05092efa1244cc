"""Tiny random-weight models of well-known architectures, each with inputs for it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm
import torch
import transformers
from timm.models._efficientnet_builder import decode_arch_def
from torch import nn
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.mobilenetv3 import InvertedResidualConfig

from tests.models import images

WORDS = 50


class Entry(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[int], torch.Tensor]  # from a seed


def pictures(seed):
    return images(8, seed, size=32)


def tokens(seed):
    return torch.randint(WORDS, (8, 12), generator=torch.Generator().manual_seed(seed))


def resnet():
    return timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), 10, channels=(8, 8, 16, 16))


def mobilenet_v2():
    blocks = [[1, 8, 1, 1], [2, 16, 2, 2]]
    return models.MobileNetV2(10, inverted_residual_setting=blocks)


def mobilenet_v3():
    blocks = [
        InvertedResidualConfig(8, 3, 16, 8, True, "RE", 1, 1, 1.0),
        InvertedResidualConfig(8, 5, 24, 16, True, "HS", 2, 1, 1.0),
    ]
    return models.MobileNetV3(blocks, last_channel=32, num_classes=10)


def efficientnet():
    blocks = decode_arch_def([["ds_r1_k3_s1_e1_c8_se0.25"], ["ir_r2_k5_s2_e2_c16_se0.25"]])
    return timm.models.EfficientNet(blocks, 10, num_features=32, stem_size=8, act_layer=nn.SiLU)


def convnext():
    blocks = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 2)]
    return models.ConvNeXt(blocks, stochastic_depth_prob=0.1, layer_scale=0.5, num_classes=10)


def vit():
    net = models.VisionTransformer(
        32, 8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32, num_classes=10
    )
    net.heads.head.reset_parameters()  # it starts at zero
    return net


def _stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1, self.down2, self.bottom = _stage(3, 8), _stage(8, 8), _stage(8, 16)
        self.pool, self.grow = nn.MaxPool2d(2), nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.up2, self.up1, self.head = _stage(16, 8), _stage(16, 8), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        fine = self.down1(x)
        coarse = self.down2(self.pool(fine))
        x = self.up2(torch.cat([coarse, self.grow(self.bottom(self.pool(coarse)))], 1))
        return self.head(self.up1(torch.cat([fine, nn.functional.interpolate(x, scale_factor=2)], 1)))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(WORDS, 8, padding_idx=0), nn.Linear(16, 5)
        self.lstm = nn.LSTM(8, 8, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.tags(self.lstm(self.words(x))[0])


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.transformer = nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

    def forward(self, x):
        source, target = self.words(x[:, :7]), self.words(x[:, 7:])
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.head(self.transformer(source, target, tgt_mask=mask, tgt_is_causal=True))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bright, self.dark, self.head = (
            _stage(3, 8),
            _stage(8, 8),
            _stage(8, 8),
            nn.Linear(8, 4),
        )

    def forward(self, x):
        branch = self.bright if x.mean() > 0 else self.dark
        return self.head(branch(self.stem(x)).mean((2, 3)))


def bright_or_dark(seed):
    return pictures(seed) + (0.5 if seed % 2 else -0.5)


def _hugging_face(task, kind, **options):
    sizes = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    special = {"bos_token_id": 1, "eos_token_id": 2, "use_cache": False, "max_position_embeddings": 16}
    return task.from_config(transformers.AutoConfig.for_model(kind, **sizes, **special, **options))


_classifier = partial(_hugging_face, transformers.AutoModelForSequenceClassification)
_language_model = partial(_hugging_face, transformers.AutoModelForCausalLM)

ZOO = {
    "resnet": Entry(resnet, pictures),
    "mobilenet_v2": Entry(mobilenet_v2, pictures),
    "mobilenet_v3": Entry(mobilenet_v3, pictures),
    "efficientnet": Entry(efficientnet, pictures),
    "convnext": Entry(convnext, pictures),
    "vit": Entry(vit, pictures),
    "unet": Entry(UNet, pictures),
    "tagger": Entry(Tagger, tokens),
    "transformer": Entry(Translator, tokens),
    "bert": Entry(partial(_classifier, "bert", intermediate_size=32), tokens),
    "gpt2": Entry(partial(_language_model, "gpt2"), tokens),
    "llama": Entry(partial(_language_model, "llama", intermediate_size=32, tie_word_embeddings=True), tokens),
    "branching": Entry(Branching, bright_or_dark),
}
