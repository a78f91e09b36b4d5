"""Cuts a line into the sentences that a model reads, and the text between them, which is copied."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from . import _spans
from ._glossary import Glossary, Term
from ._sentences import best_cut, sentence_ranges
from ._spans import Kind, Span

# A model copies an unknown acronym, and builds its sentence around it as around any name. These
# are in no common word, and need no sign that a vocabulary might lack.
_STAND_INS = ("QX", "QY", "QZ", "QJ", "QK", "QV", "QW")
# A placeholder for a count gets a number instead, so that its noun takes the plural.
_NUMBERS = ("37", "58", "76", "89")
_COUNT = regex.compile(r"(?i)%(?:\(\w+\))?[\d$.l]*[diuf]|\$?\{+ ?(?:n|num\w*|\w*count) ?\}+")

# A line's outline is the line with each span overwritten by its kind's character.
_FILLERS = {Kind.BREAK: "\n", Kind.WORD: "\ufffc", Kind.MARK: " ", Kind.OPEN: " ", Kind.CLOSE: " "}
_LIST_MARKER = regex.compile(
    r"(?m)^[^\S\n]*+(?:(?:[-*+>\u2013\u2014\u2022\u25e6]|#{1,6}|\d{1,3}[.)]|\[[ x]\]) ++)++"
)
_LETTER, _CELL = regex.compile(r"\p{L}"), regex.compile(r"[^\n]+")
_TRIMMED = regex.compile(r"\S(?:.*\S)?")


class Placed(NamedTuple):
    """A span, with its range in the text that the model reads."""

    span: Span
    start: int
    end: int
    stand_in: str = ""


@dataclass(eq=False)
class Sentence:
    start: int  # in the line
    end: int
    text: str  # as the model reads it
    spans: list[Placed] = field(default_factory=list)
    terms: list[str] = field(default_factory=list)  # the glossary's targets, to be forced


@dataclass(frozen=True)
class Rules:
    """How to cut lines for one model and one call."""

    language: str | None  # whose sentences to find; None leaves lines whole
    literal: bool
    glossary: Glossary
    can_read: Callable[[str], bool]
    can_write: Callable[[str], bool]
    is_short: Callable[[str], bool]  # whether the model can take this as one sentence


def _overwritten(text: str, spans: Iterable[Span], filler: str | None = None) -> str:
    parts, end = list[str](), 0
    for span in spans:
        parts += text[end : span.start], (filler or _FILLERS[span.kind]) * (span.end - span.start)
        end = span.end
    return "".join(parts) + text[end:]


def _start(item: Span | Term) -> int:
    return item.start


def _stand_ins(text: str) -> tuple[Iterator[str], Iterator[str]]:
    """Returns the names and the numbers that are free, since the text does not hold them."""
    upper, taken = text.upper(), set(regex.findall(r"ZX\d+Q", text.upper()))
    more = (f"ZX{number}Q" for number in itertools.count(1))
    names = (name for name in _STAND_INS if name not in upper)
    numbers = (number for number in _NUMBERS if number not in text)
    return itertools.chain(names, itertools.filterfalse(taken.__contains__, more)), numbers


class Line:
    """A text, which may hold line breaks. What lies outside its `sentences` is copied."""

    def __init__(self, text: str, rules: Rules) -> None:
        self.text, self._rules = text, rules
        spans = _spans.marked_up(text, rules.literal)
        self._terms: list[Term] = []
        spans = sorted(spans + list(self._find_terms(spans)), key=_start)
        lost = list(_spans.unreadable(_overwritten(text, spans, " "), rules.can_read))
        self._unread = [(span.start, span.text) for span in lost]
        self._spans = self._joined(sorted(spans + lost, key=_start))
        self._outline = _overwritten(text, self._spans)
        if rules.language:
            self._outline = _LIST_MARKER.sub(lambda found: "\n" * len(found[0]), self._outline)
        self._shape = self._with_whole_terms()
        self.sentences = [
            sentence for start, end in self._ranges() for sentence in self._sentences(start, end)
        ]

    def _find_terms(self, spans: list[Span]) -> Iterator[Span]:
        """Notes the terms to force, and yields those that need a stand-in."""
        rules, outline = self._rules, _overwritten(self.text, spans)
        for term in rules.glossary.find(outline.replace("\n", _FILLERS[Kind.WORD])):
            source = outline[term.start : term.end]
            has_marks = source != self.text[term.start : term.end]
            if has_marks or (rules.can_read(source) and rules.can_write(term.target)):
                self._terms.append(term)
            else:
                yield Span(term.start, term.end, Kind.WORD, term.target)

    def _joined(self, spans: list[Span]) -> list[Span]:
        """Makes one word of neighbouring words, and of a pair of tags around no other text."""
        text, joined = self.text, list[Span]()
        for span, following in itertools.zip_longest(spans, spans[1:]):
            first = len(joined)
            if span.kind is Kind.CLOSE and span.partner in joined[-2:]:
                opening = joined.index(span.partner, max(first - 2, 0))
                inside = [*joined[opening:], span]
                gaps = (text[a.end : b.start] for a, b in itertools.pairwise(inside))
                is_plain = len(inside) == 2 or inside[1].kind is Kind.WORD
                first = opening if is_plain and not any(map(_LETTER.search, gaps)) else first
            if first < len(joined):
                span = self._merged([*joined[first:], span])
                del joined[first:]
            if span.kind is Kind.WORD:
                high = following.start if following else len(text)
                _spans.widen(text, span, joined[-1].end if joined else 0, high)
                last = joined[-1] if joined else None
                if last and last.kind is Kind.WORD and not text[last.end : span.start].strip():
                    span = self._merged([joined.pop(), span])
            joined.append(span)
        return joined

    def _merged(self, spans: list[Span]) -> Span:
        start, end = spans[0].start, spans[-1].end
        return Span(start, end, Kind.WORD, self._with_spans(start, end, spans))

    def _with_spans(self, start: int, end: int, spans: Iterable[Span]) -> str:
        parts: list[str] = []
        for span in spans:
            parts += self.text[start : span.start], span.text
            start = span.end
        return "".join(parts) + self.text[start:end]

    def _spans_in(self, start: int, end: int) -> list[Span]:
        first, last = (bisect.bisect_left(self._spans, at, key=_start) for at in (start, end))
        return self._spans[first:last]

    def copy(self, start: int, end: int) -> str:
        return self._with_spans(start, end, self._spans_in(start, end))

    def unread_letters(self) -> list[str]:
        """Returns, for each span that has any, the letters that the model cannot read."""
        runs: dict[int, list[str]] = {}
        for start, text in self._unread:
            run = runs.setdefault(bisect.bisect_right(self._spans, start, key=_start), [])
            run += (c for c in text if c.isalpha() and not self._rules.can_read(c))
        return ["".join(run) for run in runs.values()]

    def _with_whole_terms(self) -> str:
        """The outline, in which words and terms look like plain words, so that none is cut."""
        shape = list(self._outline.replace(_FILLERS[Kind.WORD], "X"))
        for start, end, _ in self._terms:
            shape[start:end] = (c if c.isalnum() else "x" for c in shape[start:end])
        return "".join(shape)

    def _ranges(self) -> Iterator[tuple[int, int]]:
        for cell in _CELL.finditer(self._shape):
            language, at = self._rules.language, cell.start()
            found = sentence_ranges(cell[0], language) if language else [(0, len(cell[0]))]
            yield from ((at + start, at + end) for start, end in found)

    def _sentences(self, start: int, end: int) -> Iterator[Sentence]:
        trimmed = _TRIMMED.search(self._outline, start, end)
        if not (trimmed and (_LETTER.search(trimmed[0]) or self._terms_in(start, end))):
            return
        sentence = self._sentence(*self._with_edge_tags(*trimmed.span()))
        fits = not self._rules.language or (
            sum(bool(placed.stand_in) for placed in sentence.spans) <= len(_STAND_INS)
            and self._rules.is_short(sentence.text)
        )
        if fits or (cut := self._cut(*trimmed.span())) is None:
            yield sentence
        else:
            yield from self._sentences(start, cut)
            yield from self._sentences(cut, end)

    def _cut(self, start: int, end: int) -> int | None:
        if (cut := best_cut(self._shape[start:end])) is None:
            return None
        cut += start
        last: list[Span | Term] = [
            *self._spans_in(start, cut)[-1:],
            *self._terms_in(start, cut)[-1:],
        ]
        for whole in last:
            if cut < whole.end:
                cut = whole.end if whole.end < end else whole.start
        return cut if cut > start else None

    def halves(self, sentence: Sentence) -> list[Sentence]:
        """Returns the sentence in parts, or nothing if it cannot be cut."""
        trimmed = _TRIMMED.search(self._outline, sentence.start, sentence.end)
        assert trimmed
        if (cut := self._cut(*trimmed.span())) is None:
            return []
        return [*self._sentences(sentence.start, cut), *self._sentences(cut, sentence.end)]

    def _terms_in(self, start: int, end: int) -> list[Term]:
        first, last = (bisect.bisect_left(self._terms, at, key=_start) for at in (start, end))
        return self._terms[first:last]

    def _with_edge_tags(self, start: int, end: int) -> tuple[int, int]:
        """Takes in a tag at the edge whose partner is within, since its words may move."""
        low, high = start, end
        for partner in filter(None, (span.partner for span in self._spans_in(start, end))):
            if partner.end <= start and not self._outline[partner.end : start].strip(" "):
                low = min(low, partner.start)
            elif partner.start >= end and not self._outline[end : partner.start].strip(" "):
                high = max(high, partner.end)
        return low, high

    def _sentence(self, start: int, end: int) -> Sentence:
        text, placed, at = "", [], start
        names, numbers = _stand_ins(self.text[start:end])
        for span in self._spans_in(start, end):
            between = self.text[at : span.start]
            text += between.lstrip() if text[-1:].isspace() or not text else between
            name, at = "", span.end
            if span.kind is Kind.WORD:
                name = (_COUNT.fullmatch(span.text) and next(numbers, "")) or next(names)
            placed.append(Placed(span, len(text), len(text) + len(name), name))
            # A sign between two words parts them, and an invisible one or a tag does not.
            parts = span.kind is Kind.MARK and span.text[0].isprintable() and text[-1:].isalnum()
            text += " " if parts and self.text[at : at + 1].isalnum() else name
        rest = self.text[at:end]
        text += rest.lstrip() if text[-1:].isspace() or not text else rest
        terms = [term.target for term in self._terms_in(start, end)]
        return Sentence(start, end, text.rstrip(), placed, list(dict.fromkeys(terms)))
