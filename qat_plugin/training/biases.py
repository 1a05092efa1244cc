"""Rounding a layer's bias in training, as its integer kernel will have it. On a GPU that is one launch."""

import torch
from torch import Tensor, nn

from qat_plugin.model.batchnorm import BIAS_LIMIT, Fold, eps_of, norm_affine, rounded_bias, statistics
from qat_plugin.numerics.fake_quant.gpu import availability
from qat_plugin.numerics.fake_quant.gpu.launch import launch

Scales = tuple[Tensor, Tensor]  # the input's and the weight's
_CHANNELS = 256  # for each program of the kernel


def round_bias(
    bias: Tensor | None, scales: Scales, norm: nn.Module | None, in_codes: bool, dtype: torch.dtype
) -> Tensor | None:
    """`norm` is folded in, with its gain `in_codes` or not, and `dtype` is the weight's."""
    call = bias, scales, norm, in_codes, dtype
    return _in_one_launch(*call) if _has_kernel(*call) else _in_torch(*call)


def _in_torch(
    bias: Tensor | None, scales: Scales, norm: nn.Module | None, in_codes: bool, dtype: torch.dtype
) -> Tensor | None:
    fold = None if norm is None else Fold(*norm_affine(norm), in_codes)
    return rounded_bias(bias, scales[0] * scales[1], fold, dtype)


def _in_one_launch(
    bias: Tensor | None, scales: Scales, norm: nn.Module | None, in_codes: bool, dtype: torch.dtype
) -> Tensor:
    first = next(it for it in (*statistics(norm), bias) if it is not None)
    change = torch.empty_like(first, dtype=first.dtype if norm is None else dtype)
    arguments = change, bias, *scales, *statistics(norm), _eps(norm), len(change)
    settings = scales[1].ndim > 0, in_codes, float(BIAS_LIMIT), _CHANNELS
    launch("qat_plugin.training.bias_kernel.bias_change", -(-len(change) // _CHANNELS), *arguments, *settings)
    return change if bias is None else bias + change


def _has_kernel(
    bias: Tensor | None, scales: Scales, norm: nn.Module | None, in_codes: bool, dtype: torch.dtype
) -> bool:
    if torch.compiler.is_compiling() or not availability.is_ordinary(scales[1]):  # a compiler fuses by itself
        return False
    vectors = [
        it for it in (*statistics(norm), bias, scales[1] if scales[1].ndim else None) if it is not None
    ]
    device, shape = scales[0].device, vectors[0].shape
    return (
        all(availability.is_ordinary(it) and it.is_contiguous() and it.shape == shape for it in vectors)
        and all(it.device == device for it in (*vectors, scales[1]))
        and all(it.dtype == torch.float32 for it in scales)
        and (len(shape), scales[0].ndim) == (1, 0)
        and dtype in availability.DTYPES
        and _eps(norm) is not None
        and availability.passes(
            _compare, device, "biases", dtype, norm is not None, bias is not None, in_codes
        )
    )


def _eps(norm: nn.Module | None) -> float | None:
    eps = 0 if norm is None else eps_of(norm)
    return None if eps is None else float(eps)


def _compare(
    device: torch.device, _: str, dtype: torch.dtype, folds: bool, biased: bool, in_codes: bool
) -> None:
    bias, mean, variance, gamma, beta, sizes = availability.noise((6, 300), device)
    gamma[0] = 0
    norm = nn.BatchNorm1d(300, device=device, dtype=dtype)
    for tensor, values in zip(statistics(norm), (mean, variance.exp(), gamma, beta), strict=True):
        assert tensor is not None
        tensor.copy_(values)
    scales = sizes[0].exp() / 100, (sizes[1] - 5).exp() if in_codes else (sizes * 6 - 8).exp()
    call = bias.to(dtype) if biased else None, scales, norm if folds else None, in_codes, dtype
    availability.expect("bias", _in_one_launch(*call), _in_torch(*call))
