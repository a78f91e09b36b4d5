"""The arguments of a stack's `forward`, read as Paddle reads them, and the op call they become."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import nn

from ..base._tensors import may_equal, moved, require_tensor, shape_of, zeros
from ..engine._calls import Plane, Tensor, fusion_forward

# Paddle's stubs make these named tuples generic, which `isinstance` would not accept.
Cache: type = nn.MultiHeadAttention.Cache
StaticCache: type = nn.MultiHeadAttention.StaticCache


class Pass(NamedTuple):
    """Masks are additive, and all else has the same number of rows."""

    hidden: Tensor  # [B, T, D]
    self_mask: Tensor | None = None
    memory: Tensor | None = None  # [B, S, D], in a decoder without caches
    memory_mask: Tensor | None = None
    past: Sequence[Tensor] = ()  # keys, then values, of each layer: [B, H, earlier positions, d]
    static: Sequence[Tensor] = ()  # those of the memory: [B, H, S, d]

    def map(self, function: Callable[[Tensor], Tensor], caches: bool = True) -> Pass:
        """Returns this pass with `function` applied to each tensor, or to all but the caches."""
        inputs: list[Any] = [None if tensor is None else function(tensor) for tensor in self[:4]]
        kept = [list(map(function, cached)) if caches else cached for cached in self[4:]]
        return Pass._make([*inputs, *kept])


def _additive(name: str, mask: Tensor | None) -> Tensor | None:
    """A boolean or integer mask keeps the positions that hold 1."""
    if mask is None:
        return None
    added = require_tensor(name, mask).astype("float32")
    return added if paddle.is_floating_point(mask) else (added - 1.0) * 1e9


def _sequences(name: str, value: Tensor | None) -> Tensor:
    value = require_tensor(name, value)
    if len(value.shape) != 3:
        raise ValueError(f"{name} has the shape {value.shape}; it must be [batch, length, width]")
    return value


def _for_each_row(shared: Tensor, other: Tensor) -> Tensor:
    """Paddle broadcasts a batch of one row."""
    if shared.shape[0] != 1 or other.shape[0] == 1:
        return shared
    return paddle.tile(shared, [shape_of(other)[0], *[1] * (len(shared.shape) - 1)])


def _broadcast(rows: Tensor, other: Tensor) -> Tensor:
    """The same for sequences [B, T, D], of which a graph may learn the batch only when it runs."""
    if rows.shape[0] == -1 and other.shape[0] != 1:
        return rows + zeros([shape_of(other)[0], 1, 1], rows)
    return _for_each_row(rows, other)


def _tensors_of(caches: Sequence[Any], kind: type, attentions: Sequence[nn.Layer]) -> list[Tensor]:
    """Keys, then values, of each layer."""
    if len(caches) != len(attentions):
        raise ValueError(
            f"cache has {len(caches)} entries; it needs one for each of {len(attentions)} layers, "
            "as gen_cache makes it without do_zip"
        )
    tensors: list[Tensor] = []
    for i, (cache, attention) in enumerate(zip(caches, attentions, strict=True)):
        if not isinstance(cache, kind):
            raise TypeError(
                f"cache[{i}] holds a {type(cache).__name__} where gen_cache puts a "
                f"MultiHeadAttention.{kind.__name__}"
            )
        name = f"an entry of cache[{i}]"
        tensors += [require_tensor(name, tensor) for tensor in cache]  # type: ignore[attr-defined]
        if i == 0:
            first = tensors[0].shape
            batch, length = (first[0], first[2]) if len(first) == 4 else ("batch", "length")
        wanted = [batch, attention.num_heads, length, attention.head_dim]
        for tensor in tensors[-2:]:
            if (shape := list(tensor.shape)) != wanted and not may_equal(shape, wanted):
                raise ValueError(
                    f"cache[{i}] holds a tensor of the shape {shape}; it must be {wanted}"
                )
    return tensors


def _past(caches: Sequence[Any], layers: Sequence[nn.Layer], hidden: Tensor) -> list[Tensor]:
    past = _tensors_of(caches, Cache, [layer._sub_layers["self_attn"] for layer in layers])
    rows = past[0].shape[0], hidden.shape[0]
    if not may_equal(rows[:1], rows[1:]):
        raise ValueError(
            f"the cache has {rows[0]} rows and the input {rows[1]}; they must be equal"
        )
    return past


def encoder_pass(
    layers: Sequence[nn.Layer], src: Tensor, src_mask: Tensor | None, cache: Sequence[Any] | None
) -> Pass:
    hidden, mask = _sequences("src", src), _additive("src_mask", src_mask)
    return Pass(hidden, mask, past=() if cache is None else _past(cache, layers, src))


def decoder_pass(
    layers: Sequence[nn.Layer],
    tgt: Tensor,
    memory: Tensor | None,
    tgt_mask: Tensor | None,
    memory_mask: Tensor | None,
    cache: Sequence[Any] | None,
) -> Pass:
    masks = _additive("tgt_mask", tgt_mask), _additive("memory_mask", memory_mask)
    _sequences("tgt", tgt)
    if cache is None:
        memory = _sequences("memory", memory)
        return Pass(_broadcast(tgt, memory), masks[0], _broadcast(memory, tgt), masks[1])
    if not all(isinstance(own, Sequence) and len(own) > 1 for own in cache):
        raise TypeError("cache must hold a Cache and a StaticCache for each layer, as gen_cache's")
    past = _past([own[0] for own in cache], layers, tgt)
    attentions = [layer._sub_layers["cross_attn"] for layer in layers]
    static = _tensors_of([own[1] for own in cache], StaticCache, attentions)
    if static[0].shape[0] != tgt.shape[0]:
        static = [_for_each_row(one, tgt) for one in static]
    return Pass(tgt, masks[0], None, masks[1], past, static)


def pairs(tensors: Sequence[Tensor], kind: type = Cache) -> list[Any]:
    return [kind(*tensors[i : i + 2]) for i in range(0, len(tensors), 2)]


def lengthened(call: Pass, weight: Tensor, blanks: Sequence[Tensor] | None = None) -> list[Tensor]:
    """New caches with room for the pass. They are copies, so they are as independent as Paddle's.

    They are on the device of `weight`. `blanks` has the room for each, flat.
    """
    batch, length, _ = shape_of(call.hidden)
    shapes = [(batch, heads, length, size) for _, heads, _, size in (c.shape for c in call.past)]
    if blanks is None:
        # By the number of heads, which all layers usually share.
        distinct = {shape[1]: shape for shape in shapes}
        made = {heads: zeros(list(shape), call.hidden, weight) for heads, shape in distinct.items()}
        blanks = [made[shape[1]] for shape in shapes]
    else:
        blanks = [blank.reshape(shape) for blank, shape in zip(blanks, shapes, strict=True)]
    return [
        paddle.concat(list(both), 2) for both in zip(moved(call.past, weight), blanks, strict=True)
    ]


def _without_copy(cache: Tensor) -> tuple[Tensor, str]:
    """A memory's keys or values [B, H, S, d], and their layout.

    `gen_cache` gives transposed views, which Paddle would copy for the op at every step, at several
    times the cost of the step itself.
    """
    if paddle.in_dynamic_mode() and not cache.is_contiguous():
        return paddle._C_ops.flatten(paddle._C_ops.transpose(cache, [0, 2, 1, 3]), 2, 3), "btw"
    return cache, "bhtd"


def run_pass(
    model: tuple[str, list[Tensor]], layers: int, call: Pass, caches: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The output and the `lengthened` caches, filled. In eager mode they are written in place."""
    weight = model[1][0]
    inputs = {
        "hidden": call.hidden,
        "self_mask": call.self_mask,
        "memory_mask": call.memory_mask,
        "memory": call.memory,
    }
    if call.memory is not None:
        # The op needs caches for a memory, so it gets some to throw away.
        batch, length, width = shape_of(call.hidden)
        lengths = length, shape_of(call.memory)[1]
        scratch = [zeros([2 * layers, batch, n, width], call.hidden, weight) for n in lengths]
        planes = [
            (Plane(which, "btw", i), Plane(which, "btw", i + 1))
            for i in range(0, 2 * layers, 2)
            for which in (0, 1)
        ]
        return fusion_forward(*model, inputs, {}, scratch, planes)[0], []
    static = [_without_copy(cache) for cache in moved(call.static, weight)]
    layouts = ["bhtd"] * len(caches) + [layout for _, layout in static]
    each = [Plane(i, layout) for i, layout in enumerate(layouts)]
    planes = [
        (each[first], each[first + 1])
        for i in range(0, len(caches), 2)
        for first in ((i, len(caches) + i) if static else (i,))
    ]
    step = call.past[0].shape[2] if caches and paddle.in_dynamic_mode() else None
    read = [cache for cache, _ in static]
    return fusion_forward(*model, inputs, {"step": step}, caches, planes, read)
