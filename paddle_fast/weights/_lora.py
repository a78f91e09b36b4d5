"""Adds a low-rank update to a matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_ROWS = 256  # Adding this many rows at a time spares a second copy of the matrix.


class Update(NamedTuple):
    """With it, a layer's matrix [in, out] is `weight + scale * down @ up`."""

    name: str  # what an error calls it
    down: np.ndarray  # [in, rank]
    up: np.ndarray  # [rank, out]
    scale: float
    magnitude: np.ndarray | None = None  # [out]; DoRA then scales each column to this length


def merged(name: str, weight: np.ndarray, update: Update, transposed: bool) -> np.ndarray:
    """Returns a float32 copy of the weight with its update. A `transposed` one is [out, in]."""
    down, up = update.down.astype(np.float32), update.up.astype(np.float32) * update.scale
    left, right = (up.T, down.T) if transposed else (down, up)
    if weight.shape != (shape := (len(left), right.shape[1])):
        raise ValueError(
            f"{update.name} is for a matrix of the shape {list(shape)}, but the base model's "
            f"{name} has the shape {list(weight.shape)}"
        )
    if weight.dtype.kind in "iub":
        raise ValueError(f"the weight {name} is {weight.dtype}; it must be a float type")
    result = weight.astype(np.float32)
    for first in range(0, len(result), _ROWS):
        result[first : first + _ROWS] += left[first : first + _ROWS] @ right
    if update.magnitude is not None:
        columns = result.T if transposed else result
        lengths = np.sqrt(np.einsum("io,io->o", columns, columns, dtype=np.float64))
        columns *= (update.magnitude.astype(np.float64) / lengths).astype(np.float32)
    return result
