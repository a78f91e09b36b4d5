"""paddle_fast_model.h through ctypes, and an export's checksums as docs/formats.md defines them."""

import ctypes
import functools
import os
from ctypes import POINTER, byref, c_float, c_int32, c_int64, c_void_p

import numpy as np

from paddle_fast.engine import _core
from tests.support import DATA

# `paddle-fast export` of the tiny model at float16, with a stop string, under Paddle 3.3, without
# the op library and its sources.
FORMAT_2 = DATA / "exported-format-2"
CHECKSUMS = "paddle_fast.checksums"
Callback = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_int32, c_float)


class _Hypothesis(ctypes.Structure):
    _fields_ = (
        ("ids", POINTER(c_int32)),
        ("log_probabilities", POINTER(c_float)),
        ("length", c_int32),
        ("score", c_float),
        ("reason", c_int32),
    )


@functools.cache
def library(path=_core.LIBRARY):
    opened = ctypes.CDLL(str(path))
    opened.pf_last_error.restype = ctypes.c_char_p
    return opened


def check(core, status):
    if status:
        raise _core.ERRORS[status](core.pf_last_error().decode(errors="replace"))


def as_text(options):
    """Python's keywords, as C takes them."""
    plain = {key: int(v) if isinstance(v, bool) else v for key, v in options.items()}
    return " ".join(f"{key}={value}" for key, value in plain.items())


class Request:
    def __init__(self, model, ids, options="", on_token=None):
        self.core, self.handle = model.core, c_void_p()
        self._callback = on_token and Callback(lambda _, *token: int(bool(on_token(*token))))
        row = (c_int32 * len(ids))(*ids)
        arguments = row, c_int64(len(ids)), options.encode(), self._callback, None
        check(self.core, self.core.pf_model_submit(model.handle, *arguments, byref(self.handle)))

    def wait(self):
        """Returns the ids, log-probabilities, scores and finish reasons, each by hypothesis."""
        found, count = POINTER(_Hypothesis)(), c_int32()
        check(self.core, self.core.pf_request_wait(self.handle, byref(found), byref(count)))
        reasons = [None, "end", "stop", "length"]
        made = [
            (h.ids[: h.length], h.log_probabilities[: h.length], h.score, reasons[h.reason])
            for h in found[: count.value]
        ]
        return [list(column) for column in zip(*made, strict=True)]

    def cancel(self):
        self.core.pf_request_cancel(self.handle)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.pf_request_free(self.handle)


class Model:
    def __init__(self, folder, options="", path=_core.LIBRARY):
        self.core, self.handle = library(path), c_void_p()
        status = self.core.pf_model_open(os.fsencode(folder), options.encode(), byref(self.handle))
        assert bool(self.handle) == (status == 0)
        check(self.core, status)

    def generate(self, ids, options="", on_token=None):
        with Request(self, ids, options, on_token) as request:
            return request.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.pf_model_close(self.handle)


@functools.cache
def _crc_table():
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    return table.tolist()


def crc32c(data):
    """A byte at a time, as in RFC 3720."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = (crc >> 8) ^ table[(crc ^ byte) & 255]
    return crc ^ 0xFFFFFFFF


def with_last_line(body):
    return body + b"end crc32c=%010d\n" % crc32c(body)


def seal(folder, *names):
    """Makes the checksums agree with these files, which have been changed."""
    *lines, _ = (folder / CHECKSUMS).read_text().splitlines(keepends=True)
    for name in names:
        data = (folder / name).read_bytes()
        (at,) = (i for i, line in enumerate(lines) if f" name={name} " in line)
        lines[at] = f"file name={name} bytes={len(data)} crc32c={crc32c(data)}\n"
    (folder / CHECKSUMS).write_bytes(with_last_line("".join(lines).encode()))
