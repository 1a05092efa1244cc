"""Starting a Triton kernel. This is where Triton is first imported."""

import importlib
from typing import Any

import torch


def launch(kernel: str, programs: int, *arguments: Any) -> None:
    """Run `module.function` on its first argument's device, in that device's current stream."""
    module, _, name = kernel.rpartition(".")
    function = getattr(importlib.import_module(module), name)
    with torch.cuda.device_of(arguments[0]):
        function[(programs,)](*arguments, enable_fp_fusion=False)  # fusing would change bits
