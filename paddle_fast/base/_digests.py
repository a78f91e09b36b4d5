"""SHA-256 digests of files and tensors that are too large to copy."""

from __future__ import annotations

import ctypes
import hashlib
import math
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle import Tensor


def of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def of_tensor(tensor: Tensor) -> str:
    """Digests a contiguous tensor's bytes. On the CPU they are read without a copy."""
    if not tensor.place.is_cpu_place():
        return hashlib.sha256(tensor.numpy()).hexdigest()  # type: ignore[arg-type]
    size = math.prod(tensor.shape) * tensor.element_size()
    return hashlib.sha256((ctypes.c_char * size).from_address(tensor.data_ptr())).hexdigest()
