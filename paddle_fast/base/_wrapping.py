"""Observes calls to Paddle's own functions, where Paddle has no hook for them."""

from __future__ import annotations

import functools
from collections.abc import Callable


def defining_module(function: object) -> str:
    """Unlike `__module__`, this name is not changed by `functools.wraps`."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def before(owner: object, name: str, observer: Callable[..., None]) -> None:
    """`observer` gets the arguments of each call of `owner.name`, before the call."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: object, **keywords: object) -> object:
        observer(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, wrapper)


def after(owner: object, name: str, observer: Callable[..., None]) -> None:
    """`observer` gets the arguments of each call of `owner.name`, once the call has returned."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: object, **keywords: object) -> object:
        result = original(*arguments, **keywords)
        observer(*arguments, **keywords)
        return result

    setattr(owner, name, wrapper)
