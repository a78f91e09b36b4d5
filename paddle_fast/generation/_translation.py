"""Translates lines: cuts them into sentences, decodes those, and puts the results together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import regex

from ..base import _checks
from ..engine import _core
from ..text import _restoring
from ..text._glossary import Glossary
from ..text._segments import Line, Rules, Sentence
from . import _batch, _options, _problems
from ._assembly import Part, Translation, Work, assemble
from ._sources import Source, decode_sources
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
# A term whose log-probability is below minus this is tried again, with its target in the source.
_RESISTED = 10
_SENTENCE_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of one line's sentences
_LANGUAGE_TOKEN = regex.compile(r"\s*(>>[^\s<>]+<<)\s*")


class Translator:
    def __init__(
        self, task: Task, glossary: object, split: str | None, avoid_unknown: bool
    ) -> None:
        self._task = task
        self._keywords = {"num_return_sequences": 1, **task.keywords}
        if _checks.flag("avoid_unknown", avoid_unknown):
            self._ban_unknown()
        self._check_options()
        self._seed, positions = self._first_seed(), task.model.profile.max_positions
        most = min(positions or math.inf, _core.limit("SOURCE"))
        # A decoder-only model's output shares the positions.
        self._most_source_tokens = int(most) // (2 if task.model.profile.decoder_only else 1)
        self._most_tokens = self._longest_sentence()
        if split is not None:
            _checks.choice("split", split, SPLITS)
        if task.is_bpe_text and (glossary is not None or split == "sentences"):
            raise ValueError("sentences and a glossary need ordinary text; give --raw, or raw=True")
        splits = split == "sentences" or (split is None and not task.has_own_prompts)
        terms = Glossary({} if glossary is None else glossary)
        if glossary and (self._seed is not None or task.keywords.get("num_beams") == 1):
            raise ValueError("a glossary needs num_beams above 1, and no sampling")
        self.splits = splits and not task.is_bpe_text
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
        room = self._most_source_tokens - len(task.encode("", task.prefix)) - 2
        return max(min(max(least, limit // 2), most, room), _LEAST_ROOM)

    def _first_seed(self) -> int | None:
        if self._options.search.method != "sampling":
            return None
        if (seed := self._keywords.get("seed")) is None:
            return _batch.draw_seed(self._task.model.profile)
        return _checks.integer("seed", seed, high=2**64 - 1)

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
        phrases = []
        for ids in map(self._task.phrase, filter(self._task.can_write, texts)):
            is_banned = _options.banned_part(ids, search.bad_words[0], search.end_ids)
            if not is_banned and (room := room - len(ids)) >= 0:
                phrases.append(ids)
        return phrases

    def _source(self, work: Work, sentence: Sentence, stand_ins: Sequence[str] = ()) -> Source:
        ids, seed = self._task.encode(sentence.text, work.prefix), self._seed
        self._task.check_length(work.name, ids)
        if seed is not None:
            seed = (seed + work.number + len(work.parts) * _SENTENCE_STRIDE) % 2**64
        forced = [*sentence.terms, *stand_ins]
        return Source(work.name, ids, seed, self._phrases(forced, ids) if forced else ())

    def _part(self, work: Work, sentence: Sentence, is_half: bool = False) -> Part:
        work.waiting += 1
        return Part(work, sentence, self._source(work, sentence), may_halve=not is_half)

    def _read(self, name: str, number: int, text: str) -> Work:
        task, prefix = self._task, self._task.prefix
        task.check_line(name, text)
        token = task.language_tokens and _LANGUAGE_TOKEN.match(text)
        if token and token[1] in task.language_tokens:
            prefix, text = f"{token[1]} ", text[token.end() :]
        if task.is_bpe_text:
            work, text = Work(name, number, prefix, "", None), text.strip()
            sentences = [Sentence(0, 0, text)] if text else []
        else:
            work = Work(name, number, prefix, text, line := Line(text, self._rules))
            sentences = line.sentences
        for sentence in sentences:
            work.parts.append(self._part(work, sentence))
        return work

    def _resisted(self, part: Part) -> list[str]:
        """The terms that the model had to be pushed to write, each apart from any longer one."""
        ids, values, *_ = part.hypotheses[0]
        ids, terms = list(ids), []
        for term in sorted(part.sentence.terms, key=len, reverse=True):
            size = len(phrase := self._task.phrase(term))
            starts = (i for i in range(len(ids)) if ids[i : i + size] == phrase)
            cost, at = min(((-sum(values[i : i + size]), i) for i in starts), default=(math.inf, 0))
            if cost > _RESISTED:
                terms.append(term)
            else:
                ids[at : at + size] = [-1] * size
        return terms

    def _show_terms(self, part: Part, line: Line) -> list[Part]:
        """Search alone tends to add an unlikely term beside the word that it should replace."""
        if part.has_targets or part.is_forced or not (terms := self._resisted(part)):
            return []
        sentence = line.with_targets(part.sentence, terms)
        ids = self._task.encode(sentence.text, part.work.prefix)
        if sentence.text == part.sentence.text or len(ids) > self._most_source_tokens:
            return []
        part.sentence, part.source = sentence, self._source(part.work, sentence)
        part.has_targets = True
        return [part]

    def _halve(self, part: Part, line: Line) -> list[Part]:
        """A short result may lack a clause."""
        has_ended = part.hypotheses[0].finish_reason == "end"
        may_halve = part.may_halve and has_ended and self._rules.language
        if may_halve and _problems.is_short(part.sentence.text, part.texts[0], *_SUSPECT):
            part.halves = [self._part(part.work, half, True) for half in line.halves(part.sentence)]
        return part.halves

    def _force_stand_ins(self, part: Part) -> list[Part]:
        found = [_restoring.find_stand_ins(part.sentence, text) for text in part.texts]
        if part.is_forced or all(all(each.values()) for each in found):
            return []
        source = self._source(part.work, part.sentence, list(found[0]))
        if len(source.force_words) <= len(part.source.force_words):
            return []
        part.source, part.is_forced, part.may_halve = source, True, False
        return [part]

    def _retry(self, part: Part) -> list[Part]:
        """Returns what to decode next to mend a result. A sampled one is left as drawn."""
        if not (line := part.work.line) or self._seed is not None:
            return []
        return (
            self._show_terms(part, line) or self._halve(part, line) or self._force_stand_ins(part)
        )

    def _decode(self, parts: list[Part]) -> Iterator[list[Part]]:
        """Yields the parts as they finish, with their hypotheses."""
        task, is_greedy = self._task, self._options.search.method == "greedy"
        beams = self._options.search.num_beams
        forcing = {"num_beams": _FORCING_BEAMS if beams == 1 else beams, "do_sample": False}
        for is_forced in sorted({bool(part.source.force_words) for part in parts}):
            group = [part for part in parts if bool(part.source.force_words) == is_forced]
            keywords = self._keywords | (forcing if is_forced else {})
            for finished in decode_sources(task.model, [part.source for part in group], keywords):
                for row, found in finished.items():
                    if is_forced and is_greedy:  # The scores of one call must be alike.
                        found = [h._replace(score=math.fsum(h.log_probabilities)) for h in found]
                    part = group[row]
                    part.hypotheses = found
                    part.texts = [task.decode(each.ids, part.source.ids) for each in found]
                yield [group[row] for row in finished]

    def translate(
        self, lines: Mapping[int, str], name: Callable[[int], str] = "line {}".format
    ) -> Iterator[dict[int, Translation]]:
        """Yields the lines, by their numbers, as they finish. No line affects another's result."""
        works = [self._read(name(n), n, text) for n, text in lines.items()]
        yield {
            work.number: assemble(self._task, work, self._count) for work in works if not work.parts
        }
        waiting = [part for work in works for part in work.parts]
        while waiting:
            parts, waiting = waiting, []
            for finished in self._decode(parts):
                results = {}
                for part in finished:
                    waiting += (again := self._retry(part))
                    part.work.waiting -= part not in again
                    if not part.work.waiting:
                        results[part.work.number] = assemble(self._task, part.work, self._count)
                yield results
