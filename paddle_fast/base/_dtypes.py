"""The dtypes of weights and caches, by name."""

from __future__ import annotations

import ml_dtypes
import numpy as np

DTYPES = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
STORED_DTYPES = {**DTYPES, "uint8": np.dtype(np.uint8)}


def from_paddle(found: np.ndarray) -> np.ndarray:
    """Views uint16 as bfloat16, which is what Paddle means by it in a NumPy array."""
    return found.view(ml_dtypes.bfloat16) if found.dtype == np.uint16 else found
