"""The formats in which a matrix can be stored (docs/weights.md), and which matrix gets which."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..base._dtypes import DTYPES, STORED_DTYPES
from ..engine._description import FormatRule

PANEL = 64  # A packed matrix is cut into panels of this many output columns.
GROUP = 64  # In a quantised matrix, this many inputs of a column share one scale.


def _round_into(panel: np.ndarray, columns: slice, values: np.ndarray) -> None:
    with np.errstate(over="raise"):
        panel[:, columns] = values.astype(panel.dtype)


def _quantise_into(panel: np.ndarray, columns: slice, values: np.ndarray) -> None:
    """Writes `values` [inputs, columns] and their scales into a panel of an 8-bit matrix."""
    inputs, width = values.shape
    groups = np.zeros((width, len(panel), GROUP), np.float32)
    with np.errstate(over="raise", invalid="ignore"):  # A NaN makes its group's scale NaN.
        groups.reshape(width, -1)[:, :inputs] = values.T
        # Rounded to bfloat16, a scale is at most 1/256 smaller, so no value passes 127.5.
        largest = np.maximum(np.abs(groups).max(axis=2), 1e-30)
        scales = (largest / 127).astype(DTYPES["bfloat16"])
        groups /= scales.astype(np.float32)[:, :, None]
        pairs = np.rint(groups, out=groups).astype(np.int8).view(np.uint16)
    words = panel.view(np.uint16).reshape(len(panel), GROUP // 2 + 1, PANEL)
    words[:, :-1, columns] = pairs.transpose(1, 2, 0)
    words[:, -1, columns] = scales.view(np.uint16).T


@dataclass(frozen=True)
class Format:
    """A row of `kFormats` in core/kernels/matrix.h, and the function that fills a panel."""

    dtype: np.dtype
    bits: int
    write: Callable[[np.ndarray, slice, np.ndarray], None]

    def panel_shape(self, inputs: int) -> tuple[int, int]:
        if self.dtype in DTYPES.values():
            return inputs, PANEL
        return -(-inputs // GROUP), (GROUP * self.bits // 8 + 2) * PANEL


FORMATS = {
    "float32": Format(DTYPES["float32"], 32, _round_into),
    "float16": Format(DTYPES["float16"], 16, _round_into),
    "bfloat16": Format(DTYPES["bfloat16"], 16, _round_into),
    "bfloat16_dynamic": Format(DTYPES["bfloat16"], 16, _round_into),
    "int8": Format(STORED_DTYPES["uint8"], 8, _quantise_into),
    "int8_dynamic": Format(STORED_DTYPES["uint8"], 8, _quantise_into),
}
PRECISIONS = ("auto", *FORMATS)


def format_rule(precision: str | None) -> FormatRule | None:
    """Returns None where each matrix's dtype says all, so that `pack` is free to choose it."""
    if precision not in FORMATS or precision in DTYPES:
        return None
    return lambda matrix, uses: precision
