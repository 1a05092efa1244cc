"""Copying a model with integer parts in place of its float ones. The original is not changed."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from qat_plugin.config.rules import lineage
from qat_plugin.config.specs import QuantSpec
from qat_plugin.inference import scope
from qat_plugin.inference.modules import FoldedNorm, IntegerLayer, OutputQuantizer
from qat_plugin.inference.unit import IntegerUnit
from qat_plugin.training import tree
from qat_plugin.training.layers import kind_of
from qat_plugin.training.layers.attention import avoid_fused_paths
from qat_plugin.training.layers.base import float_class, layer_class

# Hooks that compute a tensor from others before each forward, and the suffixes of those others.
_WEIGHT_HOOKS = (prune.BasePruningMethod, WeightNorm, SpectralNorm)
_SOURCE_SUFFIXES = ("", "_orig", "_mask", "_g", "_v", "_u")
_HOOK_TABLES = [key for key, value in vars(nn.Module()).items() if "hooks" in key and isinstance(value, dict)]


@dataclass
class Parts:
    """A converted model's own modules and tensors, by the name of the module that each belongs to."""

    engine: str
    units: dict[str, dict[str, IntegerUnit]] = field(default_factory=dict)
    norms: dict[str, FoldedNorm] = field(default_factory=dict)
    outputs: dict[str, tuple[QuantSpec, Tensor]] = field(default_factory=dict)
    float_reasons: dict[str, str] = field(default_factory=dict)


def assemble(model: nn.Module, parts: Parts) -> nn.Module:
    """Return a CPU copy of `model` in eval mode that holds `parts`, and no copy of the weights they replace."""
    with torch.inference_mode(False), torch.no_grad():
        result = _copy(model, parts)
    modules = tree.named_modules(result)
    tree.attach(result).engine = parts.engine
    for name, units in parts.units.items():
        attached = tree.attach(modules[name])
        attached.units, attached.engine = units, parts.engine
        for key, unit in units.items():
            modules[name].add_module(child_name(key), unit)
    for name, reason in parts.float_reasons.items():
        tree.attach(modules[name]).float_reason = reason
    for name, (spec, qparams) in parts.outputs.items():
        hook = tree.attach(modules[name]).output = OutputQuantizer(spec, parts.engine)
        modules[name].register_buffer(OutputQuantizer.BUFFER, qparams)
        modules[name].register_forward_hook(hook)
    integer = [
        name for name, units in parts.units.items() if any(unit.exchanges_codes for unit in units.values())
    ]
    for outer in {outer for name in (*integer, *parts.outputs) for outer in lineage(name) if outer != name}:
        scope.enclose(modules[outer])
    avoid_fused_paths(modules[outer] for name in parts.units for outer in lineage(name))
    return result.eval().requires_grad_(False)


def child_name(key: str) -> str:
    return "integer" if key == "weight" else f"integer_{key}"


def refresh_weights(layer: nn.Module) -> None:
    """Bring a pruned or normalized weight up to date with the optimizer's last step."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(layer, ())


def _copy(model: nn.Module, parts: Parts) -> nn.Module:
    """Deep-copy with a memo that already holds a stand-in for whatever must not, or cannot, be copied."""
    modules = tree.named_modules(model)
    memo: dict[int, Any] = {id(modules[name]): norm for name, norm in parts.norms.items()}
    states: dict[nn.Module, dict[str, Any]] = {}
    for name, module in modules.items():
        if name in parts.units:
            memo[id(module)] = object.__new__(
                layer_class((IntegerLayer, kind_of(module)), float_class(module))
            )
            states[module] = _layer_state(module, parts.units[name])
        elif type(module).__module__.startswith("torch.distributed.fsdp"):  # these refuse deepcopy
            memo[id(module)] = object.__new__(float_class(module))
            states[module] = {k: v for k, v in module.__getstate__().items() if "composable_api" not in k}
    pending, reached = [model], set()
    while pending:
        if (module := pending.pop()) is not None and module not in reached:
            reached.add(module)
            _seed(memo, state := states.get(module, vars(module)))
            pending.extend(state["_modules"].values())
    for name, module in reversed(list(model.named_modules())):
        if (inner := modules[tree.plain_name(name)]) is not module:  # a compile or checkpoint wrapper
            memo[id(module)] = copy.deepcopy(inner, memo)
    result = copy.deepcopy(model, memo)
    for module, state in states.items():
        vars(memo[id(module)]).update(copy.deepcopy(state, memo))
    for name, norm in parts.norms.items():
        norm._modules.update(copy.deepcopy(modules[name]._modules, memo))
        vars(norm).update(
            {
                key: copy.deepcopy(getattr(modules[name], key), memo)
                for key in _HOOK_TABLES
                if "forward" in key
            }
        )
    for module in result.modules():
        _sweep(module)
    return result


def _layer_state(layer: Any, units: Mapping[str, IntegerUnit]) -> dict[str, Any]:
    """A layer's attributes without its quantized weights, and with whatever it derives as plain Parameters."""
    hooks = {key: hook for key, hook in layer._forward_pre_hooks.items() if isinstance(hook, _WEIGHT_HOOKS)}
    derived = {getattr(hook, "_tensor_name", None) or hook.name for hook in hooks.values()}  # type: ignore[union-attr]
    derived |= set(layer._modules.get("parametrizations") or ())
    packed = {unit.slot.weight for unit in units.values() if unit.packed is not None}
    dropped = (
        packed | {name + suffix for name in derived for suffix in _SOURCE_SUFFIXES} | {"parametrizations"}
    )
    state = {key: value for key, value in vars(layer).items() if key not in dropped}
    for table in ("_parameters", "_buffers", "_modules"):
        state[table] = {key: value for key, value in state[table].items() if key not in dropped}
    state["_parameters"].update(
        {name: nn.Parameter(getattr(layer, name).detach()) for name in derived - packed}
    )
    for table in ("_forward_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks"):
        keep = {
            k: hook for k, hook in state[table].items() if k not in hooks and table == "_forward_pre_hooks"
        }
        state[table] = type(state[table])(keep)
    return kind_of(layer).deployed_state(layer, state)  # type: ignore[union-attr]


class _Dropped:
    """Stands in a copy for something of training's, until `_sweep` removes it."""


def _seed(memo: dict[int, Any], state: Mapping[str, Any]) -> None:
    for value in (*state.values(), *state["_parameters"].values(), *state["_buffers"].values()):
        if isinstance(value, Tensor) and id(value) not in memo and not nn.parameter.is_lazy(value):
            plain = tree.whole(value).detach().to("cpu", copy=True)
            memo[id(value)] = nn.Parameter(plain, False) if isinstance(value, nn.Parameter) else plain
        elif isinstance(value, tree.Attachment):
            memo[id(value)] = _Dropped
    for hook in (hook for table in _HOOK_TABLES for hook in state[table].values()):
        if _serves_training(hook):
            memo[id(hook)] = _Dropped


def _serves_training(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)
    return getattr(function, "__module__", "").startswith(("qat_plugin.training", "torch.distributed.fsdp"))


def _sweep(module: nn.Module) -> None:
    state = vars(module)
    for table in _HOOK_TABLES:
        for key in [key for key, hook in state[table].items() if hook is _Dropped]:
            del state[table][key]
    # Lightning puts compiled methods on the instance, and they would go on calling the original model.
    for key in [k for k, v in state.items() if v is _Dropped or hasattr(v, "_torchdynamo_orig_callable")]:
        del state[key]
    if state.get("_compiler_ctx") is not None:
        state["_compiler_ctx"] = None
