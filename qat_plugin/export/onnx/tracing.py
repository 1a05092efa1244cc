"""Running torch's exporter on a model, and saying where it stopped."""

import re
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qat_plugin.export.traced.copying import Call, tensors_in

_CONSTANTS = (bool, int, float, str, type(None))
_PACKAGE = Path(__file__).parents[2]
_TOOLS = re.compile(r"[\\/](torch|onnx|onnx_ir|onnxscript|sympy)[\\/]|^<")


def check_leaves(structure: Any, role: str) -> None:
    for path, leaf in pytree.tree_leaves_with_path(structure):
        if not isinstance(leaf, (Tensor, *_CONSTANTS)):
            raise TypeError(
                f"{role}{pytree.keystr(path)} is a {type(leaf).__name__}, which an ONNX graph cannot hold. "
                "Use tensors in tuples, lists and dicts, or declare a dataclass with "
                "torch.export.register_dataclass. For a language model, pass use_cache=False."
            )


def output_names(output: Any) -> list[str]:
    """A dict's keys name its tensors; others are `output`, or `output_0` and so on."""
    names = []
    for path, leaf in pytree.tree_leaves_with_path(output):
        if isinstance(leaf, Tensor):
            name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
            names.append(name if name[:1].isalpha() else f"output_{name}".rstrip("_"))
    return names


def trace(model: nn.Module, call: Call, names: list[str], dynamic_shapes: Any, opset: int) -> Any:
    """Return the exporter's `ONNXProgram`, with one output for each tensor that the model returns."""
    model.register_forward_hook(_flatten)
    # Without keywords, the exporter would take a last argument that is a dict for them.
    ends_in_dict = not call.kwargs and call.args and isinstance(call.args[-1], dict)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch's own, about its internals
            return torch.onnx.export(
                model,
                (*call.args, {}) if ends_in_dict else call.args,
                kwargs=call.kwargs,
                output_names=names,
                dynamic_shapes=dynamic_shapes,
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.errors.OnnxExporterError as error:
        causes = list(_causes(error))
        lines = [line for cause in causes for line in _lines(cause) if _is_users(line[0])]
        where = f" at {lines[-1][0]}, line {lines[-1][1]}: `{lines[-1][2]}`" if lines else ""
        reason = str(causes[-1]).strip().partition("\n")[0]
        raise RuntimeError(
            f"This {type(model).__name__} cannot be exported to ONNX{where}.\n"
            f"{type(causes[-1]).__name__}: {reason}\n"
            "Rewrite that code so that torch.export can trace it, or export a submodule that leaves it out."
        ) from error


def _flatten(module: nn.Module, args: Any, output: Any) -> tuple[Tensor, ...]:
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            # The graph returns tensors only. Asking for the value makes the trace valid for that value alone.
            leaf.node.pytype(leaf)
    return tuple(tensors_in(output))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _lines(error: BaseException) -> Iterator[tuple[str, int, str]]:
    """The source lines behind an error, outermost first. An op that ONNX lacks fails after tracing."""
    for summary, (frame, _) in zip(
        traceback.extract_tb(error.__traceback__), traceback.walk_tb(error.__traceback__), strict=False
    ):
        yield summary.filename, summary.lineno or 0, summary.line or ""
        if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
            for file, number, code in re.findall(
                r'File "(.+)", line (\d+).*\n\s*(.*)', node.stack_trace or ""
            ):
                yield file, int(number), code


def _is_users(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    ours = Path(file).is_relative_to(_PACKAGE)
    return not (standard or ours or _TOOLS.search(file))
