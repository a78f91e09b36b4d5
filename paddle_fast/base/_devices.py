"""Paddle's places, by the names that users give them, and the ways to and from them."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator

import numpy as np
import paddle
from paddle import Tensor

Place = paddle.CPUPlace | paddle.CUDAPlace | paddle.CustomPlace

# Paddle's current device is the whole process's, so threads take turns at relying on it.
_switching = threading.RLock()


def find_place(device: str | None) -> Place:
    """Paddle's current device unless one is named."""
    name = paddle.get_device() if device is None else device
    if name == "cpu":
        return paddle.CPUPlace()
    match = re.fullmatch(r"(\w+)(?::(\d+))?", name) if isinstance(name, str) else None
    # Whether the ops run on a plug-in's devices is for the core to say.
    plug_ins = paddle.device.get_all_custom_device_type() or []
    if match is None or match[1] not in ["gpu", *plug_ins]:
        raise ValueError(f"device is {name!r}; it must be 'cpu', 'gpu' or 'gpu:N'")
    kind, index = match[1], int(match[2] or 0)
    if kind != "gpu":
        count = paddle.base.core.get_custom_device_count(kind)
    elif paddle.is_compiled_with_cuda():
        count = paddle.device.cuda.device_count()
    else:
        raise ValueError(f"device is {name!r}, but this Paddle has no CUDA; use paddlepaddle-gpu")
    if index >= count:
        raise ValueError(f"device is {name!r}, but Paddle sees {count} GPU(s)")
    return paddle.CUDAPlace(index) if kind == "gpu" else paddle.CustomPlace(kind, index)


def place_of(tensor: Tensor) -> Place:
    """Pinned memory counts as the CPU's."""
    place = tensor.place
    if place.is_gpu_place():
        return paddle.CUDAPlace(place.gpu_device_id())
    if place.is_custom_place():
        return paddle.CustomPlace(place.custom_device_type(), place.custom_device_id())
    return paddle.CPUPlace()


def is_cpu(place: Place) -> bool:
    return isinstance(place, paddle.CPUPlace)


def name_of(place: Place) -> str:
    """What `find_place` takes."""
    if is_cpu(place):
        return "cpu"
    kind = place.get_device_type() if isinstance(place, paddle.CustomPlace) else "gpu"
    return f"{kind}:{place.get_device_id()}"  # type: ignore[union-attr]


@functools.cache
def has_gpus() -> bool:
    return bool(paddle.device.cuda.device_count() or paddle.device.get_all_custom_device_type())


def download(tensor: Tensor) -> np.ndarray:
    """On a GPU, `numpy` waits for neither a stream of the caller's nor a second device."""
    if has_gpus() and not is_cpu(place := place_of(tensor)):
        paddle.device.current_stream(place).synchronize()
    return tensor.numpy()


@contextlib.contextmanager
def as_current(place: Place) -> Iterator[None]:
    """Paddle's ops launch on its current GPU, even for tensors that are on another."""
    with _switching:
        if (callers := paddle.get_device()) == name_of(place):
            yield
            return
        paddle.set_device(name_of(place))
        try:
            yield
        finally:
            paddle.set_device(callers)
