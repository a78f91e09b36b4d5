"""Puts a sentence's protected spans into its translation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import regex

from ._segments import Placed, Sentence
from ._sentences import SIGN
from ._spans import LETTER, Kind

Range = tuple[int, int]  # of characters
# Given ranges of the translation and of the source, says what share of each former comes from each
# latter, as [translation's, source's].
Align = Callable[[Sequence[Range], Sequence[Range]], np.ndarray]

# Marks go between these units of the translation: words, numbers and single signs.
_UNIT = regex.compile(rf"{LETTER}+(?:[-'\u2019.,:]{LETTER}+)*|{SIGN}")
# A word goes between two tags if this share of it comes from between them. It is over a half,
# since a model already looks at a noun while it writes the small words before it.
_INSIDE = 0.55
_MOST_NESTED = 100  # More marks in a sentence just keep their order, which also keeps them nested.


@dataclass
class _Node:
    """A pair of tags, of which the sentence may have only one, or a single mark or word."""

    first: Placed | None
    last: Placed | None = None
    is_pair: bool = True
    children: list[_Node] = field(default_factory=list)


def _tree(spans: Sequence[Placed]) -> list[_Node]:
    """A tag whose partner is in another sentence holds all the words on that side of it."""
    if len(spans) > _MOST_NESTED:
        return [_Node(placed, is_pair=False) for placed in spans]
    stack = [_Node(None)]
    for placed in spans:
        span = placed.span
        if span.kind is Kind.OPEN:
            stack[-1].children.append(node := _Node(placed))
            stack.append(node)
        elif span.kind is not Kind.CLOSE:
            stack[-1].children.append(_Node(placed, is_pair=False))
        elif opened := [i for i, n in enumerate(stack) if n.first and n.first.span is span.partner]:
            stack[opened[0]].last = placed
            del stack[opened[0] :]
        else:
            stack = [_Node(None, children=[_Node(None, placed, children=stack[0].children)])]
    return stack[0].children


def _best_run(gains: np.ndarray, free: np.ndarray, from_start: bool, to_end: bool) -> Range | None:
    """Returns the free units in a row with the largest sum, or None if there are none."""
    best, most, first, total = None, -np.inf, 0, 0.0
    for unit, gain in enumerate(gains):
        if not free[unit]:
            first, total = unit + 1, 0.0
            continue
        if total < 0 and not (from_start and first == 0):
            first, total = unit, 0.0
        total += gain
        if total > most and not (from_start and first) and not (to_end and unit + 1 < len(gains)):
            best, most = (first, unit + 1), total
    return best


class _Placer:
    """Decides where the marks go. Each pair of tags is placed within its parent, so they nest."""

    def __init__(self, line: str, source: str, text: str, align: Align) -> None:
        self._line, self._source, self._align = line, source, align
        self._units = [match.span() for match in _UNIT.finditer(text)]
        self.forced = False

    def _shares(self, units: Sequence[Range], *ranges: Range) -> np.ndarray:
        return self._align(units, ranges).T

    def _point(self, placed: Placed, units: list[Range], within: Range) -> tuple[int, str]:
        """Chooses the gap with the most earlier words before it, and later words after it."""
        span = placed.span
        before, after = self._shares(units, (0, placed.start), (placed.end, len(self._source)))
        gap = int(np.argmax(np.cumsum([0, *(before - after)])))
        left, right = self._line[span.start - 1 : span.start], self._line[span.end : span.end + 1]
        is_word = span.kind is Kind.WORD
        if not units:
            return within[0], span.text
        if span.kind is Kind.SPACE:
            return units[max(gap - 1, 0)][1], span.text
        if gap == 0 or (gap < len(units) and left.isspace() and right.isalnum() and not is_word):
            return units[gap][0], span.text + " " * (is_word or right.isspace())
        return units[gap - 1][1], " " * (is_word or left.isspace()) + span.text

    def _pair(self, node: _Node, units: list[Range], free: np.ndarray, within: Range) -> Range:
        start = node.first.start if node.first else 0
        end = node.last.start if node.last else len(self._source)
        (inside,) = self._shares(units, (start, end))
        if not (run := _best_run(inside - _INSIDE, free, not node.first, not node.last)):
            self.forced = True
            return (within[1], within[1]) if node.first else (within[0], within[0])
        free[run[0] : run[1]] = False
        return units[run[0]][0], units[run[1] - 1][1]

    def insertions(self, nodes: list[_Node], within: Range) -> Iterator[tuple[int, str]]:
        """Yields each text with its offset. Those at one offset are yielded in their order."""
        units = [unit for unit in self._units if within[0] <= unit[0] < within[1]]
        free, placed = np.ones(len(units), bool), list[tuple[Range, int, list[tuple[int, str]]]]()
        earliest = within[0]  # Single marks keep their order, as {% if %} and {% endif %} must.
        # A tag without its partner has to reach the edge, so it chooses first.
        for index, node in sorted(enumerate(nodes), key=lambda n: bool(n[1].first and n[1].last)):
            if node.first and not node.is_pair:
                offset, text = self._point(node.first, units, within)
                earliest = max(earliest, offset)
                placed.append(((earliest, earliest), index, [(earliest, text)]))
                continue
            start, end = self._pair(node, units, free, within)
            found = [(start, node.first.span.text)] if node.first else []
            found += self.insertions(node.children, (start, end))
            found += [(end, node.last.span.text)] if node.last else []
            placed.append(((start, end), index, found))
        for _, _, found in sorted(placed):
            yield from found


def find_stand_ins(sentence: Sentence, text: str) -> dict[str, list[Range]]:
    """Returns where the translation has each stand-in, in whatever case."""
    names = [placed.stand_in for placed in sentence.spans if placed.stand_in]
    found: dict[str, list[Range]] = {name: [] for name in names}
    for match in regex.finditer("|".join(names), text, regex.I | regex.A) if names else ():
        found[match[0].upper()].append(match.span())
    return found


def restore(line: str, sentence: Sentence, text: str, align: Align) -> tuple[str, bool]:
    """Returns the translation with each span once, and whether any had to be put in by force."""
    found = find_stand_ins(sentence, text)
    edits: list[tuple[int, int, str]] = []
    for placed in sentence.spans:
        for copy, (start, end) in enumerate(found.get(placed.stand_in, [])):
            if copy and text[start - 1 : start] == " ":
                start -= 1
            edits.append((start, end, "" if copy else placed.span.text))
    forced = any(len(places) != 1 for places in found.values())
    if marks := [placed for placed in sentence.spans if not found.get(placed.stand_in)]:
        placer = _Placer(line, sentence.text, text, align)
        edits += [(at, at, mark) for at, mark in placer.insertions(_tree(marks), (0, len(text)))]
        forced |= placer.forced
    spaces = {placed.span.text for placed in marks if placed.span.kind is Kind.SPACE}
    escapes = {ord(c): way for c, way in sentence.escapes.items() if len(c) == 1}
    parts, at = list[str](), 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        parts += text[at:start].translate(escapes), new
        at = max(at, end + (new in spaces and text[end : end + 1] == " "))
    return "".join(parts) + text[at:].translate(escapes), forced
