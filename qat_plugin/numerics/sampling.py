"""Looking at only part of a large tensor."""

import math

from torch import Tensor

SAMPLE_SIZE = 2**16


def thin(x: Tensor, size: int = SAMPLE_SIZE) -> Tensor:
    """Keep about `size` evenly spaced values along the last dimension."""
    stride = x.shape[-1] // size
    if stride < 2:
        return x
    # A stride that shares a factor with the channel count or width would miss whole channels.
    while math.gcd(stride, x.shape[-1]) > 1:
        stride += 1
    return x[..., ::stride]
