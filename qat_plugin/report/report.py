"""What became of each layer."""

import dataclasses
import json
import os
from dataclasses import dataclass

from torch import nn

from qat_plugin.export.files import write_atomically
from qat_plugin.report.errors import read_errors
from qat_plugin.report.plan import Coverage, coverage, describe_format, describe_input
from qat_plugin.report.text import table
from qat_plugin.training import tree
from qat_plugin.training.ranges import Ranges

VERSION = 1


@dataclass(frozen=True)
class LayerReport:
    name: str
    weight: str
    input: str
    kernel: str
    integer: bool
    bytes: int
    weight_sqnr_db: float | None
    input_sqnr_db: float | None
    input_clipped: float | None


@dataclass(frozen=True)
class Report:
    engine: str
    layers: tuple[LayerReport, ...]
    coverage: Coverage

    def __str__(self) -> str:
        header = ["Layer", "Weight", "Input", "Kernel", "Bytes", "Weight dB", "Input dB", "Clipped"]
        rows = [
            [
                *(layer.name or "(model)", layer.weight, layer.input, layer.kernel, f"{layer.bytes:,}"),
                *("" if db is None else f"{db:.1f}" for db in (layer.weight_sqnr_db, layer.input_sqnr_db)),
                "" if layer.input_clipped is None else f"{layer.input_clipped:.2%}",
            ]
            for layer in self.layers
        ]
        return f"Integer model on the engine {self.engine}\n{table(header, rows)}\n{self.coverage}"

    def save(self, directory: str | os.PathLike[str]) -> None:
        data = json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=1)
        write_atomically(os.path.join(directory, "report.json"), data.encode())


def make_report(prepared: nn.Module, converted: nn.Module) -> Report:
    errors = read_errors(Ranges(prepared).quantizers)
    layers = []
    for (name, _, unit), (_, layer, integer) in zip(tree.units(prepared), tree.units(converted), strict=True):
        weight, input = errors.get(unit.weight_quantizer), unit.input and errors.get(unit.input.quantizer)
        layers.append(
            LayerReport(
                name,
                describe_format(unit.weight_quantizer),
                describe_input(unit),
                *integer.kernel(layer),
                bytes=sum(buffer.nbytes for buffer in integer.buffers()),
                weight_sqnr_db=weight.sqnr_db if weight else None,
                input_sqnr_db=input.sqnr_db if input else None,
                input_clipped=input.clipped if input else None,
            )
        )
    return Report(tree.attach(converted).engine or "", tuple(layers), coverage(prepared))
