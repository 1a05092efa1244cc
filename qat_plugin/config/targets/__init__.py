"""The places that a model can ship to. The user's `engine` names one row of `TARGETS`."""

import dataclasses
from functools import partial

from qat_plugin.config.kv_cache import KV_CACHES
from qat_plugin.config.targets.base import BYTES, TARGETS, Allowed, Placement, Target
from qat_plugin.config.targets.executorch import executorch
from qat_plugin.config.targets.llama_cpp import llama_cpp
from qat_plugin.config.targets.tensorrt import tensorrt
from qat_plugin.config.targets.vllm import vllm
from qat_plugin.config.values import check_flags
from qat_plugin.numerics.formats import FORMATS
from qat_plugin.numerics.scales import SCALE_FORMATS

_ORT = Allowed(
    FORMATS.keys() - {"float4e2m1", "float6e2m3", "float6e3m2"}, {*SCALE_FORMATS} - {"e8m0", "e8m0-even"}
)
_in_torch = partial(Target, kv_caches=KV_CACHES)
_CONVS = Placement(convs_write_codes=True, int8_only=True)
_GRAPH = _CONVS._replace(quantizes_model_outputs=True, quantizes_forks=True)

TARGETS |= {
    target.engine: target
    for target in (
        _in_torch("auto", bounds_pairs=True, placement=Placement(tabulates=True)),
        _in_torch("x86", "x86", None, BYTES, BYTES, bounds_pairs=True, placement=_CONVS),
        _in_torch("fbgemm", "fbgemm", None, BYTES, BYTES, bounds_pairs=True, placement=_CONVS),
        _in_torch("onednn", "onednn", None, BYTES, BYTES, bounds_pairs=True),
        _in_torch("qnnpack", "qnnpack", None, BYTES, BYTES, placement=_CONVS),
        Target("onnxruntime", "reference", "ort", _ORT, _ORT, bounds_pairs=True, placement=_GRAPH),
        tensorrt(),
        executorch(),
        llama_cpp(),
        vllm(),
        _in_torch("reference", "reference"),
    )
}


def target_of(engine: str, *, full_range_weights: bool = False) -> Target:
    if not isinstance(engine, str) or engine.lower() not in TARGETS:
        raise ValueError(f"Unknown engine {engine!r}; use one of {', '.join(TARGETS)}.")
    check_flags(full_range_weights=full_range_weights)
    target = TARGETS[engine.lower()]
    return dataclasses.replace(target, bounds_pairs=False) if full_range_weights else target
