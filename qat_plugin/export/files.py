"""Writing files so that a crash leaves the old ones whole, on any file system that fsspec opens."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fsspec.core import url_to_fs

DESCRIPTION, TENSORS = "model.json", "model.safetensors"  # the two files of a saved model


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    write_together({os.fspath(path): data})


def write_together(contents: Mapping[str, bytes | Path]) -> None:
    """Write files, or copy local ones, into one folder. The last is the one that readers open first.

    All are written under other names and then renamed. Between those renames the last one is missing, unless
    it is unchanged: a reader would else take the old one with the new others, and notice nothing.
    """
    files = url_to_fs(next(iter(contents)))[0]
    targets = {url_to_fs(path)[1]: content for path, content in contents.items()}
    *others, last = partials = {target: f"{target}.{uuid.uuid4().hex}.partial" for target in targets}
    files.makedirs(last.rpartition("/")[0], exist_ok=True)
    complete = False
    try:
        for target, content in targets.items():
            if isinstance(content, Path):
                files.put_file(os.fspath(content), partials[target])
            else:
                files.pipe_file(partials[target], content)
        if others and files.isfile(last) and files.cat_file(last) != files.cat_file(partials[last]):
            complete = True  # the new files are now all that there is
            files.rm_file(last)
        for target, partial in partials.items():
            files.mv(partial, target)
    except BaseException:
        for partial in () if complete else partials.values():
            with suppress(OSError):
                files.rm_file(partial)
        raise


def check_writable(directory: str | os.PathLike[str]) -> None:
    """Raise whatever writing a small file there raises. Permissions alone do not tell."""
    files, root = url_to_fs(os.fspath(directory))
    existed, name = files.exists(root), f"{uuid.uuid4().hex}.partial"
    try:
        write_atomically(os.path.join(directory, name), bytes(4096))
        files.rm_file(f"{root}/{name}")
    finally:
        if not existed and "file" in files.protocol:
            with suppress(OSError):
                files.rmdir(root)
