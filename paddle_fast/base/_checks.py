"""Argument checks whose errors name the value and the rule."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Sized
from typing import Any, TypeVar

import numpy as np

from ._dtypes import from_paddle

_T = TypeVar("_T")

# The built-in types come first, since a check against an abstract class is much slower.
_INTEGERS, _REALS = (int, numbers.Integral), (float, int, numbers.Real)


def integer(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if int(value) < low or (high is not None and int(value) > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} is {value}; it must be {bounds}")
    return int(value)


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, _REALS):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def positive(name: str, value: object) -> float:
    if (number := real(name, value)) <= 0:
        raise ValueError(f"{name} is {value}; it must be above 0")
    return number


def divisor(name: str, value: int, whole_name: str, whole: int) -> int:
    if whole % value:
        raise ValueError(f"{name} is {value}; it must divide {whole_name}, {whole}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; it must be a string")
    try:
        value.encode()
    except UnicodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from None
    return value


def switch(name: str, value: object) -> bool:
    """Checks a flag that may also be given as 0 or 1."""
    return bool(choice(name, value, [False, True]))


def choice(name: str, value: _T, choices: Collection[object]) -> _T:
    if value not in list(choices):
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
    return value


def _on_host(value: Any) -> Any:
    """Downloads a Paddle tensor, whose own conversions may not wait for its device."""
    if not hasattr(value, "place"):
        return value
    from ._devices import download  # Nothing else here needs Paddle.

    return download(value)


def plain(value: Any) -> Any:
    """Converts arrays and tensors, at any depth of nesting, into Python's numbers and lists."""
    if hasattr(value, "tolist"):
        return _on_host(value).tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def sequence(name: str, value: object) -> list[Any]:
    """Converts a list, tuple, array or tensor into a list."""
    listed = plain(value) if hasattr(value, "tolist") else value
    if not isinstance(listed, list | tuple):
        raise TypeError(f"{name} is {value!r}; it must be a list")
    return list(listed)


def one_for_each(name: str, values: Sized, count: int, things: str = "inputs") -> None:
    if len(values) != count:
        raise ValueError(
            f"{name} has {len(values)} entries; it needs one for each of {count} {things}"
        )


def array(name: str, value: object) -> np.ndarray:
    """Converts a tensor, an array or nested lists into an array."""
    if hasattr(value, "place"):
        return from_paddle(_on_host(value))
    if hasattr(value, "numpy"):
        return from_paddle(value.numpy())
    try:
        return np.asarray([*map(_on_host, value)] if isinstance(value, list | tuple) else value)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length; pad them") from None


def token_ids(name: str, value: object, vocabulary: int, pad_id: int | None = None) -> list[int]:
    """Checks that each id is in the vocabulary or is `pad_id`, which may lie outside it."""
    ids = sequence(name, value)
    if all(type(token) is int and 0 <= token < vocabulary for token in ids):
        return ids  # This check is ten times as fast as the one below, which names each id.

    def checked(i: int, token: object) -> int:
        low, high = (
            (pad_id, pad_id) if pad_id is not None and token == pad_id else (0, vocabulary - 1)
        )
        return integer(f"{name}[{i}]", token, low, high)

    return [checked(i, token) for i, token in enumerate(ids)]
