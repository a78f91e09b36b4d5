"""The command's output."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from ..base import _replacing

Write = Callable[[str], None]


def _descriptor(path: Path) -> tuple[int, int] | None:
    """Returns the process and descriptor number, if `path` leads to one as /dev/stderr does."""
    for _ in range(40):  # Linux follows no more links.
        folder = os.path.realpath(path.parent)
        if found := re.fullmatch(r"/proc/(\d+)(?:/task/\d+)?/fd/(\d+)", f"{folder}/{path.name}"):
            return int(found[1]), int(found[2])
        if not path.is_symlink():
            break
        path = folder / path.readlink()
    return None


def is_replaced(path: Path | None) -> bool:
    """Says whether output replaces the file, which it cannot for a pipe, device or descriptor."""
    return bool(path and not _descriptor(path) and (path.is_file() or not path.exists()))


def _open_stream(path: Path) -> BinaryIO:
    process, number = _descriptor(path) or (None, -1)
    if process is None or process != int(os.readlink("/proc/self")):
        return path.open("ab" if path.is_file() else "wb")
    if not os.get_inheritable(number):  # A library has opened this descriptor, not the caller.
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    os.write(number, b"")  # This fails if it is open only for reading.
    return open(number, "wb", closefd=False)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def _writer(stream: BinaryIO) -> Write:
    def write(text: str) -> None:
        stream.write(text.encode())
        stream.flush()

    return write


@contextlib.contextmanager
def _replacing_file(path: Path) -> Iterator[Write]:
    """Gathers the text in a file that has no name, so that a kill leaves nothing behind."""
    folder = path.resolve().parent
    with _writing(path):  # A refusal must come before the work.
        if path.exists() and not os.access(path, os.W_OK, effective_ids=True):
            raise OSError(errno.EACCES, "it is read-only")
        is_closed = path.exists() and not os.access(folder, os.W_OK, effective_ids=True)
        spool = tempfile.TemporaryFile(buffering=0, dir=None if is_closed else folder)  # noqa: SIM115

    def write(text: str) -> None:
        with _writing(path), open(spool.fileno(), "wb", closefd=False) as buffered:
            buffered.write(text.encode())

    with spool:
        yield write
        with _writing(path):
            _replacing.write_file(path, spool)


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[Write]:
    """Opens the file, or standard output. A file is replaced only when the block has succeeded."""
    if path is None:
        yield _writer(sys.stdout.buffer)
    elif is_replaced(path):
        with _replacing_file(path) as write:
            yield write
    else:
        with _writing(path):
            stream = _open_stream(path)
        with stream:
            yield _writer(stream)
