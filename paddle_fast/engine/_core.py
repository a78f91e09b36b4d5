"""The core library, reached without Paddle."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

NATIVE = Path(__file__).parent / "native"
LIBRARY = NATIVE / "libpaddle_fast_core.so"

# Ordinary text has about 4 characters to a token. A short text is simply tokenised and counted.
_CHARACTERS_PER_TOKEN, _FEW_CHARACTERS = 32, 1 << 16


class OverLimitError(ValueError):
    """The core's error for an input that is valid, but beyond a limit that can be raised."""


class BusyError(RuntimeError):
    """The model has as many requests as it takes. A later one may be accepted."""


# The keys are the values of pf_status in paddle_fast.h.
ERRORS: dict[int, type[Exception]] = {
    1: ValueError,
    2: MemoryError,
    3: FloatingPointError,
    4: RuntimeError,
    5: InterruptedError,
    6: OverLimitError,
    7: TimeoutError,
    8: BusyError,
}


class CoreTensor(ctypes.Structure):
    """pf_tensor of paddle_fast.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 8),
    )


class Call(ctypes.Structure):
    """pf_call of paddle_fast.h."""

    _fields_ = (
        ("model", ctypes.c_char_p),
        ("request", ctypes.c_char_p),
        ("weights", ctypes.c_void_p),
        ("inputs", ctypes.c_void_p),
        ("weight_count", ctypes.c_int32),
        ("input_count", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("stream", ctypes.c_void_p),
        ("allocate", ctypes.c_void_p),
        ("owner", ctypes.c_void_p),
        ("message", ctypes.c_char * 512),
    )

    def run(self, library: ctypes.CDLL, function: str) -> None:
        self.check(getattr(library, function)(ctypes.byref(self)))

    def check(self, status: int) -> None:
        if status != 0:
            raise ERRORS[status](self.message.decode(errors="replace"))


class _Group(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int32) for name in ("first", "stride", "size"))


_Buffer = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
_Collective = ctypes.CFUNCTYPE(ctypes.c_void_p, _Group)
_COLLECTIVES = ("sum", "gather", "broadcast", "send", "receive")


class Collectives(ctypes.Structure):
    """pf_collectives of paddle_fast.h. It must outlive the core's use of it."""

    _fields_ = (("buffer", _Buffer), *((name, _Collective) for name in _COLLECTIVES))

    def __init__(self, answer: Callable[[str, Any], int | None]) -> None:
        """`answer` gets a function's name, and its count or its group as a range of ranks."""

        def collective(name: str) -> Any:
            return _Collective(
                lambda g: answer(name, range(g.first, g.first + g.stride * g.size, g.stride))
            )

        super().__init__(_Buffer(partial(answer, "buffer")), *map(collective, _COLLECTIVES))

    def install(self, library: ctypes.CDLL) -> None:
        library.pf_set_collectives(ctypes.byref(self))


def library_path() -> Path:
    if not LIBRARY.exists():
        raise RuntimeError(f"{LIBRARY} is missing; install paddle-fast with pip, which compiles it")
    return LIBRARY


@functools.cache
def opened() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


def describe() -> dict[str, str]:
    """Returns the core's settings: `isa` (in use), `isas` (all that would run), `threads`, `cuda`
    (0 or 1), and each limit under the name of its environment variable.
    """
    call = Call()
    call.run(opened(), "pf_describe")
    return dict(field.split("=") for field in call.message.decode().split())


def no_cuda_reason() -> str:
    """Returns the reason that the build recorded for leaving CUDA out."""
    record = NATIVE / "no_cuda.txt"
    return record.read_text() if record.exists() else ""  # Freezing tools leave it out.


def why_no_cuda() -> str:
    """Returns the error for a GPU under a core without CUDA: the reason, and the cure."""
    reason = f": {recorded}" if (recorded := no_cuda_reason()) else ""
    return (
        f"paddle_fast was built without CUDA{reason}. To use a GPU, put that right and run "
        "`PADDLE_FAST_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir .` in "
        'the source folder; to use the CPU, pass device="cpu"'
    )


def limit(kind: str) -> int:
    """The value of PADDLE_FAST_MAX_ and the kind, or its default."""
    variable = f"PADDLE_FAST_MAX_{kind}"
    return _limit_under(variable, os.environ.get(variable))


@functools.lru_cache
def _limit_under(variable: str, setting: str | None) -> int:
    """Within a process a limit changes only with its variable, so `setting` keys the cache."""
    return int(describe()[variable])


def check_memory(what: str, size: int) -> None:
    """Raises if `size` bytes, which are not yet allocated, exceed the core's memory limit."""
    if (megabytes := -(-size // 10**6)) > (most := limit("MEGABYTES")):
        raise MemoryError(
            f"{what} need at least {megabytes} MB; the limit is {most}, which "
            "PADDLE_FAST_MAX_MEGABYTES raises"
        )


def length_check(kind: str) -> Callable[[str, int], None]:
    """Returns a function that checks a named row's length against the SOURCE or OUTPUT limit."""
    most = limit(kind)

    def check(name: str, length: int) -> None:
        if length > most:
            raise ValueError(
                f"{name} has {length} tokens; the limit is {most}, which PADDLE_FAST_MAX_{kind} "
                "raises"
            )

    return check


def check_text(kind: str, name: str, text: str) -> str:
    """Tokenising takes many times a text's memory, so one that cannot fit is refused before."""
    if len(text) > _FEW_CHARACTERS and len(text) > _CHARACTERS_PER_TOKEN * (most := limit(kind)):
        raise ValueError(
            f"{name} has {len(text)} characters; the limit is {most} tokens, of at most "
            f"{_CHARACTERS_PER_TOKEN} characters on average, which PADDLE_FAST_MAX_{kind} raises"
        )
    return text
