"""A line's protected spans: the text that must come out as it went in."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import regex

from ._sentences import SIGN, UNSPACED


class Kind(enum.Enum):
    BREAK = enum.auto()  # ends a sentence, as a tab or <p> does
    WORD = enum.auto()  # has a part in the sentence's grammar, so the model reads a stand-in
    MARK = enum.auto()  # has none, as an emoji, so the model reads the sentence without it
    SPACE = enum.auto()  # a mark that takes the place of a space, as &nbsp; does
    OPEN = enum.auto()  # a mark that opens some words, as <b> does
    CLOSE = enum.auto()
    ESCAPE = enum.auto()  # another way to write what the model reads, as &quot; is


@dataclass(eq=False)
class Span:
    start: int
    end: int
    kind: Kind
    text: str  # what comes out, which only a glossary makes differ from what went in
    name: str = ""  # of a tag; for an escape, what the model reads
    partner: Span | None = None  # a tag's other half, if the line has it


LETTER = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{N}}]\p{{M}}{{0,8}}+)"  # or digit, of a spaced script

_UNIT = regex.compile(rf"{LETTER}(?:{LETTER}|[\u200c\u200d])*+|{SIGN}")
_BEFORE, _AFTER = (regex.compile(rf"{way}(?:{LETTER}|_)*") for way in ("(?r)", ""))
# Punctuation, invisible signs and pictures. A backslash, a degree or a trademark is part of a word.
_AS_MARK = regex.compile(r"(?!\\)[\p{P}\p{C}]|(?![\xa0-\xff\u2100-\u214f\u3300-\u33ff])\p{So}")


def unreadable(text: str, can_read: Callable[[str], bool]) -> Iterator[Span]:
    """Finds the words and signs that the tokenizer would lose."""
    if can_read(text):
        return
    for unit in _UNIT.finditer(text):
        if not can_read(unit[0]):
            kind = Kind.MARK if _AS_MARK.match(unit[0]) else Kind.WORD
            yield Span(unit.start(), unit.end(), kind, unit[0])


def copied(line: str, start: int, end: int, spans: Iterable[Span]) -> str:
    """Returns a range of the line as it comes out, given the spans within it."""
    parts: list[str] = []
    for span in spans:
        parts += line[start : span.start], span.text
        start = span.end
    return "".join(parts) + line[start:end]


def _merged(line: str, spans: list[Span], kind: Kind = Kind.WORD) -> Span:
    start, end = spans[0].start, spans[-1].end
    return Span(start, end, kind, copied(line, start, end, spans))


def _wordless_pair(line: str, earlier: list[Span], close: Span) -> list[Span]:
    """Returns the tags and any one word between them, if there is nothing there to translate."""
    for size in (1, 2):
        spans = [*earlier[-size:], close]
        if spans[0] is close.partner and all(span.kind is Kind.WORD for span in spans[1:-1]):
            gaps = "".join(line[a.end : b.start] for a, b in itertools.pairwise(spans))
            return [] if any(map(str.isalpha, gaps)) else spans
    return []


def _widen(line: str, span: Span, low: int, high: int) -> None:
    """Extends a word over the letters that touch it, as in {n}th, within these bounds."""
    before, after = _BEFORE.match(line, low, span.start), _AFTER.match(line, span.end, high)
    assert before and after
    span.start, span.end, span.text = before.start(), after.end(), before[0] + span.text + after[0]


def joined(line: str, spans: list[Span]) -> list[Span]:
    """Makes one span of neighbouring words, and of a pair of tags with nothing to translate."""
    found: list[Span] = []
    for span, following in itertools.zip_longest(spans, spans[1:]):
        if span.kind is Kind.CLOSE and (pair := _wordless_pair(line, found, span)):
            del found[1 - len(pair) :]
            # An icon's empty element, or a footnote's number, is no word of the sentence.
            is_note = pair[0].end == span.start or line[pair[0].start - 1 : pair[0].start].isalpha()
            span = _merged(line, pair, Kind.MARK if is_note and len(pair) == 2 else Kind.WORD)
        if span.kind is Kind.WORD:
            last = found[-1] if found else None
            _widen(line, span, last.end if last else 0, following.start if following else len(line))
            if last and last.kind is Kind.WORD and not line[last.end : span.start].strip():
                span = _merged(line, [found.pop(), span])
        found.append(span)
    return found
