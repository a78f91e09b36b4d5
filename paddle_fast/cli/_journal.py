"""Keeps a job's finished lines beside its output, so that a killed job can resume."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from ._files import is_replaced

_HEADING = b"The progress of paddle-fast translate"


def _open_safely(path: str | Path, flags: int) -> int:
    """Follows no link, waits for no pipe, and makes a new file private."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


class Journal:
    """Each process appends to a new file of its own, and reads all that its user has there.

    Nothing is kept without an output file, or where its folder takes no other file.
    """

    def __init__(self, output: Path | None, rank: int) -> None:
        self._output, self._rank = output or Path(), rank
        folder, rights = self._output.parent, os.R_OK | os.W_OK | os.X_OK
        has_room = os.path.isdir(folder) and os.access(folder, rights, effective_ids=True)
        has_name = len(os.fsencode(self._output.name)) < 240  # A name may have 255 bytes.
        self.is_kept = has_room and has_name and is_replaced(output)
        self._own: tuple[Path, int] | None = None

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

    def read(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for _, file in self._files():
            for line in file:
                with contextlib.suppress(ValueError):  # A kill can cut a line short.
                    entries |= json.loads(line)
        return entries

    def add(self, entries: Mapping[str, object]) -> None:
        if self.is_kept and entries:
            heading = b"" if self._own else _HEADING
            self._own = self._own or self._create()
            with open(self._own[1], "wb", closefd=False) as file:
                file.write(heading + b"\n" + json.dumps(entries).encode())

    def remove(self) -> None:
        paths = [path for path, _ in self._files()]
        if self._own:  # Some mounts give a new file to another user.
            paths.append(self._own[0])
            os.close(self._own[1])
        for path in paths:
            path.unlink(missing_ok=True)
