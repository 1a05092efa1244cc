"""The places where an activation is quantized: a layer's input and a module's output."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat_plugin.training.quantizer import ActivationQuantizer


@dataclass(eq=False)
class Site:
    """One place that uses a quantizer, which other sites may share."""

    quantizer: ActivationQuantizer
    # The plan expects what arrives here to have passed this quantizer already.
    follows: bool = False
    # A clamp comes next, such as a functional ReLU, so codes are spent on its range only.
    bounds: tuple[float, float] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        quantizer, context = self.quantizer, self.quantizer.context
        if context.observe and not self.follows:
            quantizer.observe(x, self.bounds)
        if not context.quantize:
            return x
        # Quantizing twice changes nothing, so the marks below only save time.
        marks = context.in_step and not torch.compiler.is_compiling() and not x.is_inference()
        if marks and self.follows and _is_marked(x, quantizer):
            return x
        result = quantizer(x)
        if marks and result is not x:
            result.__dict__["_qat_grid"] = (id(quantizer), context.observed_steps, result._version)
        return result

    def on_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self(output) if isinstance(output, Tensor) and output.is_floating_point() else output


def _is_marked(x: Tensor, quantizer: ActivationQuantizer) -> bool:
    mark = (id(quantizer), quantizer.context.observed_steps, x._version)
    return x.__dict__.get("_qat_grid") == mark and not _under_checkpointing()


def _under_checkpointing() -> bool:
    """Recomputation may get a tensor without its mark, and must then save what the first run saved."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
