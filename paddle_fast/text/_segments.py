"""Cuts a line into the sentences that a model reads, and the text between them, which is copied."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import regex

from . import _spans
from ._glossary import Glossary, Term
from ._markup import marked_up
from ._sentences import best_cut, sentence_ranges
from ._spans import Kind, Span

_Item = TypeVar("_Item", Span, Term)

# A model copies an unknown acronym, and builds its sentence around it as around any name. These
# are in no common word, and need no sign that a vocabulary might lack.
_STAND_INS = ("QX", "QY", "QZ", "QJ", "QK", "QV", "QW")
# A placeholder for a count gets a number instead, so that its noun takes the plural.
_NUMBERS = ("37", "58", "76", "89")
_COUNT = regex.compile(r"(?i)%(?:\(\w+\))?[\d$.l]*[diuf]|\$?\{+ ?(?:n|num\w*|\w*count) ?\}+")

# A line's outline is the line with each span overwritten by a character: a space for a mark.
_FILLERS = {Kind.BREAK: "\n", Kind.WORD: "\ufffc"}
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
    escapes: dict[str, str] = field(default_factory=dict)  # how the line writes some characters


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
        own = span.name if span.kind is Kind.ESCAPE else _FILLERS.get(span.kind, " ")
        parts += text[end : span.start], (filler or own) * (span.end - span.start)
        end = span.end
    return "".join(parts) + text[end:]


def _start(item: Span | Term) -> int:
    return item.start


def _starting_in(items: list[_Item], start: int, end: int) -> list[_Item]:
    """The items must be in order."""
    first, last = (bisect.bisect_left(items, at, key=_start) for at in (start, end))
    return items[first:last]


def _parts_words(mark: Span, before: str, after: str) -> bool:
    """Says whether the model reads a space for a mark that lies between these characters."""
    if mark.kind is Kind.SPACE or not before.strip():
        return bool(before.strip())
    if mark.kind is Kind.MARK and mark.text[0].isprintable():
        return before.isalnum() and after.isalnum()
    # A tag or an invisible sign may lie within a word, but not before its capital.
    return after.isupper() and (before.islower() or before in ".,:;!?")


def _stand_ins(text: str) -> tuple[Iterator[str], Iterator[str]]:
    """Returns the names and the numbers that are free, since the text does not hold them."""
    taken = set(regex.findall(r"ZX\d+Q", upper := text.upper()))
    more = (f"ZX{number}Q" for number in itertools.count(1))
    names = (name for name in _STAND_INS if name not in upper)
    numbers = (number for number in _NUMBERS if number not in text)
    return itertools.chain(names, itertools.filterfalse(taken.__contains__, more)), numbers


class Line:
    """A text, which may hold line breaks. What lies outside its `sentences` is copied."""

    def __init__(self, text: str, rules: Rules) -> None:
        self.text, self._rules = text, rules
        spans = marked_up(text, rules.literal)
        bare = set(_overwritten(text, spans, " ")) if spans else set()
        for span in spans:
            # Where a character also stands bare, as a string's own quotes do, not all are escaped.
            if span.kind is Kind.ESCAPE and span.name in bare:
                within = text[span.start - 1 : span.start] + text[span.end : span.end + 1]
                is_word = span.name.isalpha() or (len(within) == 2 and within.isalpha())
                span.kind = Kind.WORD if is_word else Kind.MARK
            if span.kind is Kind.ESCAPE and not rules.can_read(span.name):
                span.kind = Kind.WORD
            if span.kind is Kind.WORD:  # A term may look like an address, as Node.js does.
                span.text = rules.glossary.target_of(span.text) or span.text
        self._terms: list[Term] = []
        spans = sorted(spans + list(self._find_terms(spans)), key=_start)
        lost = list(_spans.unreadable(_overwritten(text, spans, " "), rules.can_read))
        self._unread = [(span.start, span.text) for span in lost]
        self._spans = _spans.joined(text, sorted(spans + lost, key=_start))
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

    def _spans_in(self, start: int, end: int) -> list[Span]:
        return _starting_in(self._spans, start, end)

    def copy(self, start: int, end: int) -> str:
        return _spans.copied(self.text, start, end, self._spans_in(start, end))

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
        bounds = self._with_edge_tags(*trimmed.span())
        sentence = self._sentence(*bounds, self._spans_in(*bounds))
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
        return _starting_in(self._terms, start, end)

    def _with_edge_tags(self, start: int, end: int) -> tuple[int, int]:
        """Takes in a tag at the edge whose partner is within, since its words may move."""
        low, high = start, end
        for partner in filter(None, (span.partner for span in self._spans_in(start, end))):
            if partner.end <= start and not self._outline[partner.end : start].strip(" "):
                low = min(low, partner.start)
            elif partner.start >= end and not self._outline[end : partner.start].strip(" "):
                high = max(high, partner.end)
        return low, high

    def with_targets(self, sentence: Sentence, targets: Container[str]) -> Sentence:
        """Returns the sentence with these targets in place of their terms, to be copied."""
        spans = self._spans_in(sentence.start, sentence.end)
        for start, end, target in self._terms_in(sentence.start, sentence.end):
            if target in targets and not self._spans_in(start, end):
                kind = Kind.ESCAPE if self._rules.can_read(target) else Kind.WORD
                spans.append(Span(start, end, kind, target, target))
        return self._sentence(sentence.start, sentence.end, sorted(spans, key=_start))

    def _sentence(self, start: int, end: int, spans: list[Span]) -> Sentence:
        terms = list(dict.fromkeys(term.target for term in self._terms_in(start, end)))
        sentence, text, at = Sentence(start, end, "", terms=terms), "", start
        names, numbers = _stand_ins(" ".join([self.text[start:end], *terms]))
        for span in spans:
            between = self.text[at : span.start]
            text += between.lstrip() if text[-1:].isspace() or not text else between
            name, at = "", span.end
            if span.kind is Kind.ESCAPE:
                text += span.name
                sentence.escapes[span.name] = span.text
                continue
            if span.kind is Kind.WORD:
                name = (_COUNT.fullmatch(span.text) and next(numbers, "")) or next(names)
                sentence.terms = [term for term in sentence.terms if term != span.name]
            sentence.spans.append(Placed(span, len(text), len(text) + len(name), name))
            text += name or " " * _parts_words(span, text[-1:], self.text[at : at + 1])
        rest = self.text[at:end]
        sentence.text = (text + (rest.lstrip() if text[-1:].isspace() else rest)).rstrip()
        return sentence
