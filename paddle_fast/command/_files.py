"""The command's input and output."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def read_lines(path: Path | None, encoding: str) -> list[str]:
    """From the file, or standard input. Only LF, CRLF and CR end a line."""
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
    return [line.removesuffix("\n") for line in io.StringIO(text.removeprefix("\ufeff"), None)]


def _is_standard_output(path: Path) -> bool:
    return path.absolute() in (Path("/dev/stdout"), Path("/dev/fd/1"))


def is_replaced(path: Path | None) -> bool:
    """A pipe or a device must not be, nor a file that the shell has opened as standard output."""
    return bool(path and not _is_standard_output(path) and (path.is_file() or not path.exists()))


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    """The file, or standard output. A file is replaced only when the block has succeeded."""
    if path is None or _is_standard_output(path):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if not is_replaced(path):
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        partial.touch()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    partial.unlink()  # A job that is killed would leave it behind.
    yield (buffer := io.BytesIO())
    try:
        partial.write_bytes(buffer.getbuffer())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
