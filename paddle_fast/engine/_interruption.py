"""Ends an op early when a signal handler raises, or when the process exits.

The core asks the op library whether to stop, and custom_ops/ops/signals.h answers for the calls
that come through here.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import paddle

from ..base._tracing import untranslated

# The functions through which Paddle 2 or Paddle 3 runs a graph.
_GRAPH_RUNNERS = (
    (paddle.base.core.PaddleInferPredictor, "run"),
    (paddle.base.core.StandaloneExecutor, "run"),
    (paddle._C_ops, "run_program"),
    (paddle._legacy_C_ops, "run_program"),
    (paddle._legacy_C_ops, "pir_run_program"),
)

_library: ctypes.PyDLL
_threads_in_ops: set[int] = set()
_exiting_thread: int | None = None

os.register_at_fork(after_in_child=_threads_in_ops.clear)


def install(op_library: Path) -> None:
    """Call once, when the op library has been loaded."""
    global _library
    _library = ctypes.PyDLL(str(op_library))
    _library.pf_ops_call.argtypes = [ctypes.py_object] * 3 + [ctypes.c_int] * 3
    _library.pf_ops_call.restype = ctypes.py_object
    for owner, name in _GRAPH_RUNNERS:
        if runner := getattr(owner, name, None):
            setattr(owner, name, _interruptible(runner))


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _interruptible(runner: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(runner)
    @untranslated
    def run_graph(*arguments: Any, **keywords: Any) -> Any:
        raises = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return _library.pf_ops_call(runner, arguments, keywords, _on_main_thread(), True, raises)

    return run_graph


def run_op(op: Callable[..., Any], *arguments: Any) -> Any:
    """The result of an eager op. Once the process is exiting, any other thread ends here."""
    thread = threading.get_ident()
    try:
        _threads_in_ops.add(thread)
        if _exiting_thread in (None, thread):
            return _library.pf_ops_call(op, arguments, {}, _on_main_thread(), False, False)
    finally:
        _threads_in_ops.discard(thread)
        if _exiting_thread not in (None, thread):
            raise SystemExit


@contextlib.contextmanager
def postponed() -> Iterator[list[BaseException]]:
    """Signal handlers run as usual, but what they raise is listed, and raised after the block."""
    raised: list[BaseException] = []

    def run_handler(number: int, frame: Any) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            raised.append(error)

    numbers = range(1, signal.NSIG) if _on_main_thread() else ()
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    try:
        for number in handlers:
            signal.signal(number, run_handler)
        yield raised
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is run_handler:  # A handler may have replaced itself.
                signal.signal(number, handler)
        if raised:
            raise raised[0] from None


def from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised the error during an op, and so the op did not.

    A handler may raise any type, but an op has no Python frames and a handler has.
    """
    callers = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][:-1]
    ours = {frame.f_code.co_name for frame in callers if frame.f_globals is globals()}
    return not ours.isdisjoint({"run_op", "run_handler"})


@atexit.register
def _end_other_threads_ops() -> None:
    """Python kills a daemon thread when it next asks for the GIL, which in an op would abort."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    while _threads_in_ops:
        _library.pf_ops_exit()
        time.sleep(0.001)
