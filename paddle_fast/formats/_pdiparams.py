"""The file in which Paddle saves a graph's tensors, end to end."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import paddle
from paddle.base.proto import framework_pb2

from ..base._slab import Slab
from ..engine._checksums import ChecksumReader

# Before each tensor Paddle writes a version, a count of offset tables, another version, and
# the size of the description that comes between this and the values.
_HEADER = struct.Struct("<IQII")
_LONGEST_DESCRIPTION = 256


def _read_tensor_description(file: BinaryIO | ChecksumReader, damaged: str) -> bytes:
    """Reads all that comes before a tensor's values, and returns its protobuf message."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or any(_HEADER.unpack(header)[:3]):
        raise ValueError(damaged)
    size = _HEADER.unpack(header)[3]
    if len(description := file.read(min(size, _LONGEST_DESCRIPTION))) < size:
        raise ValueError(damaged)
    return description


def require_whole(path: Path) -> None:
    """Raises unless the file ends where one of its tensors does."""
    core = paddle.base.core
    damaged, size = f"{path.name} is cut short", path.stat().st_size
    message = framework_pb2.VarType.TensorDesc  # type: ignore[attr-defined]
    with path.open("rb") as file:
        while True:
            tensor = message.FromString(_read_tensor_description(file, damaged))
            element = core.size_of_dtype(core.VarDesc.VarType(tensor.data_type))
            if file.seek(math.prod(tensor.dims) * element, 1) == size:
                return


def read(
    path: Path, tensors: Iterable[tuple[np.dtype, tuple[int, ...]]], checksum: int | None
) -> Iterator[np.ndarray]:
    """Yields an array of each dtype and shape. After the last, it compares any `checksum`."""
    damaged = (
        f"{path} is damaged, is cut short, or belongs to another export; copy the folder again, or "
        "export the checkpoint again"
    )
    with path.open("rb") as opened:
        file, slab = ChecksumReader(opened, checksum is not None), Slab()
        for dtype, shape in tensors:
            array = slab.take(shape, dtype)
            _read_tensor_description(file, damaged)
            if file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
                raise ValueError(damaged)
            yield array
        if file.read(1) or checksum not in (None, file.crc):
            raise ValueError(damaged)
