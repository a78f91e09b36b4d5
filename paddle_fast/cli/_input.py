"""Reads the command's lines as they arrive."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import re
import select
import sys
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import cast

_BLOCK = 1 << 16
_PAUSE = 0.02  # A pipe that is silent for so many seconds is taken to wait for its answers.
_MOST_CHARACTERS = 1 << 20  # of a chunk, beyond its last line
_LONGEST_LINE = 1 << 26

# A bad byte becomes a lone surrogate, which no text has, so that its line can be named.
_MARK_BYTE, _SURROGATE = "paddle_fast.mark", 0xDC00
_NOT_TEXT = re.compile("[\0\udc00-\udcff]")


def _mark_byte(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return chr(_SURROGATE + error.object[error.start]), error.end


codecs.register_error(_MARK_BYTE, _mark_byte)


class Input:
    """A file, or standard input. One that can be read twice is checked whole, before any work."""

    def __init__(self, file: BufferedReader, name: str, encoding: str, flag: str) -> None:
        self._file, self.name, self._encoding = file, name, encoding
        self._cure = f"name its encoding with {flag}"
        self._can_pause = not file.seekable() or file.isatty()
        self.count: int | None = None
        if not self._can_pause:
            start = file.tell()
            self.count = sum(1 for _ in self.lines())
            file.seek(start)

    def _texts(self) -> Iterator[str | None]:
        """Yields None before it waits for more."""
        try:
            b"a".decode(self._encoding, "ignore")  # This refuses a codec that gives no text.
            decoder = codecs.getincrementaldecoder(self._encoding)(_MARK_BYTE)
            while block := self._file.read1(_BLOCK):
                yield decoder.decode(block)
                if self._can_pause and not select.select([self._file], [], [], _PAUSE)[0]:
                    yield None
            yield decoder.decode(b"", final=True)
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"cannot read {self.name} ({error}); {self._cure}") from None

    def _checked(self, number: int, line: str) -> str:
        if found := _NOT_TEXT.search(line):
            what = "NUL" if found[0] == "\0" else f"the byte {ord(found[0]) - _SURROGATE:#x}"
            raise ValueError(
                f"line {number} of {self.name} has {what}, so it is not {self._encoding} text; "
                f"{self._cure}"
            )
        return line.removeprefix("\ufeff" * (number == 1)).rstrip("\r")

    def _lines_and_pauses(self) -> Iterator[str | None]:
        """A lone CR ends a line only in text without LF, so lines are those that wc counts."""
        number, pending, size = 0, list[str](), 0
        for text in self._texts():
            if text is None:
                yield None
                continue
            *ends, rest = text.split("\n")
            for end in ends:
                yield self._checked(number := number + 1, "".join([*pending, end]))
                pending, size = [], 0
            pending.append(rest)
            if (size := size + len(rest)) > _LONGEST_LINE:
                raise ValueError(
                    f"line {number + 1} of {self.name} has no line feed in {_LONGEST_LINE} "
                    "characters; split it"
                )
        if (last := "".join(pending)).removeprefix("\ufeff"):
            for line in [last] if number else last.removesuffix("\r").split("\r"):
                yield self._checked(number := number + 1, line)

    def lines(self) -> Iterator[str]:
        found = (line for line in self._lines_and_pauses() if line is not None)
        return itertools.islice(found, self.count)

    def chunks(self, least: int, most: int, prompt: bool = True) -> Iterator[dict[int, str]]:
        """Yields lines by their numbers, in chunks that double from `least` lines to `most`.

        If `prompt`, a pause in the input ends a chunk, and so does a bad line.
        """
        chunk, size, number = dict[int, str](), 0, 0
        try:
            for line in self._lines_and_pauses() if prompt and self._can_pause else self.lines():
                if line is not None:
                    chunk[number := number + 1], size = line, size + len(line)
                if chunk and (line is None or len(chunk) == least or size > _MOST_CHARACTERS):
                    yield chunk
                    chunk, size, least = {}, 0, min(2 * least, most)
        except ValueError:
            yield from [chunk] if chunk and prompt else []
            raise
        yield from [chunk] if chunk else []


@contextlib.contextmanager
def open_input(path: Path | None, encoding: str, flag: str = "--encoding") -> Iterator[Input]:
    with path.open("rb") if path else contextlib.nullcontext(sys.stdin.buffer) as file:
        yield Input(cast(BufferedReader, file), str(path or "standard input"), encoding, flag)


def read_lines(path: Path | None, encoding: str, flag: str = "--encoding") -> list[str]:
    with open_input(path, encoding, flag) as source:
        return list(source.lines())
