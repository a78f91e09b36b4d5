"""A model as data: records that name a checkpoint's tensors, and their text for the core."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ._records import read_records, record

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Matrix:
    """Names stored matrices that are joined side by side. `outputs` has one width for each name."""

    names: tuple[str, ...]
    inputs: int
    outputs: tuple[int, ...]
    transposed: bool  # stored as [out, in]
    aligned: bool = False  # Each matrix starts a new panel, as the experts' must.
    format: str | None = None  # `serialise` sets it. None leaves it to the packed dtype.

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(n, self.inputs) if self.transposed else (self.inputs, n) for n in self.outputs]


@dataclass(frozen=True)
class Array:
    """A float32 array that `make` computes from the stored ones. By default it joins them."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    make: Callable[..., np.ndarray] | None = None


Weight = Matrix | Array
Fields = dict[str, Any]
Record = tuple[str, Fields]
# Names a matrix's format, given the fields that use it, such as "feed_forward.up".
FormatRule = Callable[[Matrix, set[str]], str]


def matrix(name: str, inputs: int, outputs: int, transposed: bool = False) -> Matrix:
    return Matrix((name,), inputs, (outputs,), transposed)


def vector(name: str, size: int) -> Array:
    return Array((name,), ((size,),))


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Array | None = None

    def fields(self, key: str) -> Fields:
        return {key: self.weight, f"{key}.bias": self.bias}


def linear(name: str, inputs: int, outputs: int, bias: bool, transposed: bool) -> Linear:
    """Describes a layer that is stored as `name`.weight and, if it has a `bias`, `name`.bias."""
    weight = matrix(f"{name}.weight", inputs, outputs, transposed)
    return Linear(weight, vector(f"{name}.bias", outputs) if bias else None)


@dataclass(frozen=True)
class Norm:
    kind: str  # layer or rms
    epsilon: float
    gain: Array | None
    bias: Array | None = None

    def fields(self, key: str) -> Fields:
        parts = {"epsilon": self.epsilon, "gain": self.gain, "bias": self.bias}
        return {key: self.kind, **{f"{key}.{part}": value for part, value in parts.items()}}


@dataclass(frozen=True)
class Adapter:
    """Computes y + g(norm(y)) if `position` is pre, else y + norm(g(y)); g = down(silu(up))."""

    up: Linear
    down: Linear
    norm: Norm
    position: str

    def fields(self, key: str) -> Fields:
        return {
            key: self.position,
            f"{key}.inner": self.down.weight.inputs,
            **self.up.fields(f"{key}.up"),
            **self.down.fields(f"{key}.down"),
            **self.norm.fields(f"{key}.norm"),
        }


@dataclass(frozen=True)
class Transform:
    """Computes norm(activation(linear(x))), between a stack's final norm and its head."""

    linear: Linear
    activation: str = "none"
    norm: Norm | None = None

    def fields(self, key: str) -> Fields:
        own = {"inner": sum(self.linear.weight.outputs), "activation": self.activation}
        return {**own, **self.linear.fields(key), **(self.norm.fields("norm") if self.norm else {})}


def _side_by_side(parts: list[Linear], aligned: bool = False) -> Linear:
    first = parts[0].weight
    names = tuple(name for part in parts for name in part.weight.names)
    outputs = tuple(width for part in parts for width in part.weight.outputs)
    biases = tuple(name for part in parts if part.bias for name in part.bias.names)
    bias = Array(biases, tuple((width,) for width in outputs)) if biases else None
    return Linear(Matrix(names, first.inputs, outputs, first.transposed, aligned), bias)


def stack(
    width: int,
    final_norm: Norm | None,
    memory_width: int | None = None,
    bidirectional_prompts: bool = False,
) -> Record:
    fields = {"width": width, "memory_width": memory_width, "final_norm": final_norm}
    return "stack", {**fields, "bidirectional_prompts": bidirectional_prompts or None}


def embedding(
    table: Matrix,
    scale: float = 1.0,
    positions: Array | None = None,
    zero_id: int | None = None,
    norm: Norm | None = None,
    types: Array | None = None,
) -> Record:
    """`table` maps the width to the vocabulary, as a tied head does."""
    fields = {"table": table, "vocabulary": sum(table.outputs), "scale": scale, "zero_id": zero_id}
    return "embedding", {**fields, "positions": positions, "types": types, "norm": norm}


