"""Quantization-aware training for PyTorch Lightning: one callback, and a real integer model."""

from qat_plugin import functional
from qat_plugin.config.qparams import EMA, MSE, Dynamic, Fixed, Learned, MinMax, Percentile
from qat_plugin.config.rules import Rule
from qat_plugin.config.schedule import Schedule
from qat_plugin.config.specs import QuantSpec, Scheme
from qat_plugin.deploy.convert import convert
from qat_plugin.deploy.saved import load_quantized, save_quantized
from qat_plugin.export.compressed_tensors import export_compressed_tensors
from qat_plugin.export.onnx.api import export_onnx
from qat_plugin.lightning.callback import QATCallback
from qat_plugin.lightning.checkpoints import load_checkpoint
from qat_plugin.model.layers.own_forward import register_layer
from qat_plugin.training.calibrate import calibrate
from qat_plugin.training.prepare import prepare
from qat_plugin.training.techniques.mixed_precision import suggest_rules

__all__ = [
    "EMA",
    "MSE",
    "Dynamic",
    "Fixed",
    "Learned",
    "MinMax",
    "Percentile",
    "QATCallback",
    "QuantSpec",
    "Rule",
    "Schedule",
    "Scheme",
    "calibrate",
    "convert",
    "export_compressed_tensors",
    "export_onnx",
    "functional",
    "load_checkpoint",
    "load_quantized",
    "prepare",
    "register_layer",
    "save_quantized",
    "suggest_rules",
]
