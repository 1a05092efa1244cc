"""Imports of optional packages."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs the package {error.name!r}. From qat_plugin's source folder, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error
