"""The checksums of an export's data files. The core computes and compares them, as for C."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from . import _core
from ._records import record

MANIFEST, CHECKSUMS = "paddle_fast.json", "paddle_fast.checksums"

# A piece of this size is still in the processor's cache when its checksum is taken.
_PIECE = 1 << 18


@functools.cache
def _library() -> ctypes.CDLL:
    library = _core.opened()
    library.pf_checksum.argtypes = ctypes.c_uint32, ctypes.c_void_p, ctypes.c_int64
    library.pf_checksum.restype = ctypes.c_uint32
    library.pf_last_error.restype = ctypes.c_char_p
    return library


class ChecksumReader:
    """Reads a file, and keeps the CRC-32C of all that it has read."""

    def __init__(self, file: BinaryIO, sums: bool = True) -> None:
        """Without `sums`, for a file that has no checksum, `crc` stays 0."""
        self._file, self.crc = file, 0
        self._add = _library().pf_checksum if sums else lambda *_: 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self.crc = self._add(self.crc, data, len(data))
        return data

    def readinto(self, target: memoryview) -> int:
        """`target` is a flat, writable view of bytes."""
        filled = 0
        start = ctypes.addressof(ctypes.c_char.from_buffer(target)) if target else 0
        while got := self._file.readinto(target[filled : filled + _PIECE]):  # type: ignore[attr-defined]
            self.crc = self._add(self.crc, start + filled, got)
            filled += got
        return filled


def write(folder: Path, names: Iterable[str], version: int) -> None:
    lines = [record("checksums", {"version": version})]
    for name in names:
        with (folder / name).open("rb") as file:
            reader = ChecksumReader(file)
            while reader.read(_PIECE):
                pass
            lines.append(record("file", {"name": name, "bytes": file.tell(), "crc32c": reader.crc}))
    body = "".join(f"{line}\n" for line in lines).encode()
    own = _library().pf_checksum(0, body, len(body))
    (folder / CHECKSUMS).write_bytes(body + b"end crc32c=%010d\n" % own)


def are_due(folder: Path) -> bool:
    """Whether the folder has checksums, or a manifest which shows that they have been lost."""
    manifest = folder / MANIFEST
    is_listed = manifest.is_file() and CHECKSUMS.encode() in manifest.read_bytes()
    return is_listed or (folder / CHECKSUMS).exists()


def listed_files(folder: Path, version: int) -> list[str]:
    """The files that have checksums of this format version. It checks nothing."""
    path = folder / CHECKSUMS
    text = path.read_text(errors="replace") if path.is_file() else ""
    names = re.findall(r"^file name=(\S+)", text, re.M)
    return [CHECKSUMS, *names] if re.search(rf"checksums version={version}\b", text) else []


def _raise_for(status: int) -> None:
    if status != 0:
        raise _core.ERRORS[status](os.fsdecode(_library().pf_last_error()))


def check(folder: Path) -> None:
    _raise_for(_library().pf_folder_check(os.fsencode(folder)))


def check_small_files(folder: Path) -> int:
    """Checks all but the weights, whose reader must compare them with the checksum returned."""
    due = ctypes.c_uint32()
    _raise_for(_library().pf_folder_check_small_files(os.fsencode(folder), ctypes.byref(due)))
    return due.value
