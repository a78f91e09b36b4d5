"""The text format of descriptions and requests (docs/formats.md)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

_T = TypeVar("_T")

# A field of one of these types is written into the request's text. Any other is an input.
_WRITTEN_OUT = (int, float, str, tuple, list, np.generic)


def _text(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return ",".join(map(_text, value))
    return str(int(value) if isinstance(value, bool) else value)


def record(kind: str, fields: Mapping[str, object]) -> str:
    """One line. A field that is None is left out."""
    pairs = [f"{key}={_text(value)}" for key, value in fields.items() if value is not None]
    return " ".join([kind, *pairs])


def read_records(text: str) -> list[tuple[str, dict[str, str]]]:
    """Each line's kind and fields."""
    lines = map(str.split, text.splitlines())
    return [(kind, dict(pair.split("=") for pair in pairs)) for kind, *pairs in lines]


def number_inputs(inputs: Mapping[str, _T | None]) -> tuple[dict[str, int], list[_T]]:
    """The request fields that name the inputs that are not None, and the list that they index."""
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    return {name: index for index, name in enumerate(given)}, list(given.values())


def split_request(kind: str, fields: Mapping[str, object]) -> tuple[str, list[Any]]:
    """A request's line, and the inputs that the line numbers, in the order of the fields."""
    numbers, inputs = number_inputs(
        {name: value for name, value in fields.items() if not isinstance(value, _WRITTEN_OUT)}
    )
    return record(kind, {**fields, **numbers}), inputs
