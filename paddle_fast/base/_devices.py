"""Translates between device names and Paddle's places, and reads tensors from devices."""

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

# Paddle has one current device for the whole process, so only one thread may switch it at a time.
_switching = threading.RLock()


def find_place(device: str | None) -> Place:
    """Returns the place of a name such as "gpu:1", or for None Paddle's current place."""
    name = paddle.get_device() if device is None else device
    if name == "cpu":
        return paddle.CPUPlace()
    match = re.fullmatch(r"(\w+)(?::(\d+))?", name) if isinstance(name, str) else None
    # A plug-in's devices pass here; the core refuses those that it cannot run on.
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
    """Returns the tensor's place. Pinned memory counts as the CPU's."""
    place = tensor.place
    if place.is_gpu_place():
        return paddle.CUDAPlace(place.gpu_device_id())
    if place.is_custom_place():
        return paddle.CustomPlace(place.custom_device_type(), place.custom_device_id())
    return paddle.CPUPlace()


def is_cpu(place: Place) -> bool:
    return isinstance(place, paddle.CPUPlace)


def name_of(place: Place) -> str:
    """Returns the name from which `find_place` makes this place."""
    if is_cpu(place):
        return "cpu"
    kind = place.get_device_type() if isinstance(place, paddle.CustomPlace) else "gpu"
    return f"{kind}:{place.get_device_id()}"  # type: ignore[union-attr]


@functools.cache
def has_gpus() -> bool:
    return bool(paddle.device.cuda.device_count() or paddle.device.get_all_custom_device_type())


def download(tensor: Tensor) -> np.ndarray:
    """Returns the values once they are ready. `numpy` alone waits only for one GPU stream."""
    if has_gpus() and not is_cpu(place := place_of(tensor)):
        paddle.device.current_stream(place).synchronize()
    return tensor.numpy()


@contextlib.contextmanager
def as_current(place: Place) -> Iterator[None]:
    """Makes `place` current, since Paddle launches ops there wherever their tensors are."""
    with _switching:
        if (callers := paddle.get_device()) == name_of(place):
            yield
            return
        paddle.set_device(name_of(place))
        try:
            yield
        finally:
            paddle.set_device(callers)
