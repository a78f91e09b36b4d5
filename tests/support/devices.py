"""Puts tensors on a named device, and tells where they are."""

import paddle

from paddle_fast.base._devices import find_place, name_of, place_of

# On the plug-in, an op that falls back to the CPU writes a copy, so its in-place write is lost.
ON_PLUGIN = paddle.get_device().startswith("emulated")


def on(device, values):
    """`device` may also be "pinned", which only a real GPU has."""
    if device == "pinned" and paddle.is_compiled_with_cuda():
        return paddle.to_tensor(values, place=paddle.CUDAPinnedPlace())
    return paddle.to_tensor(values, place=find_place("cpu" if device == "pinned" else device))


def device_of(tensor):
    return name_of(place_of(tensor))
