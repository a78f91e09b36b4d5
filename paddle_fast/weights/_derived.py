"""Weights that no file holds as a description wants them, which are computed when read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..engine import _description as d


class DerivedName(str):
    """A weight's name that also says how to compute it from other weights."""

    source: d.Array


def derive(
    name: str, sources: Mapping[str, tuple[int, ...]], make: Callable[..., np.ndarray]
) -> str:
    """`sources` has the name and the shape of each of `make`'s arguments."""
    derived = DerivedName(name)
    derived.source = d.Array(tuple(sources), tuple(sources.values()), make)
    return derived


def stored_names(name: str) -> Iterator[str]:
    if not isinstance(name, DerivedName):
        yield name
        return
    for source in name.source.names:
        yield from stored_names(source)


def fused_columns(parts: Mapping[str, int], runs: int) -> dict[str, np.ndarray]:
    """Returns the columns of each part of a fused layer, given the number of each one's outputs.

    The layer has so many `runs` of columns, and each run has a share of every part.
    """
    sizes = np.array(list(parts.values()))
    shares = np.split(np.arange(sizes.sum()).reshape(runs, -1), sizes.cumsum()[:-1] // runs, axis=1)
    return dict(zip(parts, map(np.ravel, shares), strict=True))


def take_outputs(linear: d.Linear, label: str, columns: Sequence[int] | np.ndarray) -> d.Linear:
    """Returns the layer whose outputs are these outputs of `linear`, which is one stored matrix."""

    def take(weight: d.Weight, axis: int) -> str:
        (name,), (shape,) = weight.names, weight.shapes
        return derive(f"{name}[{label}]", {name: shape}, lambda whole: whole.take(columns, axis))

    whole, count = linear.weight, len(columns)
    weight = d.matrix(
        take(whole, 0 if whole.transposed else 1), whole.inputs, count, whole.transposed
    )
    return d.Linear(weight, linear.bias and d.vector(take(linear.bias, 0), count))
