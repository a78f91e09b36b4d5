"""Lets a function that calls an op be traced into a static graph, and other work stay out."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import paddle

_F = TypeVar("_F", bound=Callable[..., object])


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Within it, reading a layer's parameter does not add it to the graph that is being traced."""
    state = paddle.base.framework.global_var  # Each thread has its own.
    tracing, state._in_to_static_mode_ = state._in_to_static_mode_, False
    try:
        yield
    finally:
        state._in_to_static_mode_ = tracing


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs Paddle's ops at once, even while a graph is being built."""
    if paddle.in_dynamic_mode():
        yield  # Paddle's guard swaps the process's name counter, which threads would corrupt.
        return
    with untraced(), paddle.base.dygraph.guard():
        yield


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
