"""Puts a line's translation together from its sentences' hypotheses, and finds its problems."""

from __future__ import annotations

from dataclasses import dataclass, field

import regex

from ..engine._session import Hypothesis
from ..text import _restoring
from ..text._segments import Line, Sentence
from ..text._sentences import UNSPACED, WIDE
from . import _problems
from ._alignment import Alignment
from ._sources import Source
from ._task import Task

_HALVES_GAIN = 1.25  # Halving does not make a translation that was whole this much longer.
_ELLIPSIS = "\u2026"
_UNSPACED = regex.compile(rf"[{UNSPACED}{WIDE}]")


@dataclass(frozen=True)
class Translation:
    """The translation of one text."""

    texts: list[str]
    """One for each of num_return_sequences, best first."""

    scores: list[float]
    """For each of those, generate's scores of its sentences, added up."""

    problems: list[str]
    """What may have been lost. It is empty when nothing was."""

    tokens: int = field(repr=False)
    """The number of tokens that the model wrote for all the texts."""

    @property
    def text(self) -> str:
        return self.texts[0]

    @property
    def score(self) -> float:
        return self.scores[0]


@dataclass(eq=False)
class Work:
    """A line that is being translated."""

    name: str
    number: int
    prefix: str
    text: str
    line: Line | None  # None for BPE text, which is neither cut nor protected
    waiting: int = 0  # sentences
    parts: list[Part] = field(default_factory=list)


@dataclass(eq=False)
class Part:
    """A sentence of a line."""

    work: Work
    sentence: Sentence
    source: Source
    hypotheses: list[Hypothesis] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    may_halve: bool = True
    has_targets: bool = False  # Its source shows the targets of terms that the model resisted.
    is_forced: bool = False  # The search forced its stand-ins, since the model left one out.
    halves: list[Part] = field(default_factory=list)  # a second try, if the result was short

    def chosen(self) -> list[Part]:
        """The halves replace the whole only if they show that it lacked something."""
        size = sum(_problems.size(half.texts[0]) for half in self.halves)
        return self.halves if size > _HALVES_GAIN * _problems.size(self.texts[0]) else [self]


def _spaced(before: str, after: str) -> str:
    """Chinese sentences have no space between them, but their translations may need one."""
    both = before[-1:] + after[:1]
    return " " * (len(both.strip()) == 2 and not _UNSPACED.search(both))


def _finish(task: Task, part: Part, k: int, problems: set[str]) -> str:
    """Returns a sentence's hypothesis `k` as the user gets it, and adds its problems."""
    work, sentence = part.work, part.sentence
    hypothesis, text, source = part.hypotheses[k], part.texts[k], list(part.source.ids)
    for term in () if task.writes_capitals else sentence.terms:
        spelt = rf"(?<!\w){regex.escape(term.lower())}"
        text = regex.sub(spelt, term.replace("\\", r"\\"), text)
    if _ELLIPSIS in sentence.text and "..." not in sentence.text:  # Normalisers spell it out.
        text = text.replace("...", _ELLIPSIS)
    found = {
        _problems.UNREAD: task.tokenizer.source_has_unknown(source),
        _problems.UNKNOWN: task.tokenizer.has_unknown(hypothesis.ids),
        _problems.CUT: hypothesis.finish_reason == "length",
        _problems.SHORT: not text or _problems.is_short(sentence.text, text),
        _problems.TERM: not all(term in text for term in sentence.terms),
    }
    if sentence.spans or sentence.escapes:
        align = Alignment(task, work.prefix, sentence.text, source, hypothesis.ids)
        text, is_forced = _restoring.restore(work.text, sentence, text, align)
        found[_problems.FORCED] = is_forced or part.is_forced
    problems.update(problem for problem in found if found[problem])
    return text


def assemble(task: Task, work: Work, count: int) -> Translation:
    line, problems = work.line, set[str]()
    parts = [chosen for part in work.parts for chosen in part.chosen()]
    if line and _problems.is_unread(work.text, line.unread_letters()):
        problems.add(_problems.UNREAD)

    def joined(k: int) -> str:
        pieces, at = list[str](), 0
        for part in parts:
            text, start = _finish(task, part, k, problems), part.sentence.start
            gap = line.copy(at, start) if line else ""
            pieces += gap or _spaced(pieces[-1] if pieces else "", text), text
            at = part.sentence.end
        return "".join(pieces) + (line.copy(at, len(work.text)) if line else "")

    texts = [joined(k) for k in range(count)]
    scores = [sum((p.hypotheses[k].score for p in parts), 0.0) for k in range(count)]
    tokens = sum(len(each.ids) for part in parts for each in part.hypotheses)
    said = [_problems.said(problem) for problem in _problems.ALL if problem in problems]
    return Translation(texts, scores, said, tokens)
