"""Truth values and numbers as options. Python alone takes the text "false" for true, and True for 1."""

import math
from numbers import Number
from typing import Any


def as_flag(key: str, value: object) -> bool:
    """Return `value` as a bool. It may also be 0, 1, `None`, or a scalar of NumPy or torch."""
    plain = _plain(value)
    if plain is not None and not (isinstance(plain, Number) and plain in (0, 1)):
        raise TypeError(f"{key} is {value!r}; give True or False.")
    return bool(plain)


def check_flags(**flags: object) -> None:
    for key, value in flags.items():
        as_flag(key, value)


def as_number(key: str, value: object, example: float) -> Any:
    """Return `value` as a Python number. It may also be a scalar of NumPy or torch."""
    plain = _plain(value)
    if isinstance(plain, bool) or not isinstance(plain, Number):
        raise TypeError(f"{key} is {value!r}; give a number, such as {example}.")
    return plain


def _plain(value: Any) -> object:
    return value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1 else value
