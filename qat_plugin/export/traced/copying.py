"""The copy of a model that is exported."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from qat_plugin.inference.from_training import convert
from qat_plugin.model import tree


class Detour:
    """Takes the place of one module's `forward`, until it is removed."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.replaced = module, vars(module).get("forward")
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the real parameters."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.replaced is not None:
            vars(self.module)["forward"] = self.replaced


def reference_copy(model: nn.Module) -> nn.Module:
    """A converted float32 copy on the CPU that computes exactly, to check the graph against."""
    with torch.inference_mode(False):
        if not tree.is_converted(model):
            return convert(model, engine="reference").float()
        result = copy.deepcopy(model).cpu().float().eval()
    for _, module, attached in tree.attachments(result):
        if isinstance(forward := vars(module).get("forward"), Detour):
            forward.remove()
        for part in filter(None, (*attached.ops.values(), attached.output)):
            vars(part)["engine"] = "reference"
    return result
