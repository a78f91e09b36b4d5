"""Reads a .pdparams file, which is safetensors or a pickle, without running a pickle's code."""

from __future__ import annotations

import collections
import io
import math
import os
import pickle
import pickletools
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, Literal

import numpy as np
import safetensors.numpy

from ..base._dtypes import from_paddle
from ..base._lazy import LazyArrays

_DTYPES = {"f2": np.float16, "f4": np.float32, "f8": np.float64, "u2": np.uint16}
NAME_MAP = "StructuredToParameterName@@"
# Protocols 2 and 3 hold an array of over 1 GB in slices, which this entry lists.
_SLICED = "UnpackBigParamInfor@@"
_LONG_BYTES = ("BINBYTES", "BINBYTES8", "BYTEARRAY8")

_Read = Callable[[], np.ndarray]


class _Recorded:
    """Stands in for NumPy's array and dtype, whose own unpickling trusts what it is given."""

    def __init__(self, *arguments: str) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _from_buffer(data: object, dtype: object, shape: object, order: str) -> _Recorded:
    array = _Recorded()
    array.state = None, shape, dtype, order == "F", data
    return array


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        # A pickle can set attributes on what it gets, so it gets a new function or class each time.
        if module.split(".")[0] == "numpy" and name == "_frombuffer":  # Protocol 5 uses this.
            return lambda *parts: _from_buffer(*parts)
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return type("Recorded", (_Recorded,), {})
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) in [("builtins", "tuple"), ("__builtin__", "tuple")]:
            return tuple
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 writes bytes in this way.
            return lambda text, encoding: str.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are allowed")


def _without_values(file: BinaryIO) -> io.BytesIO:
    """Copies a pickle, with (offset, size) for each long run of bytes, which stays in the file."""
    skeleton = io.BytesIO()
    for opcode, argument, start in pickletools.genops(file):
        end = file.tell()
        if opcode.name in _LONG_BYTES and argument is not None:
            skeleton.write(b"I%d\nI%d\n" % (end - len(argument), len(argument)) + pickle.TUPLE2)
        elif opcode.name != "FRAME" and start is not None:  # A frame would now have another size.
            skeleton.write(os.pread(file.fileno(), end - start, start))
    skeleton.seek(0)
    return skeleton


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _reader(path: str, opened: os.stat_result, name: str, value: object) -> _Read:
    if isinstance(value, tuple):  # A tensor that was saved on its own is (name, array).
        value = value[1]
    if not isinstance(value, _Recorded):
        raise ValueError(f"{name!r} is a {type(value).__name__}, not an array")
    _, shape, dtype, column_major, data = value.state
    if dtype.arguments[0] not in _DTYPES or dtype.state[1] != "<":
        raise ValueError(f"{name!r} is not an array of little-endian floats")
    kind = np.dtype(_DTYPES[dtype.arguments[0]])
    order: Literal["F", "C"] = "F" if column_major else "C"
    if not isinstance(data, tuple):
        array = np.frombuffer(data, kind).reshape(shape, order=order)
        return lambda: array
    (offset, size), count = data, math.prod(shape)
    if (
        min(offset, *shape, 0) < 0
        or size != count * kind.itemsize
        or offset + size > opened.st_size
    ):
        raise ValueError(f"{name!r} has {size} bytes, which do not fill the shape {list(shape)}")

    def read() -> np.ndarray:
        values = np.fromfile(path, kind, count, offset=offset)
        if _version(os.stat(path)) != _version(opened):
            raise OSError(f"{path} was written while it was being loaded; load it again")
        return values.reshape(shape, order=order)

    return read


def _read_pickle(file: BinaryIO) -> Mapping[str, np.ndarray]:
    opened = os.fstat(file.fileno())
    stored = _Unpickler(_without_values(file)).load()
    names = (name for name in stored if name not in (NAME_MAP, _SLICED))
    readers = {str(name): _reader(file.name, opened, name, stored[name]) for name in names}
    for name, cut in stored.get(_SLICED, {}).items():
        slices = [readers.pop(part)() for part in cut["slices"]]
        readers[name] = np.concatenate(slices).reshape(cut["OriginShape"]).view
    return LazyArrays(readers, lambda name: readers[name]())


def read_pdparams(path: str | os.PathLike[str]) -> Mapping[str, np.ndarray]:
    """A pickle's arrays are read when they are asked for, unless it has protocol 2."""
    with open(path, "rb") as file:
        try:
            # Safetensors start with the length of a JSON header, in eight bytes.
            is_pickle = file.peek(9)[8:9] != b"{"
            stored = _read_pickle(file) if is_pickle else safetensors.numpy.load_file(path)
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(f"{path} is not a state dict saved by paddle.save: {error}") from None
    return LazyArrays(stored, lambda name: from_paddle(stored[name]))
