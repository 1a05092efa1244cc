"""Methods of Hugging Face models that need float weights, and would go wrong silently without them."""

from functools import partial
from typing import Any, NoReturn

from torch import nn

from qat_plugin.model import tree
from qat_plugin.model.layers.lora import Lora

_SAVE = (
    "Use export_compressed_tensors(model, directory) for a folder that from_pretrained loads, or "
    "save_quantized(model, directory) for load_quantized."
)
_FIXES = {
    "save_pretrained": _SAVE,
    "push_to_hub": _SAVE,
    "resize_token_embeddings": "Resize the float model, before prepare or fit.",
    **dict.fromkeys(
        ("merge_and_unload", "merge_adapter", "unload"),
        "Do it before convert. export_compressed_tensors writes a model with its LoRA adapters merged.",
    ),
}
_FIXES_ONCE_MERGED = dict.fromkeys(
    ("disable_adapter", "disable_adapter_layers", "set_adapter"),
    "Its adapters are merged into the codes; choose among them before convert.",
)


def refuse_float_methods(model: nn.Module) -> None:
    for module in model.modules():
        if not any(hasattr(type(module), name) for name in ("save_pretrained", "merge_and_unload")):
            continue
        layers = [layer for _, layer, _ in tree.weight_ops(module)]
        merged = _FIXES_ONCE_MERGED if any(isinstance(layer, Lora) for layer in layers) else {}
        for name, fix in (_FIXES | merged).items():
            if layers and hasattr(type(module), name):
                vars(module)[name] = partial(_refuse, name, fix)


def _refuse(name: str, fix: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(f"{name} needs float weights, and a converted model has none. {fix}")
