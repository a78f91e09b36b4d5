"""Follows blocks of code through a file, since a line within one does not show that it is code."""

from __future__ import annotations

import re

# As in CommonMark, a block opens at the start of a line, so a tag that prose mentions opens none.
_OPENING = re.compile(
    r"\s*(?:(?P<fence>`{3,})[^`]*$|<(?P<name>pre|script|style)(?=[\s>]|$))", re.IGNORECASE
)


class CodeBlocks:
    def __init__(self) -> None:
        self.opened_at: int | None = None  # the first line of a block that has not ended
        self._end = re.compile("")

    def split(self, number: int, line: str) -> tuple[str, str]:
        """Returns the code that a line starts with, and the rest. It takes the lines in order."""
        start = 0
        if self.opened_at is None:
            if not (found := _OPENING.match(line)):
                return "", line
            fence, name, start = found["fence"], found["name"], found.end()
            self._end = re.compile(rf"^\s*{fence}`*\s*$" if fence else f"(?i)</{name}>")
            self.opened_at = number
        if not (end := self._end.search(line, start)):
            return line, ""
        self.opened_at = None
        return line[: end.end()], line[end.end() :]
