"""What FSDP2 does to parameters: it swaps them for each forward, and may cast them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat_plugin.model import tree

_DTYPES = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)}


def reshard(model: nn.Module) -> None:
    """Put back the parameters that the optimizer holds. A forward without backward leaves gathered ones."""
    for module in _sharded(model):
        module.reshard()


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def note_param_dtypes(model: nn.Module) -> None:
    """Tell each weight op what `MixedPrecisionPolicy` casts its weight and its BatchNorm to, if anything."""
    casts: dict[nn.Module | None, torch.dtype | None] = {}
    for module in _sharded(model):  # outer ones first, so that the innermost policy holds
        casts |= dict.fromkeys(module.modules(), module._get_fsdp_state()._mp_policy.param_dtype)
    for _, layer, op in tree.weight_ops(model):
        # An adapter's base layer is the one that holds the weight.
        owners = {"weight": getattr(layer, "base_layer", layer), "norm": op.norm}
        op.param_dtypes = {key: dtype for key, owner in owners.items() if (dtype := casts.get(owner))}


def dtypes_to_data(dtypes: Mapping[str, torch.dtype]) -> dict[str, dict[str, str]]:
    return {"param_dtypes": {key: str(dtype) for key, dtype in dtypes.items()}} if dtypes else {}


def dtypes_from_data(entry: dict[str, Any]) -> dict[str, torch.dtype]:
    return {key: _DTYPES[name] for key, name in entry.get("param_dtypes", {}).items()}


def _sharded(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]
