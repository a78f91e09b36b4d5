"""Allocates the arrays of weights and caches."""

from __future__ import annotations

import contextlib
import math
import mmap
from typing import Any

import numpy as np


class Slab:
    """Hands out zeroed arrays from large mappings, which the kernel can back with huge pages.

    A step reads every weight once, so with 4 KB pages it would miss the TLB on every page.
    """

    _SIZE = 256 << 20

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size > self._free.size:
            mapping = mmap.mmap(-1, max(size, self._SIZE), mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # A kernel without huge pages.
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(mapping, np.uint8)
        taken, self._free = self._free[:size], self._free[-(-size // 64) * 64 :]
        return taken.view(dtype).reshape(shape)
