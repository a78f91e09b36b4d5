"""A session of the core: a model whose requests share a running batch. It needs no Paddle."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ..base._dtypes import DTYPES
from ._core import Call, CoreTensor

# By pf_dtype.
CORE_DTYPES = [*DTYPES.values(), np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint8)]
_FINISH_REASONS = (None, "end", "stop", "length")  # by pf_finish_reason
FOREVER = 2**31 - 1  # in milliseconds


class Hypothesis(NamedTuple):
    ids: list[int]
    log_probabilities: list[float]
    score: float
    finish_reason: str | None  # None while its row is still running


def core_tensor(address: int, dtype: np.dtype, shape: tuple[int, ...]) -> CoreTensor:
    return CoreTensor(address, CORE_DTYPES.index(dtype), len(shape), shape)


def _hypotheses(words: bytearray) -> list[tuple[int, Hypothesis]]:
    integers = memoryview(words).cast("i")
    floats, found, at = memoryview(words).cast("f"), [], 0
    while at < len(integers):
        row, reason, length = integers[at : at + 3]
        first = at + 4
        ids, values = integers[first : first + length], floats[first + length : first + 2 * length]
        made = Hypothesis(ids.tolist(), values.tolist(), floats[at + 3], _FINISH_REASONS[reason])  # type: ignore[arg-type]
        found.append((row, made))
        at = first + 2 * length
    return found


class Session:
    """`wait` is pf_session_wait, bound to the handle. `close` is called once this has gone."""

    def __init__(
        self, library: ctypes.CDLL, handle: int, wait: Callable[..., int], close: Callable[[], Any]
    ) -> None:
        self.library, self.handle, self._wait = library, c_void_p(handle), wait
        self._waiting: set[int] = set()
        self._close = weakref.finalize(self, close)
        self._close.atexit = False

    @property
    def is_waited_for_here(self) -> bool:
        """Whether this thread is in `wait` already, and so runs a signal handler."""
        return threading.get_ident() in self._waiting

    def wait(self, number: c_int64, milliseconds: int) -> int:
        """Returns the size of the request's results."""
        if (thread := threading.get_ident()) in self._waiting:
            raise RuntimeError(
                "a signal handler cannot wait for a request that was made before it ran, since it "
                "has stopped the model's batch"
            )
        call, size = Call(), c_int64()
        try:
            self._waiting.add(thread)
            call.check(self._wait(byref(call), byref(number), milliseconds, byref(size)))
        finally:
            self._waiting.discard(thread)
        return size.value

    def next_whole(self) -> int:
        """The number of the next request with deliver="whole" to end, or 0 if none is left."""
        number = c_int64()
        try:
            self.wait(number, FOREVER)
        except Exception:
            if not number.value:  # Otherwise the error is that request's, whose `read` raises it.
                raise
        return number.value

    def describe(self) -> dict[str, int]:
        call = Call()
        call.check(self.library.pf_session_describe(self.handle, byref(call)))
        pairs = (field.split("=") for field in call.message.decode().split())
        return {key: int(value) for key, value in pairs}

    def release(self, number: c_int64) -> None:
        self.library.pf_session_release(self.handle, number)


class Request:
    """A request in a session. It is released when this object goes, if not before."""

    def __init__(self, session: Session, text: str, inputs: Sequence[np.ndarray]) -> None:
        self.session, self._number = session, c_int64()
        weakref.finalize(self, session.release, self._number).atexit = False
        arrays = [np.ascontiguousarray(array) for array in inputs]
        tensors = ctypes.c_char_p(
            b"".join(core_tensor(a.ctypes.data, a.dtype, a.shape) for a in arrays)
        )
        call = Call(
            request=text.encode(), inputs=ctypes.cast(tensors, c_void_p), input_count=len(arrays)
        )
        call.check(session.library.pf_session_add(session.handle, byref(call), byref(self._number)))

    @property
    def number(self) -> int:
        return self._number.value

    def read(self, milliseconds: int = FOREVER) -> list[tuple[int, Hypothesis]]:
        """Waits until the request has ended, or has results and so much time has passed.

        Each hypothesis comes with its row. With deliver="tokens" it holds only the new ones.
        """
        session = self.session
        size = session.wait(self._number, milliseconds)
        # ctypes would make a class for each size, and keep it until the next collection.
        call, words = Call(), bytearray(4 * size)
        if size:
            start = byref(ctypes.c_char.from_buffer(words))
            read = session.library.pf_session_read
            call.check(read(session.handle, byref(call), self._number, start, c_int64(size)))
        return _hypotheses(words)

    def release(self) -> None:
        self.session.release(self._number)

    def cancel(self) -> None:
        """Ends it. One that was made with `hold` keeps its pages until it is released."""
        self.session.library.pf_session_cancel(self.session.handle, self._number)
