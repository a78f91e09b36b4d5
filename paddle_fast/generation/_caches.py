"""Keys and values that outlive a call: those of a hand-written loop, or of a conversation."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..base._devices import is_cpu, place_of
from ..base._dtypes import DTYPES
from ..base._slab import Slab
from ..base._tensors import Portable, to_array, to_tensor
from ..engine import _core
from ..engine._calls import Plane
from ._loaded import Loaded
from ._passes import cache_shapes


class Caches:
    """Zeroed room for `capacity` tokens of each row. On the CPU, memory is taken as it is used."""

    def __init__(self, model: Loaded, batch: int, capacity: int, dtype: str = "float32") -> None:
        self._description = model.description
        self.batch, self.capacity, self.dtype = batch, capacity, dtype
        self.tensors = [to_tensor(a, model.place) for a in self._zeros(capacity, model.place)]
        self.planes = [
            (Plane(index, "bhtd", 0), Plane(index, "bhtd", 1)) for index in range(len(self.tensors))
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "tensors": Portable(self.tensors)}

    def _zeros(self, capacity: int, place: Any) -> list[np.ndarray]:
        slab, shapes = Slab(), cache_shapes(self._description, self.batch, capacity)
        if is_cpu(place):
            size = sum(map(math.prod, shapes)) * DTYPES[self.dtype].itemsize
            _core.check_memory(f"caches for {self.batch} row(s) of {capacity} tokens", size)
        try:
            return [slab.take(shape, DTYPES[self.dtype]) for shape in shapes]
        except (OSError, OverflowError):
            raise MemoryError(
                f"there is no memory to cache {self.batch} row(s) of {capacity} tokens"
            ) from None

    def grow(self, capacity: int) -> None:
        """Makes more room, and keeps what is cached."""
        arrays = self._zeros(capacity, place := place_of(self.tensors[0]))
        for array, old in zip(arrays, self.tensors, strict=True):
            array[..., : self.capacity, :] = to_array(old)
        self.tensors = [to_tensor(array, place) for array in arrays]
        self.capacity = capacity
