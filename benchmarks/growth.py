"""How time and memory grow with a model's size, and what the import costs.

python -m benchmarks.growth
"""

import ctypes
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from qat_plugin import calibrate, convert, prepare, save_quantized

IMPORT = "import time, lightning; t = time.perf_counter(); import qat_plugin; print(time.perf_counter() - t)"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.norm(self.conv(x))).relu()


def memory(field: str) -> int:
    """A figure of this process's memory in bytes, from Linux."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(layers: int, width: int) -> tuple[dict[str, float], float]:
    """Return each stage's seconds, and the peak memory of converting as a share of the float model's."""
    model, seconds = nn.Sequential(*(Block(width) for _ in range(layers))).eval(), {}

    def timed(stage: str, run: Callable[[], object]) -> object:
        start = time.perf_counter()
        result = run()
        seconds[stage] = time.perf_counter() - start
        return result

    timed("prepare", lambda: prepare(model))
    timed("plan", lambda: calibrate(model, [torch.randn(1, width, 2, 2)]))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = memory("VmRSS")
    integer = timed("convert", lambda: convert(model))
    share = (memory("VmHWM") - before) / sum(parameter.nbytes for parameter in model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        timed("save", lambda: save_quantized(integer, folder))
    return seconds, share


def main() -> None:
    measure(4, 8)
    for title, small, large in (("layers", (50, 16), (500, 16)), ("parameters", (20, 256), (20, 810))):
        (before, _), (after, share) = (
            min((measure(*size) for _ in range(3)), key=lambda run: sum(run[0].values()))
            for size in (small, large)
        )
        growth = ", ".join(
            f"{stage} {after[stage] / before[stage]:.1f} ({after[stage]:.2f} s)" for stage in before
        )
        print(f"Time at ten times the {title}: {growth}")
    print(f"Converting {large[0]} layers of width {large[1]} took {share:.2f} of their float memory on top")
    seconds = float(subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, check=True).stdout)
    print(f"import qat_plugin after Lightning: {seconds:.2f} s")


if __name__ == "__main__":
    main()
