"""One rank's share of a model: its records, and the pieces of stored tensors that they name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..base._lazy import LazyArrays
from ..engine import _description as d
from ..engine._split import Split


class Piece(str):
    """The name of a block of a stored tensor."""

    whole: str
    whole_shape: tuple[int, ...]
    block: tuple[slice, ...]


def whole_name(name: str) -> str:
    return name.whole if isinstance(name, Piece) else name


def _piece(name: str, shape: tuple[int, ...], axis: int, span: range) -> Piece:
    piece = Piece(f"{name}[{':, ' * axis}{span.start}:{span.stop}]")
    piece.whole, piece.whole_shape = name, shape
    piece.block = (*[slice(None)] * axis, slice(span.start, span.stop))
    return piece


def _read_piece(tensors: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if not isinstance(name, Piece):
        return tensors[name]
    stored = getattr(tensors, "sliceable", tensors.__getitem__)(name.whole)
    shape = list(stored.shape if isinstance(stored, np.ndarray) else stored.get_shape())
    if shape != list(name.whole_shape):
        raise ValueError(
            f"the weight {name.whole} has the shape {shape}; the model's settings need "
            f"{list(name.whole_shape)}"
        )
    return stored[name.block]


class SlicedArrays(LazyArrays):
    """Stored tensors, and pieces of them. One with a `sliceable` method is read only in part."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        super().__init__(tensors, partial(_read_piece, tensors))


@dataclass(frozen=True)
class _Rows:
    """Some rows of a made array. Equal ones are one weight, as a bias that layers share must be."""

    make: Callable[..., np.ndarray]
    spans: tuple[range, ...]

    def __call__(self, *stored: np.ndarray) -> np.ndarray:
        return self.make(*stored)[[row for span in self.spans for row in span]]


def _cut(weight: d.Weight, axis: int, spans: Iterable[range]) -> tuple[tuple[str, ...], list[int]]:
    """The pieces and their sizes, for spans of the tensors as they lie side by side on `axis`."""
    names, sizes = [], []
    for span in spans:
        offset = 0
        for name, shape in zip(weight.names, weight.shapes, strict=True):
            if own := range(max(span.start - offset, 0), min(span.stop - offset, shape[axis])):
                names.append(_piece(name, shape, axis, own))
                sizes.append(len(own))
            offset += shape[axis]
    return tuple(names), sizes


def _rows(array: d.Array | None, spans: list[range]) -> d.Array | None:
    if array is None:
        return None
    if array.make:
        return replace(array, make=_Rows(array.make, tuple(spans)))
    names, sizes = _cut(array, 0, spans)
    return d.Array(names, tuple((size, *array.shapes[0][1:]) for size in sizes))


def _outputs(linear: d.Linear, spans: list[range]) -> d.Linear:
    names, sizes = _cut(linear.weight, 0 if linear.weight.transposed else 1, spans)
    weight = replace(linear.weight, names=names, outputs=tuple(sizes))
    return d.Linear(weight, _rows(linear.bias, spans))


def _inputs(linear: d.Linear, span: range) -> d.Linear:
    whole = linear.weight
    parts = zip(whole.names, whole.shapes, strict=True)
    names = tuple(_piece(name, shape, int(whole.transposed), span) for name, shape in parts)
    return replace(linear, weight=replace(whole, names=names, inputs=len(span)))


def _attention(fields: d.Fields, split: Split) -> d.Fields:
    heads, size = fields["heads"], fields["head_size"]
    own, groups = split.heads(heads), fields.get("cache_heads") or heads
    # Query heads keep their groups as far as they can. A cache head is repeated where they cannot.
    cached = [h * groups // heads for h in own[:: math.gcd(len(own), heads // groups)]]

    def spans(listed: list[int], first: int = 0) -> list[range]:
        runs = np.split(np.add(listed, first), np.flatnonzero(np.diff(listed) != 1) + 1)
        return [range(run[0] * size, (run[-1] + 1) * size) for run in runs]

    queries, keys = spans(list(own)), spans(cached)
    joined = queries + spans(cached, heads) + spans(cached, heads + groups)
    wanted = {"q": queries, "k": keys, "v": keys, "qkv": joined}
    return {
        **{key: _outputs(fields[key], some) for key, some in wanted.items() if key in fields},
        "out": _inputs(fields["out"], queries[0]),
        "heads": len(own),
        "cache_heads": len(cached),
        "distance_bias": _rows(fields.get("distance_bias"), [own]),
    }


def _feed_forward(fields: d.Fields, split: Split) -> d.Fields:
    """Of experts too: each rank has a slice of every one."""
    inner = fields["inner"]
    own = split.columns(inner)
    starts = range(0, inner * fields.get("count", 1), inner)
    spans = [range(start + own.start, start + own.stop) for start in starts]
    widened = {key: _outputs(fields[key], spans) for key in ("up", "gate") if fields.get(key)}
    return {**widened, "down": _inputs(fields["down"], own), "inner": len(own)}


def _sublayer(kind: str, fields: d.Fields, split: Split) -> d.Fields:
    own = (_attention if kind.endswith("attention") else _feed_forward)(fields, split)
    if adapter := fields.get("adapter"):
        span = split.columns(adapter.down.weight.inputs)
        up, down = _outputs(adapter.up, [span]), _inputs(adapter.down, span)
        own["adapter"] = replace(adapter, up=up, down=down)
    return fields | own


def share(records: list[d.Record], split: Split) -> list[d.Record]:
    starts = [index for index, (kind, _) in enumerate(records) if kind == "stack"]
    kept = []
    for first, end in zip(starts, [*starts[1:], None], strict=True):
        layer, stack = -1, records[first:end]
        own = split.layers(sum(kind == "self_attention" for kind, _ in stack))
        for kind, fields in stack:
            layer += kind == "self_attention"
            if kind in ("stack", "embedding", "head"):
                kept.append((kind, fields))
            elif layer in own:
                kept.append((kind, _sublayer(kind, fields, split) if split.tensor > 1 else fields))
    return complete_share(kept, split)


def complete_share(records: list[d.Record], split: Split) -> list[d.Record]:
    """From records whose layers are the rank's already: shares the vocabulary, and says so."""

    def changes(kind: str, fields: d.Fields) -> d.Fields:
        if kind == "stack":
            sizes = {"tensor_ranks": split.tensor, "stages": split.stages}
            return {**sizes, "rank": split.rank, "micro_batch": split.micro_batch}
        if kind == "embedding":
            table = _outputs(d.Linear(fields["table"]), [split.tokens(fields["vocabulary"])])
            return {"table": table.weight}
        if kind == "head":
            return {"weight": _outputs(fields["weight"], [split.tokens(fields["vocabulary"])])}
        if split.rank % split.tensor == 0:
            return {}
        # The ranks' results are summed, so only the first adds the bias.
        last = "out" if "out" in fields else "down"
        own = {last: replace(fields[last], bias=None)}
        if adapter := fields.get("adapter"):
            own["adapter"] = replace(adapter, down=replace(adapter.down, bias=None))
        return own

    if split.world == 1:
        return records
    return [(kind, fields | changes(kind, fields)) for kind, fields in records]
