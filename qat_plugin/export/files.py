"""Writing files so that a crash leaves the old one whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fsspec.core import url_to_fs


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    with _replacing(path) as (files, partial):
        files.pipe_file(partial, data)


def copy_atomically(local: os.PathLike[str], path: str | os.PathLike[str]) -> None:
    with _replacing(path) as (files, partial):
        files.put_file(os.fspath(local), partial)


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[tuple[Any, str]]:
    """Write beside `path` and then rename, on any file system that fsspec opens."""
    files, target = url_to_fs(os.fspath(path))
    files.makedirs(target.rpartition("/")[0], exist_ok=True)
    partial = f"{target}.{uuid.uuid4().hex}.partial"
    try:
        yield files, partial
        files.mv(partial, target)
    finally:
        if files.exists(partial):
            files.rm(partial)
