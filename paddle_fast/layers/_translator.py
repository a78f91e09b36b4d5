"""Keeps a swapped stack from cutting the graph of Paddle 2's bytecode translator in two.

Across a cut, that translator loses gradients or ends the process. So it gets Paddle's own layers.
It cannot translate those with a cache, swapped or not, so such calls stay with the op, and
their backward pass raises.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle
from paddle import nn
from paddle.jit.sot import psdb

from ..base._tracing import untranslated

_F = TypeVar("_F", bound=Callable[..., Any])


class Unswapped(nn.Layer):
    """A stack's own `forward`, as a layer that the translator takes whole."""

    __module__ = "paddle.nn.unswapped"  # It steps into the layers of any other module.

    def __init__(self, stack: Any) -> None:
        super().__init__()
        self._stack: Any = weakref.ref(stack)

    def forward(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        stack = self._stack()
        return stack._plain_class.forward(stack, *arguments, **keywords)


def stack_forward(forward: _F) -> _F:
    """`untranslated`, for the `forward` of a stack that has an `_unswapped`."""
    eager = untranslated(forward)
    if paddle.version.major != "2":
        return eager
    place = list(inspect.signature(forward).parameters).index("cache") - 1

    @functools.wraps(eager)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        cache = arguments[place] if len(arguments) > place else None
        if "cache" in keywords:  # The translator fails on `get`.
            cache = keywords["cache"]
        if psdb.in_sot() and cache is None:
            return self._unswapped(arguments, keywords)
        return eager(self, *arguments, **keywords)

    return cast(_F, wrapper)
