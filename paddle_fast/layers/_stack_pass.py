"""Reads the arguments of a stack's `forward` as Paddle does, and runs the op on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from ..base._tensors import may_equal, moved, require_tensor, shape_of, zeros
from ..engine._calls import fusion_forward
from ..engine._requests import ForwardRequest, Plane

# Paddle's stubs make these named tuples generic, which `isinstance` would not accept.
Cache: type = nn.MultiHeadAttention.Cache
StaticCache: type = nn.MultiHeadAttention.StaticCache


class StackInputs(NamedTuple):
    """The tensors of one forward pass. Masks are additive, and all others have B rows."""

    hidden: Tensor  # [B, T, D]
    self_mask: Tensor | None = None
    memory: Tensor | None = None  # [B, S, D], in a decoder without caches
    memory_mask: Tensor | None = None
    past: Sequence[Tensor] = ()  # each layer's keys, then its values: [B, H, positions, d]
    static: Sequence[Tensor] = ()  # the same for the attention to the memory: [B, H, S, d]

    @staticmethod
    def of_encoder(
        layers: Sequence[nn.Layer],
        src: Tensor,
        src_mask: Tensor | None,
        cache: Sequence[object] | None,
    ) -> StackInputs:
        hidden, mask = _require_3d("src", src), _additive("src_mask", src_mask)
        return StackInputs(hidden, mask, past=() if cache is None else _past(cache, layers, src))

    @staticmethod
    def of_decoder(
        layers: Sequence[nn.Layer],
        tgt: Tensor,
        memory: Tensor | None,
        tgt_mask: Tensor | None,
        memory_mask: Tensor | None,
        cache: Sequence[Any] | None,
    ) -> StackInputs:
        masks = _additive("tgt_mask", tgt_mask), _additive("memory_mask", memory_mask)
        _require_3d("tgt", tgt)
        if cache is None:
            memory = _require_3d("memory", memory)
            return StackInputs(_broadcast(tgt, memory), masks[0], _broadcast(memory, tgt), masks[1])
        if not all(isinstance(own, Sequence) and len(own) > 1 for own in cache):
            raise TypeError("cache must hold gen_cache's Cache and StaticCache for each layer")
        past = _past([own[0] for own in cache], layers, tgt)
        attentions = [layer._sub_layers["cross_attn"] for layer in layers]
        static = _tensors_of([own[1] for own in cache], StaticCache, attentions)
        if static[0].shape[0] != tgt.shape[0]:
            static = [_for_each_row(one, tgt) for one in static]
        return StackInputs(tgt, masks[0], None, masks[1], past, static)

    def map(self, function: Callable[[Tensor], Tensor], caches: bool = True) -> StackInputs:
        """Returns these inputs with `function` applied to each tensor, or to all but the caches."""
        mapped = [None if tensor is None else function(tensor) for tensor in self[:4]]
        kept = [list(map(function, cached)) if caches else cached for cached in self[4:]]
        return StackInputs._make([*mapped, *kept])


def _additive(name: str, mask: Tensor | None) -> Tensor | None:
    """Returns an additive float mask. A boolean or integer mask keeps the positions that hold 1."""
    if mask is None:
        return None
    added = require_tensor(name, mask).astype("float32")
    return added if paddle.is_floating_point(mask) else (added - 1.0) * 1e9


def _require_3d(name: str, value: Tensor | None) -> Tensor:
    value = require_tensor(name, value)
    if len(value.shape) != 3:
        raise ValueError(f"{name} has the shape {value.shape}; it must be [batch, length, width]")
    return value


def _for_each_row(shared: Tensor, other: Tensor) -> Tensor:
    """Repeats a batch of one row for each row of `other`, as Paddle's broadcasting would."""
    if shared.shape[0] != 1 or other.shape[0] == 1:
        return shared
    return paddle.tile(shared, [shape_of(other)[0], *[1] * (len(shared.shape) - 1)])


def _broadcast(rows: Tensor, other: Tensor) -> Tensor:
    """This is `_for_each_row` for [B, T, D], whose B a graph may learn only when it runs."""
    if rows.shape[0] == -1 and other.shape[0] != 1:
        return rows + zeros([shape_of(other)[0], 1, 1], rows)
    return _for_each_row(rows, other)


