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


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    """The file, or standard output. A file is replaced only when the block has succeeded."""
    # The shell may have opened standard output for appending.
    if path is None or path.absolute() in (Path("/dev/stdout"), Path("/dev/fd/1")):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        file = partial.open("wb")
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
