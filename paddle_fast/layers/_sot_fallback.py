"""Gives SOT, the bytecode translator of Paddle 2's `to_static`, Paddle's layers instead of the op.

The op would be a graph break, across which SOT loses gradients or ends the process. SOT cannot
translate Paddle's layers with a cache, so those calls still run the op, and their backward raises.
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


class PlainForward(nn.Layer):
    """Wraps the `forward` that a stack had before the swap in a layer that SOT traces whole."""

    __module__ = "paddle.nn.unswapped"  # SOT steps into layers outside `paddle.nn`.

    def __init__(self, stack: nn.Layer) -> None:
        super().__init__()
        self._stack: Any = weakref.ref(stack)

    def forward(self, arguments: tuple[object, ...], keywords: dict[str, object]) -> object:
        stack = self._stack()
        return stack._plain_class.forward(stack, *arguments, **keywords)


def stack_forward(forward: _F) -> _F:
    """Decorates the `forward` of a `FusedStack`: it is `untranslated`, except as stated above."""
    eager = untranslated(forward)
    if paddle.version.major != "2":
        return eager
    position = list(inspect.signature(forward).parameters).index("cache") - 1

    @functools.wraps(eager)
    def wrapper(self: nn.Layer, *arguments: object, **keywords: object) -> object:
        cache = arguments[position] if len(arguments) > position else None
        if "cache" in keywords:  # SOT cannot translate `dict.get`.
            cache = keywords["cache"]
        if psdb.in_sot() and cache is None:
            return self._plain_forward(arguments, keywords)
        return eager(self, *arguments, **keywords)

    return cast(_F, wrapper)
