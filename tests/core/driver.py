"""Drives the core through its C interface, without Paddle, on the CPU or a CUDA device."""

import ctypes
import functools
import math
import weakref

import numpy as np

from paddle_fast.base._dtypes import DTYPES
from paddle_fast.engine._core import Call
from paddle_fast.engine._records import number_inputs, record

# By pf_dtype.
_DTYPES = [*DTYPES.values(), np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint8)]

# As a float of any width these bytes are NaN, and as an index they are -1.
POISON = 0xFF


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 8),
    )


_Allocate = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.POINTER(_Tensor)
)


class Buffer:
    """Poisoned device memory with a dtype and a shape."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.size = math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def tensor(self):
        return _Tensor(self.pointer, _DTYPES.index(self.dtype), len(self.shape), self.shape)

    def check_guards(self):
        """A device's own tools do this."""


class HostBuffer(Buffer):
    GUARD = 256

    def __init__(self, shape, dtype):
        super().__init__(shape, dtype)
        self._whole, address = self._memory(self.size + 2 * self.GUARD)
        self._whole[:] = POISON
        self._values = self._whole[self.GUARD :][: self.size].view(dtype).reshape(shape)
        self.pointer = address + self.GUARD

    def _memory(self, size):
        array = np.empty(size, np.uint8)
        return array, array.ctypes.data

    def write(self, array):
        self._values[...] = array

    def read(self):
        return self._values.copy()

    def check_guards(self):
        for guard in (self._whole[: self.GUARD], self._whole[self.GUARD + self.size :]):
            assert (guard == POISON).all(), f"a write beyond a {self.dtype} {self.shape} buffer"


class CudaBuffer(Buffer):
    def __init__(self, runtime, shape, dtype):
        super().__init__(shape, dtype)
        self._runtime, self._address = runtime, ctypes.c_void_p()
        self._bytes = ctypes.c_size_t(self.size)
        if runtime.cudaMalloc(ctypes.byref(self._address), self._bytes) != 0:
            runtime.cudaGetLastError()
            raise MemoryError
        weakref.finalize(self, runtime.cudaFree, self._address)
        self.pointer = self._address.value
        assert runtime.cudaMemset(self._address, POISON, self._bytes) == 0

    def _copy(self, to, source, direction):
        assert self._runtime.cudaMemcpy(to, source, self._bytes, direction) == 0

    def write(self, array):
        dense = np.ascontiguousarray(array)
        self._copy(self._address, ctypes.c_void_p(dense.ctypes.data), 1)

    def read(self):
        array = np.empty(self.shape, self.dtype)
        self._copy(ctypes.c_void_p(array.ctypes.data), self._address, 2)
        return array


class Core:
    """`runtime` is a library with cudaMalloc and its kin, or None for the CPU."""

    def __init__(self, library, runtime=None):
        self.paths = library, runtime
        self._library = library and ctypes.CDLL(str(library))
        self._runtime = runtime and ctypes.CDLL(str(runtime))
        self.is_cuda = runtime is not None
        self.memory_limit = math.inf  # of one allocation

    def empty(self, shape, dtype):
        if math.prod(shape) * np.dtype(dtype).itemsize > self.memory_limit:
            raise MemoryError
        return self._buffer(shape, dtype)

    def _buffer(self, shape, dtype):
        return CudaBuffer(self._runtime, shape, dtype) if self.is_cuda else HostBuffer(shape, dtype)

    def put(self, array):
        if isinstance(array, Buffer):
            return array
        buffer = self.empty(array.shape, array.dtype)
        buffer.write(array)
        return buffer

    def call(self, function, model, weights, request, inputs):
        """Returns the output buffers. Arrays among the weights and inputs are copied in."""
        weights, inputs = list(map(self.put, weights)), list(map(self.put, inputs))
        outputs, made = {}, []

        def allocate(output, dtype, shape):
            try:
                made.append(self.empty(shape, _DTYPES[dtype]))
            except MemoryError:
                return None
            outputs[output] = made[-1]
            return made[-1].pointer

        self._run(function, model, weights, request, inputs, allocate)
        for buffer in [*inputs, *made]:
            buffer.check_guards()
        return [outputs[index] for index in sorted(outputs) if index >= 0]

    def _run(self, function, model, weights, request, inputs, allocate):
        @_Allocate
        def callback(owner, output, like):
            return allocate(output, like[0].dtype, like[0].shape[: like[0].rank])

        lists = [(_Tensor * len(t))(*(b.tensor for b in t)) for t in (weights, inputs)]
        Call(
            model=model.encode(),
            request=request.encode(),
            weights=ctypes.addressof(lists[0]),
            inputs=ctypes.addressof(lists[1]),
            weight_count=len(weights),
            input_count=len(inputs),
            device=0 if self.is_cuda else -1,
            allocate=ctypes.cast(callback, ctypes.c_void_p),
        ).run(self._library, function)

    def kernel(self, name, tensors, fields):
        """Runs one kernel and returns its tensors as they are afterwards."""
        names, arrays = number_inputs(tensors)
        buffers = list(map(self.put, arrays))
        self.call("pf_kernel", "", [], record(name, {**names, **fields}), buffers)
        return {key: buffer.read() for key, buffer in zip(names, buffers, strict=True)}

    def generate(self, model, inputs, fields):
        """`model` is a description and its weights. Returns the six output buffers."""
        names, tensors = number_inputs(inputs)
        return self.call("pf_generate", *model, record("generate", {**names, **fields}), tensors)

    def score(self, model, inputs, fields):
        """Returns the log-probabilities and the attentions."""
        names, tensors = number_inputs(inputs)
        outputs = self.call("pf_score", *model, record("score", {**names, **fields}), tensors)
        return [buffer.read() for buffer in outputs]
