"""Keeps a job's finished lines beside its output, so that a killed job can resume."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ._output import is_replaced

_HEADING = b"The progress of paddle-fast translate"


def _open_safely(path: str | Path, flags: int) -> int:
    """Follows no link, waits for no pipe, and makes a new file private."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


class _Record(NamedTuple):
    """Some entries, and the first and last line of the chunk that they belong to."""

    first: int
    last: int
    entries: dict[str, Any]


def _reopened(file: BinaryIO) -> BinaryIO:
    """Returns a file at the same place, which stays open when `file` is closed."""
    copy = open(os.dup(file.fileno()), "rb")  # noqa: SIM115
    copy.seek(len(_HEADING))
    return copy


def _records(file: BinaryIO) -> Iterator[_Record]:
    with file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # A kill can cut a line short.
                first, last, entries = json.loads(line)
                yield _Record(int(first), int(last), entries)


class Journal:
    """Each process appends to a new file of its own, and reads all that its user has there.

    A file's chunks are in order, so only those around the current chunk are held in memory.
    Nothing is kept without an output file, or where its folder takes no other file.
    """

    def __init__(self, output: Path | None, rank: int) -> None:
        self._output, self._rank = output or Path(), rank
        folder, rights = self._output.parent, os.R_OK | os.W_OK | os.X_OK
        has_room = os.path.isdir(folder) and os.access(folder, rights, effective_ids=True)
        has_name = len(os.fsencode(self._output.name)) < 240  # A name may have 255 bytes.
        self.is_kept = has_room and has_name and is_replaced(output)
        self._own: tuple[Path, int] | None = None
        self._earlier: list[tuple[Iterator[_Record], list[_Record]]] | None = None

    def _files(self) -> Iterator[tuple[Path, BinaryIO]]:
        """Yields this user's journals of the output, each open and positioned after its heading."""
        pattern = re.escape(self._output.name) + r"\.progress\d+"
        for path in self._output.parent.iterdir() if self.is_kept else []:
            if not re.fullmatch(pattern, path.name):
                continue
            with contextlib.suppress(OSError), open(path, "rb", opener=_open_safely) as file:
                found = os.fstat(file.fileno())
                ours = stat.S_ISREG(found.st_mode) and found.st_uid == os.geteuid()
                if ours and file.read(len(_HEADING)) == _HEADING:
                    yield path, file

    def _create(self) -> tuple[Path, int]:
        numbers = itertools.count(self._rank)
        while True:
            path = Path(f"{self._output}.progress{next(numbers)}")
            with contextlib.suppress(FileExistsError):
                return path, _open_safely(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)

    def read(self, first: int = 1, last: float = math.inf) -> dict[str, Any]:
        """Returns earlier jobs' entries for these lines, and perhaps more. Calls go in order."""
        if self._earlier is None:
            self._earlier = [(_records(_reopened(file)), []) for _, file in self._files()]
        entries: dict[str, Any] = {}
        for records, held in self._earlier:
            held[:] = [record for record in held if record.last >= first]
            while not (held and held[-1].first > last) and (following := next(records, None)):
                held.append(following)
            for record in held:
                entries |= record.entries
        return entries

    def add(self, first: int, last: int, entries: Mapping[str, object]) -> None:
        if self.is_kept and entries:
            heading = b"" if self._own else _HEADING
            self._own = self._own or self._create()
            with open(self._own[1], "wb", closefd=False) as file:
                file.write(heading + b"\n" + json.dumps([first, last, entries]).encode())

    def remove(self) -> None:
        paths = [path for path, _ in self._files()]
        if self._own:  # Some mounts give a new file to another user.
            paths.append(self._own[0])
            os.close(self._own[1])
        for path in paths:
            path.unlink(missing_ok=True)
