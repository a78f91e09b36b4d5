"""Reads a .pdparams file, which is safetensors or a pickle, without running a pickle's code."""

from __future__ import annotations

import collections
import os
import pickle
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from ..base._dtypes import from_paddle

_DTYPES = {"f2": np.float16, "f4": np.float32, "f8": np.float64, "u2": np.uint16}
NAME_MAP = "StructuredToParameterName@@"
# Protocols 2 and 3 hold an array of over 1 GB in slices, which this entry lists.
_SLICED = "UnpackBigParamInfor@@"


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


def _array(name: str, value: object) -> np.ndarray:
    if isinstance(value, tuple):  # A tensor that was saved on its own is (name, array).
        value = value[1]
    if not isinstance(value, _Recorded):
        raise ValueError(f"{name!r} is a {type(value).__name__}, not an array")
    _, shape, dtype, column_major, data = value.state
    if dtype.arguments[0] not in _DTYPES or dtype.state[1] != "<":
        raise ValueError(f"{name!r} is not an array of little-endian floats")
    flat = np.frombuffer(data, _DTYPES[dtype.arguments[0]])
    return flat.reshape(shape, order="F" if column_major else "C")


def _read_pickle(file: BinaryIO) -> dict[str, np.ndarray]:
    stored = _Unpickler(file).load()
    arrays = {str(k): _array(k, v) for k, v in stored.items() if k not in (NAME_MAP, _SLICED)}
    for name, cut in stored.get(_SLICED, {}).items():
        slices = [arrays.pop(part) for part in cut["slices"]]
        arrays[name] = np.concatenate(slices).reshape(cut["OriginShape"])
    # A tied parameter is written under each of its names. Keeping one copy frees the others.
    first: dict[str, np.ndarray] = {}
    for name, parameter in stored.get(NAME_MAP, {}).items():
        if name in arrays:
            kept = first.setdefault(parameter, arrays[name])
            if kept is not arrays[name] and np.array_equal(kept, arrays[name]):
                arrays[name] = kept
    return arrays


def read_pdparams(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        try:
            # Safetensors start with the length of a JSON header, in eight bytes.
            is_pickle = file.peek(9)[8:9] != b"{"
            stored = _read_pickle(file) if is_pickle else safetensors.numpy.load_file(path)
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(f"{path} is not a state dict saved by paddle.save: {error}") from None
    return {name: from_paddle(array) for name, array in stored.items()}
