"""The command's input and output."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..base import _replacing


def read_lines(path: Path | None, encoding: str) -> list[str]:
    """Reads the file, or standard input. A lone CR ends a line only in text that has no LF."""
    data = path.read_bytes() if path else sys.stdin.buffer.read()
    try:
        text = data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"cannot read {path or 'standard input'} ({error}); name its encoding with --encoding"
        ) from None
    if "\0" in text:
        raise ValueError(
            f"{path or 'standard input'} holds NUL characters, so it is not {encoding} text; name "
            "its encoding with --encoding"
        )
    # Otherwise the lines would differ from those that wc, paste and a scorer count.
    lines = io.StringIO(text.removeprefix("\ufeff"), "\n" if "\n" in text else None)
    return [line.rstrip("\r\n") for line in lines]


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


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Opens the file, or standard output. A file is replaced only when the block has succeeded."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif is_replaced(path):
        with _writing(path):  # A refusal must come before the work.
            if not path.exists():
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
            elif not os.access(path, os.W_OK, effective_ids=True):
                raise OSError(errno.EACCES, "it is read-only")
        yield (buffer := io.BytesIO())
        with _writing(path):
            _replacing.write_file(path, buffer.getvalue())
    else:
        with _writing(path):
            stream = _open_stream(path)
        with stream:
            yield stream
