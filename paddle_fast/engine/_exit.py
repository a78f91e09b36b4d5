"""Lets the process end while a daemon thread decodes.

Python kills such a thread when it next asks for the GIL. Inside an op, that aborts the process.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any

_inside: set[int] = set()  # the threads that are in an op
_survivor: int | None = None  # once the process is ending, the thread that ends it

os.register_at_fork(after_in_child=_inside.clear)


@atexit.register
def _wait_for_ops() -> None:
    global _survivor
    _survivor = threading.get_ident()
    while _inside:
        time.sleep(0.001)


def unless_exiting(op: Callable[..., Any], *arguments: Any) -> Any:
    """The op's result. When the process is ending, any other thread ends here, quietly."""
    thread = threading.get_ident()
    try:
        _inside.add(thread)
        result = op(*arguments) if _survivor in (None, thread) else None
    finally:
        _inside.discard(thread)
    if _survivor not in (None, thread):
        raise SystemExit
    return result
