"""Keeping the model that an earlier fit saved, as Lightning keeps its checkpoints."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch

from qat_plugin.deploy.saved import checksum_of
from qat_plugin.export.files import DESCRIPTION, TENSORS, copy_files
from qat_plugin.export.paths import AnyPath, locate

_SAVED = (f"{DESCRIPTION}*", TENSORS, "report.json", "report.html")


def unused_version(directory: str) -> str:
    """The first of `directory`, `<directory>-v1`, `<directory>-v2` and so on that holds no model."""
    names = (f"{directory}-v{version}" if version else directory for version in itertools.count())
    return next(name for name in names if not _holds_model(name))


@contextmanager
def keeping_earlier(directory: AnyPath) -> Iterator[None]:
    """If the block saves another model over the one in `directory`, that goes on in its `earlier-v<N>`.

    A folder that the user named must hold the newest model, since their next line loads from it.
    """
    if not _holds_model(directory):
        yield
        return
    files, root = locate(directory)
    names = [path.rpartition("/")[2] for path in files.ls(root, detail=False)]
    names = [name for name in names if any(fnmatch(name, pattern) for pattern in _SAVED)]
    folders = (f"earlier-v{version}" for version in itertools.count(1))
    kept = next(folder for folder in folders if not files.exists(f"{root}/{folder}"))
    copy_files(directory, names, kept)
    yield
    with suppress(OSError, ValueError, KeyError):  # a damaged model is kept too
        if checksum_of(os.path.join(directory, kept)) == checksum_of(directory):
            for name in names:
                files.rm_file(f"{root}/{kept}/{name}")
            files.rmdir(f"{root}/{kept}")


def _holds_model(directory: AnyPath) -> bool:
    files, root = locate(directory)
    return files.isfile(f"{root}/{TENSORS}")