def attention(
    kind: str,
    heads: int,
    head_size: int,
    scale: float,
    projections: Iterable[Linear],
    **parts: Norm | Adapter | Array | float | None,
) -> Record:
    """`kind` is self or cross, and `projections` are q, k, v and out, or qkv and out.

    `parts` are the record's optional fields (docs/formats.md).
    """
    linears = list(projections)
    keys = ["q", "k", "v", "out"] if len(linears) == 4 else ["qkv", "out"]
    fields = {"heads": heads, "head_size": head_size, "scale": scale}
    return f"{kind}_attention", {**fields, **dict(zip(keys, linears, strict=True)), **parts}


def feed_forward(
    activation: str,
    up: Linear,
    down: Linear,
    gate: Linear | None = None,
    **parts: Norm | Adapter | None,
) -> Record:
    """Computes down(activation(up(x)) * gate(x)). `parts` are the sublayer's norms and adapter."""
    fields = {"inner": down.weight.inputs, "activation": activation}
    return "feed_forward", {**fields, "up": up, "down": down, "gate": gate, **parts}


def experts(
    activation: str,
    router: Linear,
    chosen: int,
    ups: list[Linear],
    downs: list[Linear],
    capacity: int | None = None,
    **norms: Norm | None,
) -> Record:
    """Sums down(activation(up(x))) of the `chosen` likeliest experts, weighted by probability."""
    sizes = {"count": len(ups), "chosen": chosen, "inner": downs[0].weight.inputs}
    up, down = (_side_by_side(linears, aligned=True) for linears in (ups, downs))
    linears = {"router": router, "up": up, "down": down}
    return "experts", {**sizes, "capacity": capacity, "activation": activation, **linears, **norms}


def head(
    projection: Linear,
    scale: float = 1.0,
    soft_cap: float | None = None,
    transform: Transform | None = None,
) -> Record:
    fields = {"weight": projection, "vocabulary": sum(projection.weight.outputs)}
    return "head", {**fields, "scale": scale, "soft_cap": soft_cap, "transform": transform}


def with_cache_precision(description: str, precision: str) -> str:
    """The description of the same model, whose own caches have that precision."""
    first, _, rest = description.partition("\n")
    ((kind, fields),) = read_records(first)
    stated = None if precision == "float32" else precision  # The default is left out.
    return f"{record(kind, {**fields, 'cache_precision': stated})}\n{rest}"


def _with_joined_qkv(fields: Fields) -> Fields:
    parts = [fields[key] for key in "qkv" if key in fields]
    if len({part.bias is None for part in parts}) != 1:
        return fields
    rest = {key: value for key, value in fields.items() if key not in ("q", "k", "v")}
    return {**rest, "qkv": _side_by_side(parts)}


def _flat(fields: Fields) -> Fields:
    flat: Fields = {}
    for key, value in fields.items():
        composite = isinstance(value, Linear | Norm | Adapter | Transform)
        flat |= value.fields(key) if composite else {key: value}
    return flat


def serialise(
    records: Iterable[Record], join_qkv: bool = True, format_rule: FormatRule | None = None
) -> tuple[str, list[Weight]]:
    """Returns the description's text and the weights that it numbers, each listed once."""
    flat = [
        (kind, _flat(_with_joined_qkv(fields) if join_qkv and kind == "self_attention" else fields))
        for kind, fields in records
    ]
    uses: dict[Weight, set[str]] = {}
    for kind, fields in flat:
        for key, value in fields.items():
            if isinstance(value, Matrix | Array):
                uses.setdefault(value, set()).add(f"{kind}.{key}")
    numbers = {weight: number for number, weight in enumerate(uses)}
    weights = [
        replace(w, format=format_rule(w, uses[w])) if format_rule and isinstance(w, Matrix) else w
        for w in uses
    ]
    lines = [record("model", {"version": FORMAT_VERSION})]
    for kind, fields in flat:
        for key, value in list(fields.items()):
            if isinstance(value, Matrix | Array):
                fields[key] = numbers[value]
                if isinstance(weight := weights[numbers[value]], Matrix):
                    fields[f"{key}.format"] = weight.format
        lines.append(record(kind, fields))
    return "\n".join(lines), weights
