"""Counting the weights whose code keeps flipping between two values."""

from collections import defaultdict, deque

import torch
from torch import Tensor, nn

from qat_plugin.model import tree
from qat_plugin.model.layout import rows_of
from qat_plugin.numerics.arithmetic import quantize
from qat_plugin.training.fake_quant_op import FakeQuantOp

WINDOW = 8  # steps
_SAMPLED_WEIGHTS = 4096


class FlipTracker:
    """Follows some rows of each weight of 4 bits or fewer. Wider codes move with every update anyway."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._codes: dict[str, deque[Tensor]] = defaultdict(lambda: deque(maxlen=WINDOW))

    @torch.no_grad()
    def note(self) -> None:
        for name, layer, op in tree.weight_ops(self._model, FakeQuantOp):
            if (quantizer := op.weight_quantizer) is None or quantizer.codes.bits > 4:
                continue
            with tree.evaluating(layer):
                weight = op.weight_source(layer)
            rows = slice(None, None, max(1, weight.numel() // _SAMPLED_WEIGHTS))
            if quantizer.scale is None and quantizer.spec.granularity != "tensor":
                qparams = quantizer.qparams(weight[rows])
            else:
                qparams = rows_of(quantizer.qparams(weight), rows)
            codes = quantize(weight[rows], *qparams, quantizer.codes, quantizer.tiling)
            self._codes[name].append(codes.float())

    def forget(self) -> None:
        """Call this on a step that is not noted, or later shares would describe old steps."""
        self._codes.clear()

    def shares(self) -> dict[str, float]:
        """By layer, the share of weights whose code went both up and down in the last `WINDOW` steps."""
        full = {name: codes for name, codes in self._codes.items() if len(codes) == WINDOW}
        moves = {name: torch.stack(list(codes)).diff(dim=0) for name, codes in full.items()}
        return {name: float(((it > 0).any(0) & (it < 0).any(0)).float().mean()) for name, it in moves.items()}
