"""What a model reads for a sentence, and what its output says: languages, prefixes and raw text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence

import regex

from ..base import _checks
from ..engine import _core
from ..text._raw_text import raw_text
from ..text._sentences import UNSPACED
from ..text._tokenizer import Languages, Tokenizer
from ..text._word_tokenizer import WordTokenizer
from . import _languages, _texts
from ._loaded import Loaded
from ._options import LANGUAGES, Keywords

NO_PREFIX = "none"  # as a target language: each line holds its own task
_SOURCE, _TARGET = "source_language, or --from,", "target_language, or --to,"

_UNUSUAL = re.compile(r"[^\s!-~]")
# Normalising these changes their meaning, as from 3² to 32. Other forms only look different.
_LOSSY_FORMS = ("<super>", "<sub>", "<fraction>", "<circle>", "<square>", "<font>")
_MICRO, _JOINERS = "\xb5", "\u200c\u200d"
_STARTS_UNSPACED = regex.compile(f"[{UNSPACED}]")


def _require_known(name: str, code: str | None, known: Sequence[str]) -> None:
    if code is not None and code not in known:
        raise ValueError(f"{name} is {code!r}; it must be one of {', '.join(known)}")


def _task_prefix(
    prefixes: Mapping[str, str], source: str | None, target: str | None
) -> tuple[str, str | None]:
    """Returns the prefix and its source language. T5 translates to German unless it is told."""
    pairs = {(task.rpartition("_to_")[0], task.rpartition("_to_")[2]): task for task in prefixes}
    if all(first for first, _ in pairs):
        _require_known(_SOURCE, source, list(dict.fromkeys(first for first, _ in pairs)))
    offered = {to: first for first, to in reversed(pairs) if source in (None, first) or not first}
    _require_known(_TARGET, target, [*sorted(offered), NO_PREFIX])
    target = target or ("de" if "de" in offered else list(offered)[-1])
    return prefixes[pairs[offered[target], target]], offered[target] or source


class Task:
    """`keywords` are the options that go on to the search."""

    def __init__(
        self, model: Loaded, keywords: Keywords, prefix: str | None = None, raw: bool = False
    ) -> None:
        self.model, self.keywords = model, dict(keywords)
        self.tokenizer = _texts.require_tokenizer(model.tokenizer, "it cannot read text")
        self.literal = _texts.is_literal(keywords.get("split_special_tokens"), usual=True)
        source, target = (self.keywords.pop(name, None) for name in LANGUAGES)
        source = None if source is None else _checks.text("source_language", source)
        target = None if target is None else _checks.text("target_language", target)
        self.prefix = "" if prefix is None else _checks.text("prefix", prefix)
        self.has_own_prompts = target == NO_PREFIX
        words = self.tokenizer if isinstance(self.tokenizer, WordTokenizer) else None
        self.is_bpe_text = bool(words) and not raw
        # A Marian line may open with the token of its own target language.
        self.language_tokens = {token.strip() for token in self.tokenizer.task_prefixes.values()}

        if model.profile.decoder_only and prefix is None:
            raise ValueError(
                "this model has no encoder, so it would continue each line, not translate it; say "
                "what to do with prefix, or --prefix, or use generate"
            )
        if self.tokenizer.languages:
            source = self._choose_codes(self.tokenizer.languages, source, target)
        elif prefix is not None and target is not None:
            raise ValueError(f"{_TARGET} and prefix both choose the task; give one of them")
        elif model.profile.task_prefixes and prefix is None and not self.has_own_prompts:
            self.prefix, source = _task_prefix(model.profile.task_prefixes, source, target)
        else:
            source, target = self._check_pair(source, target, bool(words and raw))
        # The first part of "zh_CN" or "deu_Latn" is the language.
        self.language = re.split("[-_]", source)[0].lower() if source else None
        self._raw = words and (raw_text(words, True, source), raw_text(words, False, target))
        self.start_ids = _languages.choose_targets(model, self.keywords, 1)[1]
        self._kept: dict[str, bool] = {}  # whether the tokenizer keeps each character
        self._last: tuple[str, list[int]] | None = None  # Most lines are checked twice as one text.

    def _choose_codes(
        self, languages: Languages, source: str | None, target: str | None
    ) -> str | None:
        self.keywords |= dict(zip(LANGUAGES, (source, target), strict=True))
        (reader,) = _languages.readers(self.tokenizer, self.keywords, 1)
        assert isinstance(reader, Tokenizer)
        self.tokenizer = reader
        lacks_target = _languages.lacks_target(self.model, languages, self.keywords)
        if languages.target is None and lacks_target:
            raise ValueError(
                f"this model writes {len(languages.ids)} languages; choose one with --to, or "
                f"target_language, such as {next(iter(languages.ids))}"
            )
        return source or languages.source

    def _check_pair(
        self, source: str | None, target: str | None, takes_any: bool
    ) -> tuple[str | None, str | None]:
        """A code that the model's files lack still says how to split and join the text."""
        own_source, own_target = self.tokenizer.language_pair
        if own_source and re.fullmatch("[a-z]{2}", own_source):  # Others name groups of languages.
            _require_known(_SOURCE, source, [own_source])
        if source is not None and not re.fullmatch("[a-z]{2,3}(?:[-_][A-Za-z]+)?", source):
            raise ValueError(f"{_SOURCE} is {source!r}; it must be a language code, such as en")
        if target in (None, NO_PREFIX):
            target = own_target
        elif tokens := self.tokenizer.task_prefixes:
            _require_known(_TARGET, target, sorted(tokens))
            self.prefix = tokens[target]
        elif own_target:
            _require_known(_TARGET, target, [own_target])
        elif not (takes_any and re.fullmatch("[a-z]{2,3}", target)):
            raise ValueError(
                f"{_TARGET} is {target!r}; this model has no task prefixes or language codes, so "
                "leave it out, or give its task as prefix, or --prefix"
            )
        return source or own_source, target

    def check_line(self, name: str, line: str, is_source: bool = True) -> None:
        """Refuses a line that is too long to tokenise, or is plainly in the other form."""
        _core.check_text("SOURCE" if is_source else "OUTPUT", name, _checks.text(name, line))
        side = self._raw[0 if is_source else 1] if self._raw else None
        if side and self.is_bpe_text and (word := side.raw_word_in(line)):
            raise ValueError(
                f"{name} has {word!r}, so it is not BPE text; for ordinary text, give --raw, or "
                "raw=True"
            )
        if side and not self.is_bpe_text and (piece := side.piece_in(line)):
            raise ValueError(
                f"{name} has the piece {piece!r}, so it is BPE text already; leave out --raw, or "
                "give raw=False"
            )

    def prepared(self, text: str, is_source: bool = True) -> str:
        """The text as the tokenizer takes it."""
        if not self._raw or self.is_bpe_text:
            return text
        return self._raw[0 if is_source else 1].to_pieces(text)

    def encode(self, text: str, prefix: str = "") -> list[int]:
        if prefix:
            return self.tokenizer.encode(prefix + self.prepared(text), self.literal)
        if not self._last or self._last[0] != text:
            self._last = text, self.tokenizer.encode(self.prepared(text), self.literal)
        return self._last[1]

    def check_length(self, name: str, ids: Sequence[int], kind: str = "SOURCE") -> None:
        _core.length_check(kind)(name, len(ids))
        if len(ids) > (positions := self.model.profile.max_positions or len(ids)):
            raise ValueError(
                f"{name} has {len(ids)} tokens; the model has positions for {positions}, so split "
                "the line"
            )

    def decode(self, ids: Sequence[int], source: Sequence[int]) -> str:
        """The text of an output, on one line."""
        prompt = source if self.model.profile.decoder_only else []
        text = " ".join(self.tokenizer.decode(ids, prompt).splitlines()).strip()
        return self._raw[1].from_pieces(text) if self._raw and not self.is_bpe_text else text

    @property
    def writes_capitals(self) -> bool:
        return not (self._raw and self._raw[1].is_lower)

    def phrase(self, text: str) -> list[int]:
        """The ids that a phrase has in the middle of an output."""
        tokenizer, is_unspaced = self.tokenizer, _STARTS_UNSPACED.match(text)
        spaced = ("" if is_unspaced else " ") + self.prepared(text, is_source=False)
        ids = tokenizer.encode_after(tokenizer.encode_output("a"), spaced, literal=True)
        return ids[1:] if is_unspaced and not tokenizer.join(ids[:1]).strip() else ids

    def _keeps(self, character: str) -> bool:
        """A normaliser may drop or change a character without making it unknown."""
        if character in _JOINERS:  # These belong to a word's spelling.
            return True
        is_lossy = unicodedata.decomposition(character).startswith(_LOSSY_FORMS)
        normal = unicodedata.normalize("NFKC", character)
        others = ["", " ", normal] if is_lossy or character == _MICRO else ["", " "]
        if character.isprintable() and self._raw:  # Moses's changes to punctuation are wanted.
            return True
        ids = self.encode(f"a{character}1")
        return all(ids != self.encode(f"a{other}1") for other in others)

    def _keeps_all(self, text: str) -> bool:
        unusual = set(_UNUSUAL.findall(text))
        self._kept |= {c: self._keeps(c) for c in unusual if c not in self._kept}
        return all(map(self._kept.__getitem__, unusual))

    def can_read(self, text: str) -> bool:
        return self._keeps_all(text) and not self.tokenizer.source_has_unknown(self.encode(text))

    def can_write(self, text: str) -> bool:
        ids = self.phrase(text)
        return bool(ids) and self._keeps_all(text) and not self.tokenizer.has_unknown(ids)
