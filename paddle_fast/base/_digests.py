"""SHA-256 digests of things that are too large to copy."""

from __future__ import annotations

import ctypes
import hashlib
import math
from pathlib import Path
from typing import Any


def of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def of_tensor(tensor: Any) -> str:
    """Of a contiguous tensor's bytes. On the CPU they are read where they lie."""
    if not tensor.place.is_cpu_place():
        return hashlib.sha256(tensor.numpy()).hexdigest()
    size = math.prod(tensor.shape) * tensor.element_size()
    return hashlib.sha256((ctypes.c_char * size).from_address(tensor.data_ptr())).hexdigest()
