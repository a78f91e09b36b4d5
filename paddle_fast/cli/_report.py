"""What `translate` and `score` tell besides their text: JSON lines, and a summary of problems."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Collection

from ..generation import _problems
from ._terminal import say

_LINES_NAMED = 10  # The summary names at most this many lines for each problem.
_CURES = {
    _problems.UNKNOWN: "; --avoid-unknown bans it",
    _problems.CUT: "; raise it with --max-new-tokens",
}
# JSON allows these in a string, but some readers take them for line ends.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def number(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def json_line(**values: object) -> str:
    return json.dumps(values, ensure_ascii=False).translate(_ESCAPES) + "\n"


class Summary:
    """Counts problems in bounded memory."""

    def __init__(self) -> None:
        self.lines = self.lines_with_problems = 0
        self._counts: Counter[str] = Counter()
        self._named: dict[str, list[int]] = {}

    def add(self, line: int, problems: Collection[str]) -> None:
        self.lines += 1
        self.lines_with_problems += bool(problems)
        self._counts.update(problems)
        for problem in problems:
            if self._counts[problem] <= _LINES_NAMED:
                self._named.setdefault(problem, []).append(line)

    def show(self) -> None:
        for problem in _problems.ALL:
            if named := self._named.get(said := _problems.said(problem)):
                more = self._counts[said] - len(named)
                lines = f"line(s) {', '.join(map(str, named))}" + f" and {more} more" * bool(more)
                say(problem.format(lines) + _CURES.get(problem, ""))
