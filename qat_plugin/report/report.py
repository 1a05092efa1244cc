"""What became of each layer, and where accuracy went. All of it is plain data."""

import dataclasses
import json
import os
from dataclasses import dataclass

from qat_plugin.export.files import write_atomically
from qat_plugin.report import page
from qat_plugin.report.history import Curve
from qat_plugin.report.plan import Coverage
from qat_plugin.report.text import table

VERSION = 1


@dataclass(frozen=True)
class TensorReport:
    format: str
    sqnr_db: float | None
    clipped: float | None
    histogram: tuple[int, ...]
    ranges: Curve

    def cells(self) -> list[str]:
        measured = ["", ""] if self.sqnr_db is None else [f"{self.sqnr_db:.1f} dB", f"{self.clipped:.2%}"]
        return [self.format, *measured]


@dataclass(frozen=True)
class LayerReport:
    name: str
    kernel: str
    integer: bool
    bytes: int
    weight: TensorReport
    input: TensorReport


@dataclass(frozen=True)
class Culprit:
    name: str
    share: float  # of the output's squared error, which goes when this layer alone is left float
    rule: str


@dataclass(frozen=True)
class Agreement:
    sqnr_db: float
    top1: float | None  # where outputs look like class scores
    predictions: int

    def __str__(self) -> str:
        top1 = "" if self.top1 is None else f", same top-1 in {self.top1:.1%} of {self.predictions:,}"
        return f"{self.sqnr_db:.1f} dB{top1}"


@dataclass(frozen=True, repr=False)
class Report:
    engine: str
    bytes: int
    float_bytes: int
    culprits: tuple[Culprit, ...]
    batch_shapes: tuple[tuple[int, ...], ...]  # of the first input of each call that was replayed
    fake_quant_against_float: Agreement | None
    integer_against_fake_quant: Agreement | None
    layers: tuple[LayerReport, ...]
    outputs: dict[str, TensorReport]  # by module
    phases: dict[str, tuple[int, int]]  # the first and the last step of each
    coverage: Coverage
    not_measured: tuple[str, ...]

    def __repr__(self) -> str:
        culprits = [[it.name or "(model)", f"{it.share:.0%}", it.rule] for it in self.culprits]
        layers = [
            [it.name or "(model)", *it.weight.cells(), *it.input.cells(), f"{it.bytes:,}", it.kernel]
            for it in self.layers
        ]
        outputs = [[name or "(model)", *it.cells()] for name, it in self.outputs.items()]
        measures = ["SQNR", "Clipped"]
        sections = [
            culprits and table(["Hurts most", "Share of output error", "Put first in rules"], culprits),
            "\n".join(f"{label}: {text}" for label, text in self.summary()),
            table(["Layer", "Weight", *measures, "Input", *measures, "Bytes", "Kernel"], layers),
            outputs and table(["Output of", "Format", *measures], outputs),
            str(self.coverage),
        ]
        return "\n\n".join(str(section) for section in sections if section)

    def summary(self) -> list[tuple[str, str]]:
        shapes = " and ".join(str(list(shape)) for shape in self.batch_shapes)
        integers = f"{sum(layer.integer for layer in self.layers)} of {len(self.layers)}"
        lines = [
            ("Engine", f"{self.engine}, with integer kernels for {integers} quantized layers"),
            ("Size", f"{self.bytes:,} bytes, from {self.float_bytes:,} in float"),
            ("Fake-quant against float", self.fake_quant_against_float),
            ("Integer against fake-quant", self.integer_against_fake_quant),
            ("Measured on", shapes and f"one training batch, as an input of shape {shapes}"),
            *(("Not measured", gap) for gap in self.not_measured),
        ]
        return [(label, str(text)) for label, text in lines if text]

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write report.json and report.html."""
        data = json.dumps({"version": VERSION, **dataclasses.asdict(self)})
        write_atomically(os.path.join(directory, "report.json"), data.encode())
        write_atomically(os.path.join(directory, "report.html"), page.document(self).encode())
