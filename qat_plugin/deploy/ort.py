"""The engine "onnxruntime": a converted model whose calls run as exported graphs.

Codes and scales stay the state. `convert` has no example input, so a module is exported when it is first
called, and its sessions are a cache, as other engines' packed weights are.
"""

import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from qat_plugin.config.rules import lineage
from qat_plugin.export.onnx.tracing import Call
from qat_plugin.export.traced.copying import Detour
from qat_plugin.extras import require
from qat_plugin.inference.integer_op import IntegerOp
from qat_plugin.model import tree
from qat_plugin.numerics import products
from qat_plugin.numerics.interception import is_transformed

ENGINE = "onnxruntime"
_NBITS_BLOCKS = (None, 16, 32, 64, 128, 256)
_exporting = threading.Lock()  # torch's exporter patches global state

Model = TypeVar("Model", bound=nn.Module)


def run_in_onnxruntime(model: Model) -> Model:
    """Reroute, in place, every module of a converted model that holds a quantized layer."""
    for package in ("onnxruntime", "onnxscript"):
        require(package, extra="onnx")
    modules, holders = tree.named_modules(model), {}
    for name, _, attached in tree.attachments(model):
        attached.engine = attached.engine and ENGINE
        for op in attached.ops_as(IntegerOp).values():
            op.__class__ = GraphOp
            holders.update(dict.fromkeys(lineage(name), op))
    for name, op in holders.items():
        if type(modules[name]).forward is not nn.Module.forward:
            tree.attach(modules[name])
            GraphForward(modules[name], op)
    return model


class GraphForward(Detour):
    """Runs the first graph that fits a call, and exports one if none does."""

    def __init__(self, module: nn.Module, op: IntegerOp) -> None:
        super().__init__(module)
        self.op = op  # its cache is dropped by copies, casts and loads, and so holds the sessions

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from qat_plugin.deploy.ort_session import Session

        if is_transformed():  # a trace would hold the session's results as constants
            return self.__wrapped__(*args, **kwargs)
        call, sessions = Call(args, kwargs).ordered_for(self.module), self.op.cache.setdefault(self, [])
        with _exporting:
            session = next((session for session in sessions if session.fits(call)), None)
            if session is None:
                sessions.append(session := Session(self.module, call))
        return session(call)


class GraphOp(IntegerOp):
    def kernel(self, layer: Any) -> tuple[str, bool]:
        """Name the op that onnxruntime's optimizer makes of this product."""
        product, weight = self.layout.product, self.scheme.weight
        if self.exchanges_codes and isinstance(product, products.Linear):
            return "onnxruntime QGemm", True
        if self.exchanges_codes and isinstance(product, products.Conv) and self.feeds_codes:
            return "onnxruntime QLinearConv", True
        if weight is None:
            return "onnxruntime float", False
        fits = not weight.codes.is_float and weight.codes.bits <= 8 and weight.block_size in _NBITS_BLOCKS
        if isinstance(product, products.Linear) and fits:
            return "onnxruntime MatMulNBits", False
        return "onnxruntime float from packed weights", False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every Trainer call moves the model, and only a cast makes its graphs stale."""
        kept = (
            dict(self.cache)
            if fn(torch.empty(0, dtype=torch.float32, device="cpu")).dtype == torch.float32
            else {}
        )
        super()._apply(fn, recurse).cache.update(kept)
        return self

    def extra_repr(self) -> str:
        return f"engine={ENGINE}"
