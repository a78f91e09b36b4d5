"""Cuts a model down to one rank's share: its records, and the slices of tensors that they name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..base._dtypes import from_paddle
from ..base._lazy import LazyArrays
from ..engine import _description as d
from ..engine._split import Split
from ._derived import DerivedName
from ._packing import read_tensor


class SliceName(str):
    """A weight's name that also says which block of which stored tensor it stands for."""

    whole: str
    whole_shape: tuple[int, ...]
    block: tuple[slice, ...]


def whole_name(name: str) -> str:
    return name.whole if isinstance(name, SliceName) else name


def _slice_name(name: str, shape: tuple[int, ...], axis: int, span: range) -> SliceName:
    sliced = SliceName(f"{name}[{':, ' * axis}{span.start}:{span.stop}]")
    sliced.whole, sliced.whole_shape = name, shape
    sliced.block = (*[slice(None)] * axis, slice(span.start, span.stop))
    return sliced


def _read_slice(tensors: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if not isinstance(name, SliceName):
        return tensors[name]
    if isinstance(name.whole, DerivedName) or not hasattr(tensors, "sliceable"):
        stored = read_tensor(name.whole, tensors)
    else:
        stored = tensors.sliceable(name.whole)
    shape = list(stored.shape if isinstance(stored, np.ndarray) else stored.get_shape())
    if shape != list(name.whole_shape):
        raise ValueError(
            f"the weight {name.whole} has the shape {shape}; the model's settings need "
            f"{list(name.whole_shape)}"
        )
    return from_paddle(stored[name.block])


class SlicedArrays(LazyArrays):
    """Also looks up a SliceName. If `tensors` has a `sliceable` method, only the slice is read."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        super().__init__(tensors, partial(_read_slice, tensors))


@dataclass(frozen=True)
class _Rows:
    """Selects rows of what `make` returns. It compares by value, so a shared bias stays shared."""

    make: Callable[..., np.ndarray]
    spans: tuple[range, ...]

    def __call__(self, *stored: np.ndarray) -> np.ndarray:
        return self.make(*stored)[[row for span in self.spans for row in span]]


def _cut(weight: d.Weight, axis: int, spans: Iterable[range]) -> tuple[tuple[str, ...], list[int]]:
    """Returns the names and sizes of the slices that cover `spans` of tensors joined on `axis`."""
    names, sizes = [], []
    for span in spans:
        offset = 0
        for name, shape in zip(weight.names, weight.shapes, strict=True):
            if own := range(max(span.start - offset, 0), min(span.stop - offset, shape[axis])):
                names.append(_slice_name(name, shape, axis, own))
                sizes.append(len(own))
            offset += shape[axis]
    return tuple(names), sizes


def _slice_rows(array: d.Array | None, spans: list[range]) -> d.Array | None:
    if array is None:
        return None
    if array.make:
        return replace(array, make=_Rows(array.make, tuple(spans)))
    names, sizes = _cut(array, 0, spans)
    return d.Array(names, tuple((size, *array.shapes[0][1:]) for size in sizes))


def _slice_outputs(linear: d.Linear, spans: list[range]) -> d.Linear:
    names, sizes = _cut(linear.weight, 0 if linear.weight.transposed else 1, spans)
    weight = replace(linear.weight, names=names, outputs=tuple(sizes))
    return d.Linear(weight, _slice_rows(linear.bias, spans))


def _slice_inputs(linear: d.Linear, span: range) -> d.Linear:
    whole = linear.weight
    parts = zip(whole.names, whole.shapes, strict=True)
    names = tuple(_slice_name(name, shape, int(whole.transposed), span) for name, shape in parts)
    return replace(linear, weight=replace(whole, names=names, inputs=len(span)))


def _attention(fields: d.Fields, split: Split) -> d.Fields:
    heads, size = fields["heads"], fields["head_size"]
    own, groups = split.heads(heads), fields.get("cache_heads") or heads
    # Each cache head must serve equally many of the rank's query heads, so some may be repeated.
    cached = [h * groups // heads for h in own[:: math.gcd(len(own), heads // groups)]]

    def spans(listed: list[int], first: int = 0) -> list[range]:
        runs = np.split(np.add(listed, first), np.flatnonzero(np.diff(listed) != 1) + 1)
        return [range(run[0] * size, (run[-1] + 1) * size) for run in runs]

    queries, keys = spans(list(own)), spans(cached)
    joined = queries + spans(cached, heads) + spans(cached, heads + groups)
    wanted = {"q": queries, "k": keys, "v": keys, "qkv": joined}
    return {
        **{key: _slice_outputs(fields[key], some) for key, some in wanted.items() if key in fields},
        "out": _slice_inputs(fields["out"], queries[0]),
        "heads": len(own),
        "cache_heads": len(cached),
        "distance_bias": _slice_rows(fields.get("distance_bias"), [own]),
    }


def _feed_forward(fields: d.Fields, split: Split) -> d.Fields:
    """Slices the inner columns. With experts, each rank gets a slice of every expert."""
    inner = fields["inner"]
    own = split.columns(inner)
    starts = range(0, inner * fields.get("count", 1), inner)
    spans = [range(start + own.start, start + own.stop) for start in starts]
    widened = {key: _slice_outputs(fields[key], spans) for key in ("up", "gate") if fields.get(key)}
    return {**widened, "down": _slice_inputs(fields["down"], own), "inner": len(own)}


def _sublayer(kind: str, fields: d.Fields, split: Split) -> d.Fields:
    own = (_attention if kind.endswith("attention") else _feed_forward)(fields, split)
    if adapter := fields.get("adapter"):
        span = split.columns(adapter.down.weight.inputs)
        up, down = _slice_outputs(adapter.up, [span]), _slice_inputs(adapter.down, span)
        own["adapter"] = replace(adapter, up=up, down=down)
    return fields | own


def share(records: list[d.Record], split: Split) -> list[d.Record]:
    """Returns the records of the rank's own layers, heads, inner columns and vocabulary."""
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
    """Finishes records whose layers are sliced already: slices the vocabulary, adds the split."""

    def changes(kind: str, fields: d.Fields) -> d.Fields:
        if kind == "stack":
            sizes = {"tensor_ranks": split.tensor, "stages": split.stages}
            return {**sizes, "rank": split.rank, "micro_batch": split.micro_batch}
        if kind == "embedding":
            tokens = split.tokens(fields["vocabulary"])
            return {"table": _slice_outputs(d.Linear(fields["table"]), [tokens]).weight}
        if kind == "head":
            tokens = split.tokens(fields["vocabulary"])
            return {"weight": _slice_outputs(fields["weight"], [tokens])}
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
