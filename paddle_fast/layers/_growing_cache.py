"""Self-attention caches that are ordinary Paddle tensors, yet grow without being copied.

A step returns views [B, H, T, d] of buffers that have room for more positions. The first step that
continues those very views takes the buffers over and writes after position T, which no view sees.
Any other cache (gathered, tiled, or continued before) is copied, as Paddle copies every cache.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

import paddle

from .._tensors import shape_of, zeros
from ..ops._calls import Tensor

# By a view's id, while it lives: its buffer, and the weak reference that removes the entry.
# Paddle 2's tensors take no attributes, and a weak dictionary would compare them by value.
_buffers: dict[int, tuple[Tensor, object]] = {}

# Most sentences fit, so they never grow again.
_LEAST_ROOM = 64


def _take_buffer(cache: Tensor) -> Tensor | None:
    """Removing it is one step, so of two threads only one gets it."""
    buffer, _ = _buffers.pop(id(cache), (None, None))
    # An in-place op may have given the view other memory, or another shape.
    intact = buffer is not None and cache.data_ptr() == buffer.data_ptr()
    return buffer if intact and cache.strides == buffer.strides else None


def with_room(caches: Sequence[Tensor], hidden: Tensor) -> list[Tensor]:
    """Buffers of one capacity that start with `caches`, and can take `hidden`'s positions too.

    In a static graph they fit exactly.
    """
    batch, room, _ = shape_of(hidden)
    past = None
    if paddle.in_dynamic_mode():
        past = caches[0].shape[2]
        taken = [buffer for buffer in map(_take_buffer, caches) if buffer is not None]
        ours = len(taken) == len(caches) and len({buffer.shape[2] for buffer in taken}) == 1
        if ours and past + room <= taken[0].shape[2]:
            return taken
        if ours:
            caches = taken  # Paddle copies a whole tensor much faster than a view.
        # A loop that gathers its caches would never use spare room.
        if ours or past == 0:
            room += max(past, _LEAST_ROOM)

    def longer(cache: Tensor) -> Tensor:
        blank = zeros([batch, cache.shape[1], room, cache.shape[3]], hidden)
        return blank if past == 0 else paddle.concat([cache, blank], axis=2)

    with paddle.no_grad():
        return [longer(cache) for cache in caches]


def filled_part(buffer: Tensor, length: int) -> Tensor:
    """The cache for the caller, in eager mode."""
    view = paddle.slice(buffer, [2], [0], [length])
    # The reference itself becomes the default of `pop`.
    _buffers[id(view)] = buffer, weakref.ref(view, functools.partial(_buffers.pop, id(view)))
    return view
