"""How well a runtime's results agree with the PyTorch model's."""

import math
from collections.abc import Sequence

from torch import Tensor

from qat_plugin.numerics.channels import worst_channel

# Runtimes round some ties the other way. Over a deep 8-bit net, that leaves 35 to 45 dB.
MATCH_DB = 25.0


def least_agreement(
    names: Sequence[str], outputs: Sequence[Tensor], results: Sequence[Tensor]
) -> tuple[float, str]:
    """The worst output's SQNR in dB, or that of a channel that is lost, and the words for it."""
    findings = []
    for name, expected, result in zip(names, outputs, results, strict=True):
        decibels = _sqnr(expected, result)
        findings.append((decibels, f"{name} agrees to only {decibels:.1f} dB"))
        # Quiet channels of a sound graph agree less than the whole does, so their bar is lower.
        channel = worst_channel(expected, result) if decibels >= MATCH_DB else None
        if channel is not None and channel.is_lost(decibels):
            findings.append((channel.sqnr_db, f"{name} agrees to only {channel}"))
    return min(findings)


def _sqnr(expected: Tensor, result: Tensor) -> float:
    if expected.shape != result.shape:
        return -math.inf
    expected, result = expected.double(), result.double()
    same = (expected == result) | (expected.isnan() & result.isnan())
    if same.all():
        return math.inf
    signal, noise = expected.nan_to_num(0, 0, 0).square().sum(), (expected - result)[~same].square().sum()
    return float((10 * (signal / noise).log10()).nan_to_num(-math.inf, math.inf, -math.inf))
