"""Sessions through the C interface, whose memory is poisoned, guarded and counted."""

import ctypes
import functools

import numpy as np
import pytest

from benchmarks.driver import Allocate, call_of
from paddle_fast.engine._records import record, split_request
from paddle_fast.engine._session import Request, Session

_Release = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Memory:
    """The blocks that a session has taken and not given back. It gets at most `limit` bytes."""

    def __init__(self, core):
        self.blocks, self.limit, self.peak, self.faults = {}, np.inf, 0, []
        self._core, self.bytes = core, 0

    def allocate(self, owner, output, like):
        if self.bytes + (size := like[0].shape[0]) > self.limit:
            return None
        block = self._core.empty([size], np.uint8)
        self.blocks[block.pointer], self.bytes = block, self.bytes + size
        self.peak = max(self.peak, self.bytes)
        return block.pointer

    def release(self, owner, pointer):
        try:
            block = self.blocks.pop(pointer)
            self.bytes -= block.size
            block.check_guards()
        except Exception as error:  # It cannot pass through the core.
            self.faults.append(error)


def open_session(core, model, draft=None, counted=True, opening=None, **fields):
    """Returns the session, with its `memory`. One that is not `counted` takes the C library's."""
    if core.paths[0] is None:
        pytest.skip("the server under qemu keeps no session")
    library, handle, memory = core._library, ctypes.c_void_p(), Memory(core)
    description, more = draft or ("", [])
    weights, more = (list(map(core.put, each)) for each in (model[1], more))
    opening = opening or f"{record('session', fields)}\n{description}"
    call = call_of(core, model[0], weights, opening, more)
    allocate, release = Allocate(memory.allocate), _Release(memory.release)
    call.allocate = ctypes.cast(allocate, ctypes.c_void_p) if counted else None
    call.check(library.pf_session_open(ctypes.byref(call), release, ctypes.byref(handle)))

    def close(kept=(weights, more, allocate, release)):
        library.pf_session_close(handle)

    session = Session(
        library, handle.value, functools.partial(library.pf_session_wait, handle), close
    )
    session.memory = memory
    return session


def add(session, inputs, fields, deliver="rows"):
    return Request(session, *split_request("generate", {**inputs, **fields, "deliver": deliver}))


def by_row(found):
    """Returns each row's hypotheses."""
    rows = sorted({row for row, _ in found})
    return [[hypothesis for own, hypothesis in found if own == row] for row in rows]


def run(session, inputs, fields):
    return by_row(add(session, inputs, fields).read())


def ids_of(rows):
    return [[hypothesis.ids for hypothesis in row] for row in rows]


def assert_holds_nothing(session):
    state = session.describe()
    assert [state[key] for key in ("requests", "rows", "pages", "sources")] == [0] * 4
    assert session.memory.faults == []
