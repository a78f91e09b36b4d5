"""Converts between NumPy arrays and Paddle tensors, in eager mode and in static graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import paddle
from paddle import Tensor

from ._devices import Place, download, find_place, is_cpu, name_of, place_of
from ._dtypes import DTYPES, STORED_DTYPES
from ._slab import Slab

_TENSORS = (paddle.Tensor, paddle.static.Variable)


def to_tensor(array: np.ndarray, place: Place) -> Tensor:
    """Makes an eager tensor, even while a graph is being built. On the CPU it shares the memory."""
    if array.dtype == DTYPES["bfloat16"]:
        array = array.view(np.uint16)  # Paddle reads a uint16 array as bfloat16.
    # After enable_static there is no tracer, and making a tensor without one ends the process.
    has_tracer = paddle.base.framework._dygraph_tracer() is not None
    with contextlib.nullcontext() if has_tracer else paddle.base.dygraph.guard():
        return paddle.base.core.eager.Tensor(value=array, place=place, zero_copy=is_cpu(place))


def require_eager_mode(action: str, otherwise: str) -> None:
    if not paddle.in_dynamic_mode():
        raise RuntimeError(f"{action} only in eager mode; {otherwise}")


def constant(array: np.ndarray, like: Tensor) -> Tensor:
    """Makes a tensor on the device of `like`, or a constant of the graph that is being built."""
    return to_tensor(array, place_of(like)) if paddle.in_dynamic_mode() else paddle.assign(array)


def to_array(tensor: Tensor) -> np.ndarray:
    array = download(tensor)
    return array.view(DTYPES["bfloat16"]) if tensor.dtype == paddle.bfloat16 else array


class Portable:
    """Wraps tensors for pickling. They are unpickled as a list, on the device of the same name.

    Paddle's own pickling for multiprocessing handles neither bfloat16 nor memory shared with NumPy.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors

    def __reduce__(self) -> tuple[object, ...]:
        device = name_of(place_of(self._tensors[0]))
        return _unpickled, ([to_array(tensor) for tensor in self._tensors], device)


def _unpickled(arrays: list[np.ndarray], device: str) -> list[Tensor]:
    place, slab, tensors = find_place(device), Slab(), []
    for array in arrays:
        aligned = slab.take(array.shape, array.dtype)
        aligned[...] = array
        tensors.append(to_tensor(aligned, place))
    return tensors


def cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    """Casts on the same device, and raises where Paddle's cast would overflow to infinity."""
    values = to_array(tensor)
    with np.errstate(over="ignore"):
        made = values.astype(DTYPES[dtype])
    if (lost := values[np.isinf(made) & ~np.isinf(values)]).size:
        raise ValueError(f"{name} holds {np.abs(lost).max()}, which is too large for {dtype}")
    return to_tensor(made, place_of(tensor))


def dtype_name(tensor: Tensor) -> str:
    return next(name for name in (*STORED_DTYPES, "int32") if tensor.dtype == getattr(paddle, name))


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Accepts an eager tensor, and a tensor of either kind of static graph."""
    return isinstance(value, _TENSORS) or paddle.is_tensor(value)


def has_values(tensor: Tensor) -> bool:
    """A tensor of a static graph has none, and nor has a parameter yet under LazyGuard."""
    return isinstance(tensor, paddle.base.core.eager.Tensor) and tensor._is_initialized()


def shape_of(tensor: Tensor) -> list[Any]:
    """Returns the sizes. In a static graph, a size that is not known yet is a tensor."""
    return [paddle.shape(tensor)[axis] if n < 0 else n for axis, n in enumerate(tensor.shape)]


def may_equal(shape: Sequence[object], other: Sequence[object]) -> bool:
    """Compares two shapes, in which -1 is a size that a graph does not know yet."""
    sizes = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(a == b or -1 in (a, b) for a, b in sizes)


def zeros(shape: list[Any], like: Tensor, beside: Tensor | None = None) -> Tensor:
    """Makes zeros with the dtype of `like`, on the device of `beside` or else of `like`."""
    if paddle.in_dynamic_mode():
        place = place_of(like if beside is None else beside)
        return paddle._C_ops.full(shape, 0.0, like.dtype, place)
    return paddle.zeros(shape, like.dtype)


def moved(tensors: Sequence[Tensor], beside: Tensor) -> Sequence[Tensor]:
    """Copies tensors to the device of `beside`, unless autograd or a graph tracks them."""
    if not (tensors and paddle.in_dynamic_mode()) or tensors[0].place._equals(beside.place):
        return tensors
    place = place_of(beside)
    return [to_tensor(to_array(t), place) if t.stop_gradient else t for t in tensors]


def without_gradient(tensor: Tensor) -> Tensor:
    """Cuts off an output, or else a training graph of Paddle 2 asks our op for a gradient."""
    tensor.stop_gradient = True
    return tensor if paddle.in_dynamic_mode() else paddle.assign(tensor)


def require_tensor(name: str, value: object) -> Tensor:
    if not is_tensor(value):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a paddle.Tensor")
    return value
