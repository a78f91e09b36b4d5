"""Keys and values that outlive a call, for a hand-written loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base._devices import Place, find_place, is_cpu, name_of
from ..base._dtypes import DTYPES
from ..base._slab import Slab
from ..base._tensors import to_array, to_tensor
from ..engine import _core
from ..engine._requests import Plane
from ._loaded import Loaded


class Caches:
    """Zeroed room for `capacity` tokens of each row. On the CPU, memory is taken as it is used."""

    def __init__(self, model: Loaded, batch: int, capacity: int, dtype: str | None = None) -> None:
        self._facts, self._device = model.facts, name_of(model.place)
        self.batch, self.capacity = batch, capacity
        self.dtype = dtype or model.facts.cache_precision
        self.used = 0  # The owner sets this: only so many slots survive pickling.
        self._allocate()
        self.planes = [
            (Plane(index, "bhtd", 0), Plane(index, "bhtd", 1)) for index in range(len(self.tensors))
        ]

    def __getstate__(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        return {**vars(self), "tensors": None, "_arrays": None}, self._contents()

    def __setstate__(self, state: tuple[dict[str, Any], list[np.ndarray]]) -> None:
        vars(self).update(state[0])
        self._allocate(state[1])

    def _contents(self) -> list[np.ndarray]:
        return [array[..., : self.used, :] for array in self._arrays or map(to_array, self.tensors)]

    def _allocate(self, contents: Sequence[np.ndarray] = ()) -> None:
        place = find_place(self._device)
        arrays = self._zeros(place)
        for array, kept in zip(arrays, contents, strict=False):
            array[..., : self.used, :] = kept
        self.tensors = [to_tensor(array, place) for array in arrays]
        self._arrays = arrays if is_cpu(place) else []  # CPU tensors share the arrays' memory.

    def _zeros(self, place: Place) -> list[np.ndarray]:
        capacity = self.capacity
        slab, shapes = Slab(huge_pages=False), self._facts.cache_shapes(self.batch, capacity)
        if is_cpu(place):
            size = sum(map(math.prod, shapes)) * DTYPES[self.dtype].itemsize
            _core.check_memory(f"caches for {self.batch} row(s) of {capacity} tokens", size)
        try:
            return [slab.take(shape, DTYPES[self.dtype]) for shape in shapes]
        except (OSError, OverflowError):
            raise MemoryError(
                f"there is no memory to cache {self.batch} row(s) of {capacity} tokens"
            ) from None
