"""Building C kernels for this CPU on first use, which takes under a second."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

_FLAGS = "-O3 -march=native -fopenmp -ffp-contract=off -fno-trapping-math -shared -fPIC"
_TYPES = {"p": ctypes.c_void_p, "n": ctypes.c_int64, "f": ctypes.c_float, "i": ctypes.c_int}
_SIGNATURES = {
    "tensor_forward": "pppppnfffi",
    "tensor_backward": "pppni",
    "tensor_decode": "ppnffi",
    "rows_forward": "ppppnnffi",
    "rows_min_max": "ppppnnfffi",
    "rows_backward": "pppppppnniffi",
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """The kernels of training."""
    return build(Path(__file__).with_name("fused.c"), _SIGNATURES)


def build(source: Path, signatures: Mapping[str, str]) -> ctypes.CDLL | None:
    """The kernels, or None without a C compiler that has OpenMP. `CC` names the compiler, as for make."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = os.path.join(folder, f"{source.stem}.so")
        command = [*os.environ.get("CC", "cc").split(), *_FLAGS.split(), str(source), "-o", built]
        try:
            subprocess.run(command, check=True, capture_output=True)
            kernels = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            return None
    for name, signature in signatures.items():
        function = getattr(kernels, name)
        function.argtypes, function.restype = [_TYPES[letter] for letter in signature], None
    return kernels
