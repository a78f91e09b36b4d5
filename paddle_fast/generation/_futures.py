"""Submitted requests: their futures, and the thread that drives a model while it has any."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

import numpy as np

from ..engine._session import Session
from ._batch import Batch
from ._decoding import Run
from ._results import Generation, collect, cross_attentions
from ._sessions import shared_session


class _Pending(NamedTuple):
    future: Future[Generation]
    run: Run
    attentions: bool


_Requests = dict[int, _Pending]  # by number. Whoever takes one out of it ends its future.

# A session is listed while its thread runs. A signal handler may submit or cancel, hence RLock.
_pending: dict[Session, _Requests] = {}
_lock = threading.RLock()
_unfinished: set[Future[Generation]] = set()


def submit(batch: Batch, attentions: bool, timeout_ms: int | None) -> Future[Generation]:
    """The future never counts as running, since `cancel` would then refuse."""
    session, future = shared_session(batch.model), Future[Generation]()
    with _lock:
        run = Run(batch, "whole", session=session, timeout_ms=timeout_ms)
        if (requests := _pending.get(session)) is None:
            requests = {}
            threading.Thread(None, _drive, "paddle_fast", (session, requests), daemon=True).start()
            _pending[session] = requests
        requests[run.request.number] = _Pending(future, run, attentions)
        _unfinished.add(future)
    future.add_done_callback(_unfinished.discard)
    future.add_done_callback(functools.partial(_stop_if_cancelled, requests, run.request.number))
    return future


def _stop_if_cancelled(requests: _Requests, number: int, future: Future[Generation]) -> None:
    if future.cancelled() and (pending := requests.pop(number, None)):
        pending.run.close()
        future.set_running_or_notify_cancel()  # `wait` and `as_completed` learn of it only so.


def _result(pending: _Pending) -> Generation:
    future, run, attentions = pending
    found = run.all_rows()
    if not attentions:
        return collect(run.batch, found)
    maps: dict[int, list[np.ndarray]] = {}
    for row, hypotheses in found.items():
        if future.cancelled():
            raise CancelledError
        maps |= cross_attentions(run.batch, {row: hypotheses})
    return collect(run.batch, found, maps)


def _end(pending: _Pending, error: BaseException | None = None) -> None:
    future = pending.future
    setter: Callable[[], None] = functools.partial(future.set_exception, error)
    try:
        if error is None:
            setter = functools.partial(future.set_result, _result(pending))
    except Exception as raised:
        raised.__context__ = None  # The frames would keep the model for as long as the future.
        setter = functools.partial(future.set_exception, raised.with_traceback(None))
    pending.run.close()
    if future.set_running_or_notify_cancel():
        setter()


def _drive(session: Session, requests: _Requests) -> None:
    try:
        while True:
            with _lock:
                if not requests:
                    del _pending[session]
                    return
            number = session.next_whole()
            with _lock:  # `submit` may not have listed it yet.
                ended = requests.pop(number, None)
            if ended and ended.attentions:  # They take a pass of their own, outside the batch.
                threading.Thread(None, _end, "paddle_fast", [ended], daemon=True).start()
            elif ended:
                _end(ended)
    except BaseException as error:  # The process is exiting, or a callback has raised SystemExit.
        with _lock:
            _pending.pop(session, None)
        failure = InterruptedError(f"the model's thread was ended by {error!r}")
        for number in list(requests):
            if left := requests.pop(number, None):
                _end(left, failure)


def _after_fork() -> None:
    """The child has no thread to end the futures, whose locks and callbacks are the parent's."""
    global _lock
    _lock = threading.RLock()
    _pending.clear()
    while _unfinished:
        Future.__init__(future := _unfinished.pop())
        future.set_exception(InterruptedError("it was submitted before this process was forked"))


os.register_at_fork(after_in_child=_after_fork)
