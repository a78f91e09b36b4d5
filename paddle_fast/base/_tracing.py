"""Lets a function that calls an op be traced into a static graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle

_F = TypeVar("_F", bound=Callable[..., Any])


def untranslated(function: _F) -> _F:
    """Keeps `paddle.jit.to_static` from rewriting a function that serves both modes as it is.

    A full graph traces it. The bytecode translator (`full_graph=False`) runs it eagerly.
    """

    @functools.wraps(paddle.jit.not_to_static(function))
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        translator = paddle.base.core.set_eval_frame(None)
        try:
            return function(*arguments, **keywords)
        finally:
            paddle.base.core.set_eval_frame(translator)

    # A graph's inputs take their names from here.
    wrapper.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return cast(_F, wrapper)