def _tensors_of(
    caches: Sequence[object], kind: type, attentions: Sequence[nn.Layer]
) -> list[Tensor]:
    """Checks the caches, and returns a flat list of each layer's keys and then its values."""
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


def _past(caches: Sequence[object], layers: Sequence[nn.Layer], hidden: Tensor) -> list[Tensor]:
    past = _tensors_of(caches, Cache, [layer._sub_layers["self_attn"] for layer in layers])
    rows = past[0].shape[0], hidden.shape[0]
    if not may_equal(rows[:1], rows[1:]):
        raise ValueError(
            f"the cache has {rows[0]} rows and the input {rows[1]}; they must be equal"
        )
    return past


def as_caches(tensors: Sequence[Tensor], kind: type = Cache) -> list[Any]:
    """Turns a flat list of keys and values back into one of Paddle's caches for each layer."""
    return [kind(*tensors[i : i + 2]) for i in range(0, len(tensors), 2)]


def extend_caches(
    inputs: StackInputs, weight: Tensor, blanks: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Returns copies of the caches with room for this pass, on the device of `weight`.

    Paddle also leaves the old caches untouched. `blanks` may give the zeros to append to each.
    """
    batch, length, _ = shape_of(inputs.hidden)
    shapes = [(batch, heads, length, size) for _, heads, _, size in (c.shape for c in inputs.past)]
    if blanks is None:
        # Layers with the same number of heads share one tensor of zeros.
        by_heads = {shape[1]: list(shape) for shape in shapes}
        made = {heads: zeros(shape, inputs.hidden, weight) for heads, shape in by_heads.items()}
        blanks = [made[shape[1]] for shape in shapes]
    else:
        blanks = [blank.reshape(shape) for blank, shape in zip(blanks, shapes, strict=True)]
    past = moved(inputs.past, weight)
    # The op itself takes half the time of the function around it.
    concat = paddle._C_ops.concat if paddle.in_dynamic_mode() else paddle.concat
    return [concat([old, new], 2) for old, new in zip(past, blanks, strict=True)]


def _without_copy(cache: Tensor) -> tuple[Tensor, str]:
    """Returns a contiguous view of a memory's keys or values [B, H, S, d], and its layout.

    `gen_cache` gives transposed views, which Paddle would copy for the op at every step, at several
    times the cost of the step itself.
    """
    if paddle.in_dynamic_mode() and not cache.is_contiguous():
        return paddle._C_ops.flatten(paddle._C_ops.transpose(cache, [0, 2, 1, 3]), 2, 3), "btw"
    return cache, "bhtd"


def run_pass(
    model: tuple[str, list[Tensor]], layers: int, inputs: StackInputs, caches: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Returns the output and the filled `caches`, which eager mode writes in place."""
    weight = model[1][0]
    request = ForwardRequest(
        inputs.hidden,
        self_mask=inputs.self_mask,
        memory_mask=inputs.memory_mask,
        memory=inputs.memory,
    )
    if inputs.memory is not None:
        # The op reads a memory only through caches, so a call without any gets temporary ones.
        batch, length, width = shape_of(inputs.hidden)
        lengths = length, shape_of(inputs.memory)[1]
        scratch = [zeros([2 * layers, batch, n, width], inputs.hidden, weight) for n in lengths]
        planes = [
            (Plane(which, "btw", i), Plane(which, "btw", i + 1))
            for i in range(0, 2 * layers, 2)
            for which in (0, 1)
        ]
        return fusion_forward(*model, request, scratch, planes)[0], []
    static = [_without_copy(cache) for cache in moved(inputs.static, weight)]
    layouts = ["bhtd"] * len(caches) + [layout for _, layout in static]
    # Each layer has a pair of planes for its self-attention, then one for its memory, if any.
    each = [Plane(i, layout) for i, layout in enumerate(layouts)]
    planes = [
        (each[first], each[first + 1])
        for i in range(0, len(caches), 2)
        for first in ((i, len(caches) + i) if static else (i,))
    ]
    step = inputs.past[0].shape[2] if caches and paddle.in_dynamic_mode() else None
    read = [cache for cache, _ in static]
    return fusion_forward(*model, request._replace(step=step), caches, planes, read)
