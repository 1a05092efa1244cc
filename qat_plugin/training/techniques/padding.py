"""Reading from a call's arguments which tokens of its output are padding.

Each result broadcasts to the output. It is all true unless that is [batch, tokens, features] or
[tokens, batch, features], and an argument fits it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from qat_plugin.model.calls import Call

_IGNORED_LABEL = -100


def real_tokens(module: nn.Module, call: Call, output: Tensor) -> Tensor:
    """By transformers' attention masks, which mark the real tokens, or torch's, which mark the padding."""
    arguments = _arguments(module, call)
    # The input's mask says nothing of a decoder's output, even where their lengths agree.
    decodes = any(map(_is_decoder, module.modules()))
    for name in ["decoder_attention_mask"] if decodes else ["attention_mask"]:
        if isinstance(mask := arguments.get(name), Tensor) and mask.numel():
            return _fitted(
                (mask > 0) | (mask == mask.amax()), module, output
            )  # an additive one keeps its zeros
    for name in ["tgt_key_padding_mask"] if decodes else ["src_key_padding_mask", "key_padding_mask"]:
        if isinstance(mask := arguments.get(name), Tensor):
            return _fitted(mask == 0, module, output)
    return _fitted(None, module, output)


def labelled_tokens(module: nn.Module, call: Call, output: Tensor) -> Tensor:
    labels = _arguments(module, call).get("labels")
    return _fitted(labels != _IGNORED_LABEL if isinstance(labels, Tensor) else None, module, output)


def _arguments(module: nn.Module, call: Call) -> dict[str, Any]:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _is_decoder(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    return isinstance(module, nn.TransformerDecoderLayer) or getattr(config, "is_encoder_decoder", False)


def _fitted(mask: Tensor | None, module: nn.Module, output: Tensor) -> Tensor:
    """`mask` is [batch, tokens]."""
    if mask is not None and mask.ndim == 2 and output.ndim == 3:
        tokens_first = any(getattr(it, "batch_first", True) is False for it in module.modules())
        fits = [it for it in ((mask, mask.T) if tokens_first else (mask,)) if it.shape == output.shape[:2]]
        if len(fits) == 1:  # a square one could lie either way
            return fits[0][..., None].to(output.device)
    return output.new_ones((), dtype=torch.bool)
