"""Lets a function that calls an op be traced into a static graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TypeVar, cast

import paddle

_F = TypeVar("_F", bound=Callable[..., object])


def untranslated(function: _F) -> _F:
    """Keeps `paddle.jit.to_static` from rewriting a function that already works in both modes.

    A full graph traces it. The bytecode translator (`full_graph=False`) runs it eagerly.
    """

    @functools.wraps(paddle.jit.not_to_static(function))
    def wrapper(*arguments: object, **keywords: object) -> object:
        translator = paddle.base.core.set_eval_frame(None)
        try:
            return function(*arguments, **keywords)
        finally:
            paddle.base.core.set_eval_frame(translator)

    # Paddle names a graph's inputs after the parameters of this signature.
    wrapper.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return cast(_F, wrapper)
