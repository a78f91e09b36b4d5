"""Translates lines: cuts them into sentences, decodes those, and puts the results together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import regex

from ..base import _checks
from ..engine import _core
from ..text import _restoring
from ..text._glossary import Glossary
from ..text._segments import Line, Rules, Sentence
from ..text._sentences import UNSPACED
from . import _batch, _options, _problems
from ._alignment import Alignment
from ._decoding import Hypothesis
from ._options import Keywords
from ._scheduler import Source, decode_sources
from ._task import Task

SPLITS = ("sentences", "none")
LINES_AT_ONCE = 2048  # Many times the live rows, so that few steps run with room to spare.

_FORCING_BEAMS = 4  # for a sentence with forced words, in a call that would search greedily
# Models learn from single sentences, and start to skip clauses at about the upper bound. Below it,
# a sentence gets half of the default length limit, to leave its translation room.
_SENTENCE_TOKENS = 48, 128
_LEAST_ROOM = 8  # With less room beside a long prefix, a line is refused and not cut into letters.
_TOKEN_CHARACTERS = 32  # A text with more than so many for each token needs no tokenising.
# A result with less than this share of a source of so many characters is tried again in halves.
_SUSPECT = 0.7, 80
_HALVES_GAIN = 1.25  # Halving does not make a translation that was whole this much longer.
_SENTENCE_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of one line's sentences
_ELLIPSIS = "\u2026"
_LANGUAGE_TOKEN = regex.compile(r"\s*(>>[^\s<>]+<<)\s*")
_UNSPACED = regex.compile(rf"[{UNSPACED}\u3000-\u303f\uff01-\uff20]")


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
class _Work:
    """A line that is being translated."""

    name: str
    number: int
    prefix: str
    text: str
    line: Line | None  # None for BPE text, which is neither cut nor protected
    waiting: int = 0  # sentences
    parts: list[_Part] = field(default_factory=list)


@dataclass(eq=False)
class _Part:
    """A sentence of a line."""

    work: _Work
    sentence: Sentence
    source: Source
    hypotheses: list[Hypothesis] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    is_retried: bool = False
    halves: list[_Part] = field(default_factory=list)  # a second try, if the result was short

    def chosen(self) -> list[_Part]:
        """The halves replace the whole only if they show that it lacked something."""
        size = sum(_problems.size(half.texts[0]) for half in self.halves)
        return self.halves if size > _HALVES_GAIN * _problems.size(self.texts[0]) else [self]


def _spaced(before: str, after: str) -> str:
    """Chinese sentences have no space between them, but their translations may need one."""
    both = before[-1:] + after[:1]
    return " " * (len(both.strip()) == 2 and not _UNSPACED.search(both))


class Translator:
    def __init__(
        self, task: Task, glossary: object, split: str | None, avoid_unknown: bool
    ) -> None:
        self._task = task
        self._keywords = {"num_return_sequences": 1, **task.keywords}
        if _checks.flag("avoid_unknown", avoid_unknown):
            self._ban_unknown()
        self._check_options()
        self._seed, self._most_tokens = self._first_seed(), self._longest_sentence()
        if split is not None:
            _checks.choice("split", split, SPLITS)
        if task.is_bpe_text and (glossary is not None or split == "sentences"):
            raise ValueError("sentences and a glossary need ordinary text; give --raw, or raw=True")
        splits = split == "sentences" or (split is None and not task.has_own_prompts)
        terms = Glossary({} if glossary is None else glossary)
        self._forcing = self._forcing_keywords()
        if glossary and (self._forcing is None or task.keywords.get("num_beams") == 1):
            raise ValueError("a glossary needs num_beams above 1, and no sampling")
        language = (task.language or "en") if splits else None
        self._rules = Rules(
            language, task.literal, terms, task.can_read, task.can_write, self._fits
        )

    def _ban_unknown(self) -> None:
        profile, name = self._task.model.profile, "suppress_tokens"
        given = self._keywords.get(name, profile.defaults.get(name))
        banned = [] if given is None else _checks.sequence(name, given)
        unknown = (i for i in range(profile.vocabulary) if self._task.tokenizer.has_unknown([i]))
        self._keywords[name] = [*banned, *unknown]

    def _check_options(self) -> None:
        profile, keywords = self._task.model.profile, self._keywords
        self._options = options = _options.resolve(profile, keywords)
        prefixes = _checks.plain(keywords.get("prefix_ids"))
        by_row = [*options.by_row, *(n for n in _options.LAYOUT if keywords.get(n) is not None)]
        by_row += ["seed"] * hasattr(keywords.get("seed"), "__len__")
        by_row += ["prefix_ids"] * any(isinstance(row, list) for row in _options.listed(prefixes))
        if by_row:
            raise ValueError(
                f"{by_row[0]} differs by row; translate cuts texts into sentences, so it takes one "
                "value for all"
            )
        _options.refuse_idle_seed(options, keywords.get("seed"))
        self._count = options.copies * options.search.returned

    def _longest_sentence(self) -> int:
        """In tokens, without the prefix."""
        (least, most), task, profile = _SENTENCE_TOKENS, self._task, self._task.model.profile
        limit = profile.defaults.get("max_new_tokens", profile.max_length) or 2 * most
        # Two more allow for a language's token, and for a word that the prefix changes.
        room = min(profile.max_positions or math.inf, _core.limit("SOURCE"))
        room = int(room) - len(task.encode("", task.prefix)) - 2
        room //= 2 if profile.decoder_only else 1  # Its output shares the positions.
        return max(min(max(least, limit // 2), most, room), _LEAST_ROOM)

    def _first_seed(self) -> int | None:
        if self._options.search.method != "sampling":
            return None
        if (seed := self._keywords.get("seed")) is None:
            return _batch.draw_seed(self._task.model.profile)
        return _checks.integer("seed", seed, high=2**64 - 1)

    def _forcing_keywords(self) -> Keywords | None:
        """The options for sentences with forced words, or None if the search cannot force any."""
        search = self._options.search
        if search.method == "sampling":
            return None
        more = {"num_beams": _FORCING_BEAMS, "do_sample": False}
        return self._keywords | more if search.num_beams == 1 else self._keywords

    def _fits(self, text: str) -> bool:
        most = self._most_tokens
        return len(text) <= _TOKEN_CHARACTERS * most and len(self._task.encode(text)) <= most

    def _phrases(self, texts: Sequence[str], source: Sequence[int]) -> list[list[int]]:
        """The ids of those that the bans and the length limit allow. The rest become problems."""
        search = self._options.search
        room: float = search.max_new_tokens[0] + len(source) * search.relative_length
        room = min(room, (search.max_positions or math.inf) - len(source))
        room -= 2 + sum(map(len, search.force_words[0]))
        room -= len(_options.listed(_checks.plain(self._keywords.get("prefix_ids") or [])))
        banned, phrases = (*search.bad_words[0], *((end,) for end in search.end_ids)), []
        for ids in map(self._task.phrase, filter(self._task.can_write, texts)):
            if not _options.banned_part(ids, banned) and (room := room - len(ids)) >= 0:
                phrases.append(ids)
        return phrases

    def _part(self, work: _Work, sentence: Sentence, is_retried: bool = False) -> _Part:
        ids = self._task.encode(sentence.text, work.prefix)
        self._task.check_length(work.name, ids)
        seed = self._seed
        if seed is not None:
            seed = (seed + work.number + len(work.parts) * _SENTENCE_STRIDE) % 2**64
        phrases = self._phrases(sentence.terms, ids) if sentence.terms else []
        work.waiting += 1
        return _Part(work, sentence, Source(work.name, ids, seed, phrases), is_retried=is_retried)

    def _read(self, name: str, number: int, text: str) -> _Work:
        task, prefix = self._task, self._task.prefix
        task.check_line(name, text)
        token = task.language_tokens and _LANGUAGE_TOKEN.match(text)
        if token and token[1] in task.language_tokens:
            prefix, text = f"{token[1]} ", text[token.end() :]
        if task.is_bpe_text:
            work, text = _Work(name, number, prefix, "", None), text.strip()
            sentences = [Sentence(0, 0, text)] if text else []
        else:
            work = _Work(name, number, prefix, text, line := Line(text, self._rules))
            sentences = line.sentences
        for sentence in sentences:
            work.parts.append(self._part(work, sentence))
        return work

    def _retry(self, part: _Part) -> list[_Part]:
        """Returns what to decode next, if a result lacks a stand-in or may lack a clause."""
        work, sentence = part.work, part.sentence
        if not (work.line and self._forcing):
            return []
        has_ended = part.hypotheses[0].finish_reason == "end"
        may_halve = self._rules.language and has_ended and not part.is_retried
        if may_halve and _problems.is_short(sentence.text, part.texts[0], *_SUSPECT):
            part.halves = [self._part(work, half, True) for half in work.line.halves(sentence)]
            if part.halves:
                return part.halves
        found = [_restoring.find_stand_ins(sentence, text) for text in part.texts]
        if not all(all(each.values()) for each in found):
            phrases = self._phrases([*sentence.terms, *found[0]], part.source.ids)
            if len(phrases) > len(part.source.force_words):
                part.source, part.is_retried = part.source._replace(force_words=phrases), True
                return [part]
        return []

    def _decode(self, parts: list[_Part]) -> Iterator[list[_Part]]:
        """Yields the parts as they finish, with their hypotheses."""
        task, is_greedy = self._task, self._options.search.method == "greedy"
        for is_forced, keywords in [(False, self._keywords), (True, self._forcing)]:
            group = [part for part in parts if bool(part.source.force_words) == is_forced]
            if not (group and keywords):
                continue
            for finished in decode_sources(task.model, [part.source for part in group], keywords):
                for row, found in finished.items():
                    if is_forced and is_greedy:  # The scores of one call must be alike.
                        found = [h._replace(score=math.fsum(h.log_probabilities)) for h in found]
                    part = group[row]
                    part.hypotheses = found
                    part.texts = [task.decode(each.ids, part.source.ids) for each in found]
                yield [group[row] for row in finished]

    def _finish(self, part: _Part, k: int, problems: set[str]) -> str:
        """Returns a sentence's hypothesis `k` as the user gets it, and adds its problems."""
        task, work, sentence = self._task, part.work, part.sentence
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
        if sentence.spans:
            align = Alignment(task, work.prefix, sentence.text, source, hypothesis.ids)
            text, found[_problems.FORCED] = _restoring.restore(work.text, sentence, text, align)
        problems.update(problem for problem in found if found[problem])
        return text

    def _result(self, work: _Work) -> Translation:
        line, problems = work.line, set[str]()
        parts = [chosen for part in work.parts for chosen in part.chosen()]
        if line and _problems.is_unread(work.text, line.unread_letters()):
            problems.add(_problems.UNREAD)

        def joined(k: int) -> str:
            pieces, at = list[str](), 0
            for part in parts:
                text, start = self._finish(part, k, problems), part.sentence.start
                gap = line.copy(at, start) if line else ""
                pieces += gap or _spaced(pieces[-1] if pieces else "", text), text
                at = part.sentence.end
            return "".join(pieces) + (line.copy(at, len(work.text)) if line else "")

        texts = [joined(k) for k in range(self._count)]
        scores = [sum((p.hypotheses[k].score for p in parts), 0.0) for k in range(self._count)]
        tokens = sum(len(each.ids) for part in parts for each in part.hypotheses)
        said = [_problems.said(problem) for problem in _problems.ALL if problem in problems]
        return Translation(texts, scores, said, tokens)

    def translate(
        self, lines: Mapping[int, str], name: Callable[[int], str] = "line {}".format
    ) -> Iterator[dict[int, Translation]]:
        """Yields the lines, by their numbers, as they finish. No line affects another's result."""
        works = [self._read(name(n), n, text) for n, text in lines.items()]
        yield {work.number: self._result(work) for work in works if not work.parts}
        waiting = [part for work in works for part in work.parts]
        while waiting:
            parts, waiting = waiting, []
            for finished in self._decode(parts):
                results = {}
                for part in finished:
                    waiting += (again := self._retry(part))
                    part.work.waiting -= part not in again
                    if not part.work.waiting:
                        results[part.work.number] = self._result(part.work)
                yield results
