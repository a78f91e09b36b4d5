"""Allocates the arrays of weights and caches."""

from __future__ import annotations

import contextlib
import math
import mmap

import numpy as np


class Slab:
    """Hands out zeroed arrays from large mappings, whose pages take memory once they are written.

    Weights want `huge_pages`: a step reads them all, and would miss the TLB on every 4 KB page.
    A cache does not, since its first token would touch a 2 MB page for every head.
    """

    _SIZE = 256 << 20

    def __init__(self, huge_pages: bool = True) -> None:
        self._advice = mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE
        self._free = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size > self._free.size:
            mapping = mmap.mmap(-1, max(size, self._SIZE), mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # A kernel without huge pages.
                mapping.madvise(self._advice)
            self._free = np.frombuffer(mapping, np.uint8)
        taken, self._free = self._free[:size], self._free[-(-size // 64) * 64 :]
        return taken.view(dtype).reshape(shape)
