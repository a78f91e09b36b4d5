"""Reads a pytorch_model.bin, which is a pickle, without torch and without running its code."""

from __future__ import annotations

import collections
import contextlib
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import ml_dtypes
import numpy as np

from ..base._lazy import LazyArrays

_DTYPES = {
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _View(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}  # by storage

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _View(*arguments[:4])
        if module == "torch._utils" and name.removesuffix("_with_state") == "_rebuild_parameter":
            return lambda view, *_: view
        if module == "torch" and name in _DTYPES:
            return name
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only tensors are allowed")

    def persistent_load(self, reference: tuple[str, ...]) -> str:
        _, kind, key, *_ = reference
        self.dtypes[key] = np.dtype(_DTYPES[kind])
        return key


def _read_archive(path: Path) -> tuple[dict[str, _View], Callable[[str], np.ndarray]]:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]
        reader = _Unpickler(archive.open(f"{root}/data.pkl"))
        views = reader.load()

    def storage(key: str) -> np.ndarray:
        with zipfile.ZipFile(path) as archive:
            return np.frombuffer(archive.read(f"{root}/data/{key}"), reader.dtypes[key])

    return views, storage


def _read_stream(path: Path) -> tuple[dict[str, _View], Callable[[str], np.ndarray]]:
    """Reads the format before torch 1.6: three headers, the views, the storages' order and data."""
    with path.open("rb") as file:
        for _ in range(3):
            _Unpickler(file).load()
        reader, storages = _Unpickler(file), {}
        views = reader.load()
        for key in _Unpickler(file).load():
            count, dtype = int.from_bytes(file.read(8), "little"), reader.dtypes[key]
            storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
        return views, storages.__getitem__


def _array(view: _View, storage: np.ndarray) -> np.ndarray:
    """Makes the view without a copy. NumPy checks that it lies within its storage."""
    data, size = storage.view(np.uint8), storage.itemsize
    strides = [stride * size for stride in view.strides]
    return np.ndarray(view.shape, storage.dtype, data, view.offset * size, strides)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, MemoryError):
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(f"{path} is not a state dict saved by torch.save: {error}") from None


def read_torch_file(path: Path) -> Mapping[str, np.ndarray]:
    with _reading(path), path.open("rb") as file:
        views, storage = (_read_archive if file.read(2) == b"PK" else _read_stream)(path)
        storage_of = {name: view.storage for name, view in views.items()}

    def read(name: str) -> np.ndarray:
        with _reading(path):
            return _array(views[name], storage(storage_of[name]))

    return LazyArrays(storage_of, read)
