"""Drives the core through its C interface, without Paddle, on the CPU or a CUDA device.

The GPU benchmark and the tests of the core both use this module.
"""

from __future__ import annotations

import abc
import ctypes
import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from custom_ops import build, toolkit
from paddle_fast.engine._core import Call, CoreTensor
from paddle_fast.engine._description import Record, serialise
from paddle_fast.engine._records import number_inputs, record
from paddle_fast.engine._session import CORE_DTYPES, core_tensor
from paddle_fast.weights._formats import format_rule
from paddle_fast.weights._packing import pack

# A description and its weights.
PackedModel = tuple[str, list["Buffer"]]
Named = Mapping[str, Any]

# As a float of any width these bytes are NaN, and as an index they are -1.
POISON = 0xFF


Allocate = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.POINTER(CoreTensor)
)


class Buffer(abc.ABC):
    """Poisoned device memory with a dtype and a shape."""

    pointer: Any

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.size = math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def tensor(self) -> CoreTensor:
        return core_tensor(self.pointer, self.dtype, self.shape)

    @abc.abstractmethod
    def write(self, array: np.ndarray) -> None: ...

    @abc.abstractmethod
    def read(self) -> np.ndarray: ...

    def check_guards(self) -> None:  # noqa: B027
        """On a GPU, compute-sanitizer or the emulator finds the writes beyond a buffer."""


class HostBuffer(Buffer):
    GUARD = 256

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        super().__init__(shape, dtype)
        self._whole, address = self._memory(self.size + 2 * self.GUARD)
        self._whole[:] = POISON
        self._values = self._whole[self.GUARD :][: self.size].view(dtype).reshape(shape)
        self.pointer = address + self.GUARD

    def _memory(self, size: int) -> tuple[np.ndarray, int]:
        array = np.empty(size, np.uint8)
        return array, array.ctypes.data

    def write(self, array: np.ndarray) -> None:
        self._values[...] = array

    def read(self) -> np.ndarray:
        return self._values.copy()

    def check_guards(self) -> None:
        for guard in (self._whole[: self.GUARD], self._whole[self.GUARD + self.size :]):
            assert (guard == POISON).all(), f"a write beyond a {self.dtype} {self.shape} buffer"


class CudaBuffer(Buffer):
    def __init__(self, runtime: Any, shape: Sequence[int], dtype: DTypeLike) -> None:
        super().__init__(shape, dtype)
        self._runtime, self._address = runtime, ctypes.c_void_p()
        self._bytes = ctypes.c_size_t(self.size)
        if runtime.cudaMalloc(ctypes.byref(self._address), self._bytes) != 0:
            runtime.cudaGetLastError()
            raise MemoryError
        weakref.finalize(self, runtime.cudaFree, self._address)
        self.pointer = self._address.value
        assert runtime.cudaMemset(self._address, POISON, self._bytes) == 0

    def _copy(self, to: ctypes.c_void_p, source: ctypes.c_void_p, direction: int) -> None:
        assert self._runtime.cudaMemcpy(to, source, self._bytes, direction) == 0

    def write(self, array: np.ndarray) -> None:
        dense = np.ascontiguousarray(array)
        self._copy(self._address, ctypes.c_void_p(dense.ctypes.data), 1)

    def read(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self._copy(ctypes.c_void_p(array.ctypes.data), self._address, 2)
        return array


class Core:
    """`runtime` is the library that has CUDA's runtime functions, or None for the CPU."""

    def __init__(self, library: Path | None, runtime: Path | None = None) -> None:
        self.paths = library, runtime
        self._library: Any = library and ctypes.CDLL(str(library))
        self._runtime = runtime and ctypes.CDLL(str(runtime))
        self.is_cuda = runtime is not None
        self.memory_limit = math.inf  # of one allocation

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        if math.prod(shape) * np.dtype(dtype).itemsize > self.memory_limit:
            raise MemoryError
        return self._buffer(shape, dtype)

    def _buffer(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        return CudaBuffer(self._runtime, shape, dtype) if self.is_cuda else HostBuffer(shape, dtype)

    def put(self, array: np.ndarray | Buffer) -> Buffer:
        if isinstance(array, Buffer):
            return array
        buffer = self.empty(array.shape, array.dtype)
        buffer.write(array)
        return buffer

    def call(
        self, function: str, model: str, weights: list, request: str, inputs: list
    ) -> list[Buffer]:
        """Returns the output buffers. Arrays among the weights and inputs are copied in."""
        weights, inputs = list(map(self.put, weights)), list(map(self.put, inputs))
        outputs, made = {}, []

        def allocate(output: int, dtype: int, shape: list[int]) -> int | None:
            try:
                made.append(self.empty(shape, CORE_DTYPES[dtype]))
            except MemoryError:
                return None
            outputs[output] = made[-1]
            return made[-1].pointer

        self._run(function, model, weights, request, inputs, allocate)
        for buffer in [*inputs, *made]:
            buffer.check_guards()
        return [outputs[index] for index in sorted(outputs) if index >= 0]

    def _run(
        self, function: str, model: str, weights: list, request: str, inputs: list, allocate: Any
    ) -> None:
        @Allocate
        def callback(owner: int, output: int, like: Any) -> int | None:
            return allocate(output, like[0].dtype, like[0].shape[: like[0].rank])

        call = call_of(self, model, weights, request, inputs)
        call.allocate = ctypes.cast(callback, ctypes.c_void_p)
        call.run(self._library, function)

    def kernel(self, name: str, tensors: Named, fields: Named) -> dict[str, np.ndarray]:
        """Runs one kernel and returns its tensors as they are afterwards."""
        names, arrays = number_inputs(tensors)
        buffers = list(map(self.put, arrays))
        self.call("pf_kernel", "", [], record(name, {**names, **fields}), buffers)
        return {key: buffer.read() for key, buffer in zip(names, buffers, strict=True)}

    def generate(self, model: PackedModel, inputs: Named, fields: Named) -> list[Buffer]:
        """Returns the six output buffers."""
        names, tensors = number_inputs(inputs)
        return self.call("pf_generate", *model, record("generate", {**names, **fields}), tensors)

    def score(self, model: PackedModel, inputs: Named, fields: Named) -> list[np.ndarray]:
        """Returns the log-probabilities and the attentions."""
        names, tensors = number_inputs(inputs)
        outputs = self.call("pf_score", *model, record("score", {**names, **fields}), tensors)
        return [buffer.read() for buffer in outputs]


def call_of(core: Core, model: str, weights: list, request: str, inputs: list) -> Call:
    lists = [(CoreTensor * len(t))(*(b.tensor for b in t)) for t in (weights, inputs)]
    pointers = [ctypes.cast(each, ctypes.c_void_p) for each in lists]  # The call keeps these alive.
    device = 0 if core.is_cuda else -1
    return Call(model.encode(), request.encode(), *pointers, len(weights), len(inputs), device)


def packed(
    core: Core, records: list[Record], state: Named, precision: str = "float32"
) -> PackedModel:
    description, weights = serialise(records, format_rule=format_rule(precision))
    return description, [core.put(array) for array in pack(weights, state, precision)]


def build_for_gpu() -> tuple[Path, Path]:
    """Builds the core with nvcc, and returns the paths of the core and of CUDA's runtime."""
    found, library = toolkit.find_toolkit(), build.OBJECTS.parent / "gpu" / build.LIBRARY
    build.build_with_cuda(library, found)
    return library, found.runtime
