"""The copy of a model that is exported."""

import copy

import torch
from torch import nn

from qat_plugin.inference.convert import convert
from qat_plugin.training import tree


def reference_copy(model: nn.Module) -> nn.Module:
    """A converted float32 copy on the CPU that computes exactly, to check the graph against."""
    with torch.inference_mode(False):
        if not tree.is_converted(model):
            return convert(model, engine="reference").float()
        result = copy.deepcopy(model).cpu().float().eval()
    for _, _, attached in tree.attachments(result):
        for part in filter(None, (*attached.units.values(), attached.output)):
            part.engine = "reference"
    return result
