"""The Triton kernel that rounds a layer's bias. In torch's ops that takes about 20 launches for each layer.

`biases.py` launches it, and holds it against those ops on first use.
"""

import triton
import triton.language as tl

from qat_plugin.numerics.fake_quant.gpu.arithmetic import load, store


@triton.jit(do_not_specialize=["count"])
def bias_change(
    changes: tl.tensor, biases: tl.tensor, input_scale: tl.tensor, weight_scales: tl.tensor,
    means: tl.tensor, variances: tl.tensor, gammas: tl.tensor, betas: tl.tensor, eps: tl.tensor,
    count: tl.tensor, per_channel: tl.constexpr, in_codes: tl.constexpr, limit: tl.constexpr,
    size: tl.constexpr,
) -> None:  # fmt: skip
    """What `rounded_bias` adds. Without `means` there is no fold."""
    index = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)
    valid = index < count
    step = tl.load(input_scale) * load(weight_scales + (index if per_channel else index * 0), valid)
    if means is None:
        bias = load(biases + index, valid)
    else:
        gain = tl.rsqrt(load(variances + index, valid) + eps)
        if gammas is not None:
            gain = gain * load(gammas + index, valid)
        bias = 0.0 - load(means + index, valid) * gain
        if betas is not None:
            bias = bias + load(betas + index, valid)
        if biases is not None:
            bias = load(biases + index, valid) * gain + bias
        if not in_codes:
            step = step * tl.abs(gain)
    steps = tl.div_rn(bias, step)
    change = tl.where(tl.abs(steps) < limit, _nearest_of_any(steps) * step - bias, 0.0)
    if means is not None:
        change = tl.where(gain == 0, 0.0, tl.div_rn(change, gain))
    store(changes + index, change, valid)


@triton.jit
def _nearest_of_any(x: tl.tensor) -> tl.tensor:
    """Half to even. From 2^23 on, every float is whole."""
    size = tl.abs(x)
    whole = tl.where(size < 8388608.0, (size + 8388608.0) - 8388608.0, size)
    return tl.where(x < 0, 0.0 - whole, whole)
