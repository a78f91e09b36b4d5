"""The core library, reached without Paddle."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from pathlib import Path

NATIVE = Path(__file__).parent / "native"
LIBRARY = NATIVE / "libpaddle_fast_core.so"

# By pf_status.
ERRORS: dict[int, type[Exception]] = {
    1: ValueError,
    2: MemoryError,
    3: FloatingPointError,
    4: RuntimeError,
}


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
        status = getattr(library, function)(ctypes.byref(self))
        if status != 0:
            raise ERRORS[status](self.message.decode(errors="replace"))


def library_path() -> Path:
    if not LIBRARY.exists():
        raise RuntimeError(f"{LIBRARY} is missing; install paddle-fast with pip, which compiles it")
    return LIBRARY


def describe() -> dict[str, str]:
    """isa: the instruction set in use; isas: all that would run; threads; cuda: 0 or 1;
    and each limit, under the name of its environment variable.
    """
    call = Call()
    call.run(ctypes.CDLL(str(library_path())), "pf_describe")
    return dict(field.split("=") for field in call.message.decode().split())


def check_lengths(kind: str, lengths: Mapping[str, int]) -> None:
    """The core's limit on a SOURCE or an OUTPUT, for rows that are not yet padded into a tensor."""
    variable = f"PADDLE_FAST_MAX_{kind}"
    limit = int(describe()[variable])
    for name, length in lengths.items():
        if length > limit:
            raise ValueError(
                f"{name} has {length} tokens; the limit is {limit}, which {variable} raises"
            )
