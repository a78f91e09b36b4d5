"""The formats in which a matrix can be stored (docs/weights.md), and which matrix gets which."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..base._dtypes import DTYPES, STORED_DTYPES
from ..engine._description import FormatRule
from ._panels import GROUP, PANEL, write_floats, write_int4, write_int8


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
    "float32": Format(DTYPES["float32"], 32, write_floats),
    "float16": Format(DTYPES["float16"], 16, write_floats),
    "bfloat16": Format(DTYPES["bfloat16"], 16, write_floats),
    "bfloat16_dynamic": Format(DTYPES["bfloat16"], 16, write_floats),
    "int8": Format(STORED_DTYPES["uint8"], 8, write_int8),
    "int8_dynamic": Format(STORED_DTYPES["uint8"], 8, write_int8),
    "int4": Format(STORED_DTYPES["uint8"], 4, write_int4),
}
PRECISIONS = ("auto", *FORMATS)

# No later layer averages out the errors of these: they make the tokens, the logits or a choice of
# experts. A 4-bit table would make SmolLM2-135M's divergence from float32 1.6 times as large.
_SENSITIVE = {"embedding.table", "head.weight", "head.transform", "experts.router"}


def format_rule(precision: str | None) -> FormatRule | None:
    """Returns None where each matrix's dtype says all, so that `pack` is free to choose it."""
    if precision not in FORMATS or precision in DTYPES:
        return None
    if FORMATS[precision].bits < 8:
        return lambda matrix, uses: "int8_dynamic" if uses & _SENSITIVE else precision
    return lambda matrix, uses: precision
