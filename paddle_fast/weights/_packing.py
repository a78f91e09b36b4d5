"""Turns stored tensors into the arrays that the core reads (docs/weights.md)."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from ..base._dtypes import DTYPES
from ..base._slab import Slab
from ..engine._description import Array, Matrix, Weight
from ._derived import DerivedName
from ._formats import FORMATS
from ._panels import PANEL

# Matrices are converted in chunks of about this many elements, which stay in the cache.
_CHUNK = 1 << 18


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _CHUNK // array.shape[1])
    return (array[first : first + rows] for first in range(0, len(array), rows))


def _is_lossless(parts: list[np.ndarray], dtype: np.dtype) -> bool:
    def exact(chunk: np.ndarray) -> bool:
        return np.array_equal(chunk.astype(dtype).astype(chunk.dtype), chunk)

    with np.errstate(over="ignore"):
        return all(part.dtype == dtype or all(map(exact, _chunks(part))) for part in parts)


def _format_name(parts: list[np.ndarray], precision: str) -> str:
    if precision in FORMATS:
        return precision
    if precision == "auto":
        exact = (name for name in ("bfloat16", "float16") if _is_lossless(parts, DTYPES[name]))
        return next(exact, "float32")
    # Tensor cores round the activations to the weights' type, and float16 keeps three bits more.
    # Before compute capability 8.0 they have no bfloat16 at all.
    in_range = all(np.abs(chunk).max() <= 65504 for part in parts for chunk in _chunks(part))
    return "float16" if in_range else "bfloat16"


def _pack_matrix(weight: Matrix, parts: list[np.ndarray], precision: str, slab: Slab) -> np.ndarray:
    widths = weight.outputs if weight.aligned else [sum(weight.outputs)]
    panels = sum(-(-width // PANEL) for width in widths)
    kind = _format_name(parts, precision)
    stored = FORMATS[kind]
    packed = slab.take((panels, *stored.panel_shape(weight.inputs)), stored.dtype)
    column = 0
    for name, part in zip(weight.names, parts, strict=True):
        rest = part.T if weight.transposed else part
        column += -column % PANEL if weight.aligned else 0
        while rest.shape[1]:
            panel, first = divmod(column, PANEL)
            width = min(PANEL - first, rest.shape[1])
            try:
                stored.write(packed[panel], slice(first, first + width), rest[:, :width])
            except FloatingPointError:
                raise ValueError(
                    f"{name} holds {np.abs(part).max()}, which is too large for {kind}; "
                    "choose another precision"
                ) from None
            rest, column = rest[:, width:], column + width
    return packed


def read_tensor(name: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    if isinstance(name, DerivedName) and name.source.make:
        return name.source.make(*_read(name.source, tensors))
    return tensors[name]


def _read(weight: Weight, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    parts = [read_tensor(name, tensors) for name in weight.names]
    for name, shape, part in zip(weight.names, weight.shapes, parts, strict=True):
        if part.shape != shape:
            raise ValueError(
                f"the weight {name} has the shape {list(part.shape)}; the model's settings need "
                f"{list(shape)}"
            )
        if part.dtype not in (*DTYPES.values(), np.float64):
            raise ValueError(f"the weight {name} is {part.dtype}; it must be a float type")
    return parts


def _make_array(weight: Array, parts: list[np.ndarray]) -> np.ndarray:
    made = weight.make(*parts) if weight.make else np.concatenate(parts)
    return np.ascontiguousarray(made, np.float32)


def pack(
    weights: Iterable[Weight],
    tensors: Mapping[str, np.ndarray],
    precision: str | Callable[[Weight], str],
) -> Iterator[np.ndarray]:
    """Yields each weight's packed array, one at a time.

    `precision` is for the matrices that name no format. It is a format's name; "auto", for the
    narrowest dtype that loses no bit of a matrix; or "16-bit", for float16 unless a value is too
    large for it. A function gives each matrix its own.
    """
    slab = Slab()
    for weight in weights:
        if isinstance(weight, Matrix):
            own = precision if isinstance(precision, str) else precision(weight)
            yield _pack_matrix(weight, _read(weight, tensors), weight.format or own, slab)
        else:
            yield _make_array(weight, _read(weight, tensors))


def check_names(
    stored: Collection[str], needed: Collection[str], spare: Collection[str] = ()
) -> None:
    """Raises if a needed weight is not stored, or if a stored one is neither needed nor `spare`."""
    missing = sorted(set(needed) - set(stored))
    stray = sorted(set(stored) - set(needed) - set(spare))
    for names, fault in [(missing, "lacks"), (stray, "has no use for")]:
        if names:
            subject = "the checkpoint" if fault == "lacks" else "the model"
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise ValueError(
                f"{subject} {fault} the weights {', '.join(names[:3])}{more}; the checkpoint and "
                "the model's settings must match"
            )
