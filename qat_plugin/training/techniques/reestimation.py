"""Estimating BatchNorm's statistics anew, for the weights as they are now.

Low-bit codes flip from step to step, so a running average describes none of the networks that it saw
(Nagel et al., arXiv 2203.11086).
"""

from collections.abc import Sequence

import torch
from torch import nn

from qat_plugin.model.calls import Call, aside

BATCHES = 16
FEWEST_BATCHES = 8  # fewer would be noisier than the running average


def reestimate(
    model: nn.Module,
    norms: Sequence[nn.modules.batchnorm._BatchNorm],
    calls: Sequence[Call],
    device: torch.device,
) -> None:
    """Set each norm's statistics to their plain mean over `calls`. One that none reaches keeps its own."""
    kept = [
        (norm, norm.momentum, norm.num_batches_tracked.clone())
        for norm in norms
        if norm.num_batches_tracked is not None and norm.momentum != 0  # which freezes the statistics
    ]
    with aside(model):
        try:
            for norm, _, _ in kept:
                norm.training, norm.momentum = True, None
                norm.get_buffer("num_batches_tracked").zero_()
            for call in calls:
                call.to(device).on(model)
        finally:
            for norm, momentum, count in kept:
                norm.momentum = momentum
                norm.get_buffer("num_batches_tracked").copy_(count)
