"""What sharding does to parameters. FSDP2 swaps them for each forward, and may cast them."""

from typing import Any

import torch
from torch import Tensor, nn


def reshard(model: nn.Module) -> None:
    """Put back the parameters that the optimizer holds. A forward without backward leaves gathered ones."""
    for module in _sharded(model):
        module.reshard()


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor that FSDP has sharded. Every rank must call this together."""
    mesh = getattr(tensor, "device_mesh", None)
    return tensor if mesh is None else tensor.to(mesh.device_type).full_tensor()  # type: ignore[attr-defined]


def uses_fsdp2(model: nn.Module) -> bool:
    return bool(_sharded(model))


def refuse_unsupported(model: nn.Module) -> None:
    for name, module in model.named_modules():
        # Tensor parallelism shows in the hooks that it puts on the layers that it splits.
        origins = (getattr(hook, "__module__", None) or "" for hook in module._forward_hooks.values())
        if any(origin.startswith("torch.distributed.tensor") for origin in origins):
            raise ValueError(
                f"qat_plugin cannot work with tensor parallelism, which splits {name!r}. Set "
                "ModelParallelStrategy's tensor_parallel_size=1, and shard with fully_shard (FSDP2)."
            )
        weights = module._parameters.values()
        if any(hasattr(it, "_fsdp_flattened") or hasattr(it, "ds_id") for it in weights):
            raise ValueError(
                f"FSDP1 or DeepSpeed has flattened the weights of {name or 'the model'!r}, so their scales "
                "cannot be kept right. Use DDP, or fully_shard (FSDP2)."
            )


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def param_dtypes(model: nn.Module) -> dict[nn.Module | None, torch.dtype | None]:
    """What `MixedPrecisionPolicy` casts each sharded module's parameters to, if anything."""
    casts: dict[nn.Module | None, torch.dtype | None] = {}
    for module in _sharded(model):  # outer ones first, so that the innermost policy holds
        casts |= dict.fromkeys(module.modules(), module._get_fsdp_state()._mp_policy.param_dtype)
    return casts


def _sharded(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]
