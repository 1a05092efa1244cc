"""Writing files so that a crash leaves the old one whole."""

import os
import uuid

from fsspec.core import url_to_fs


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside `path` and then rename, on any file system that fsspec opens."""
    files, target = url_to_fs(os.fspath(path))
    files.makedirs(target.rpartition("/")[0], exist_ok=True)
    partial = f"{target}.{uuid.uuid4().hex}.partial"
    try:
        files.pipe_file(partial, data)
        files.mv(partial, target)
    finally:
        if files.exists(partial):
            files.rm(partial)
