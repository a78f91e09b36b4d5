"""Keys and values that outlive a call: those of a hand-written loop, or of a conversation."""

from __future__ import annotations

import numpy as np

from .._tensors import to_array, to_tensor
from ..models._packing import DTYPES, Slab
from ..ops._calls import Plane
from ._loaded import Loaded
from ._passes import cache_shapes


class Caches:
    """Zeroed room for `capacity` tokens of each row. On the CPU, memory is taken as it is used."""

    def __init__(self, model: Loaded, batch: int, capacity: int, dtype: str = "float32") -> None:
        self._description, self._place = model.description, model.place
        self.batch, self.capacity, self.dtype = batch, capacity, dtype
        self.tensors = [to_tensor(array, self._place) for array in self._zeros(capacity)]
        self.planes = [
            (Plane(index, "bhtd", 0), Plane(index, "bhtd", 1)) for index in range(len(self.tensors))
        ]

    def _zeros(self, capacity: int) -> list[np.ndarray]:
        slab, shapes = Slab(), cache_shapes(self._description, self.batch, capacity)
        try:
            return [slab.take(shape, DTYPES[self.dtype]) for shape in shapes]
        except (OSError, OverflowError):
            raise MemoryError(
                f"there is no memory to cache {self.batch} row(s) of {capacity} tokens"
            ) from None

    def grow(self, capacity: int) -> None:
        """Makes more room, and keeps what is cached."""
        arrays = self._zeros(capacity)
        for array, old in zip(arrays, self.tensors, strict=True):
            array[..., : self.capacity, :] = to_array(old)
        self.tensors = [to_tensor(array, self._place) for array in arrays]
        self.capacity = capacity
