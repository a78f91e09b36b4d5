"""Turns ordinary text into the BPE text of PaddleNLP's translation models, and back."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

from ._word_tokenizer import CODES, WordTokenizer

_JOINT = "@@"  # ends a piece that its word goes on after
_MERGE = re.compile(r"(\S+ \S+)(?: \d+)?")  # fastBPE adds a count.
_CACHED_WORDS, _LONGEST_PIECE = 100_000, 64


def _read_merges(codes: bytes) -> str:
    """Returns them in subword-nmt's form. That library would end the process at a bad line."""
    lines = [line.strip("\r ") for line in codes.decode("utf-8-sig", "replace").split("\n")]
    has_version = lines[0] in ("#version: 0.1", "#version: 0.2")
    merges = {n: _MERGE.fullmatch(line) for n, line in enumerate(lines, 1) if line}
    for number in (n for n, merge in merges.items() if not merge or "\ufffd" in merge[0]):
        raise ValueError(
            f"line {number} of the model's BPE codes is {lines[number - 1][:40]!r}; it must be two "
            "pieces with a space between them, in UTF-8"
        )
    if len(merges) <= has_version:
        raise ValueError("the model's BPE codes are empty")
    has_counts = not has_version and all(merge[0] != merge[1] for merge in merges.values() if merge)
    rows = [merge[1] for merge in merges.values() if merge]
    return "\n".join(["#version: 0.2", *rows] if has_counts else rows)


class RawText:
    """One language of the model. Moses tokenises it, as it did the usual training sets."""

    def __init__(self, tokenizer: WordTokenizer, is_source: bool, language: str | None) -> None:
        self._codes, self._language = tokenizer.codes, language or "en"
        self._words = tokenizer.words(is_source)
        ordinary = [word for word in self._words if not re.fullmatch(r"<.+>|\[.+\]|_\w+", word)]
        self.is_lower = all(word == word.lower() for word in ordinary)
        # Moses escapes these signs unless it is told not to.
        self._escapes = any(re.match("&(?:quot|apos|amp);", word) for word in ordinary)

    @functools.cached_property
    def _moses(self) -> tuple[Any, Any, Any]:
        import sacremoses  # It takes half a second, and BPE text seldom needs it.

        language = self._language
        return (
            sacremoses.MosesPunctNormalizer(language, norm_quote_commas=False, norm_numbers=False),
            sacremoses.MosesTokenizer(language),
            sacremoses.MosesDetokenizer(language),
        )

    @functools.cached_property
    def _merges(self) -> str:
        return _read_merges(self._codes or b"")

    def _new_bpe(self, vocabulary: Collection[str] | None) -> Any:
        from subword_nmt.apply_bpe import BPE

        return BPE(io.StringIO(self._merges), separator=_JOINT, vocab=vocabulary)

    @functools.cached_property
    def _bpe(self) -> Any:
        """It splits a piece further if the vocabulary lacks it."""
        return self._new_bpe(self._words)

    @functools.cached_property
    def _plain_bpe(self) -> Any:
        """None without sound codes, which BPE text does not need."""
        try:
            return self._new_bpe(None)
        except ValueError:
            return None

    def _tokens(self, text: str) -> list[str]:
        normalizer, tokenizer, _ = self._moses
        # Moses's rules for a full stop depend on capitals, so the case must not matter to them.
        text = normalizer.normalize(text.lower() if self.is_lower else text)
        return tokenizer.tokenize(text, escape=self._escapes)

    @staticmethod
    def _split(bpe: Any, tokens: list[str]) -> list[str]:
        if len(bpe.cache) > _CACHED_WORDS:
            bpe.cache = {}  # Another thread may be reading the old one.
        return bpe.segment_tokens(tokens)

    def to_pieces(self, text: str) -> str:
        tokens = self._tokens(text)
        if self._codes is not None:
            return " ".join(self._split(self._bpe, tokens))
        for word in (token for token in tokens if token not in self._words):
            starts = range(1, min(len(word), _LONGEST_PIECE))
            if any(word[:size] + _JOINT in self._words for size in starts):
                raise ValueError(
                    f"{word!r} must be split into BPE pieces, but the model has no {CODES}; put "
                    "that file in its folder, or name it as bpe_codes, or with --bpe-codes"
                )
        return " ".join(tokens)

    def from_pieces(self, pieces: str) -> str:
        words = re.sub(f"{_JOINT}(?: |$)", "", pieces).replace("##AT##-##AT##", "@-@")
        return self._moses[2].detokenize(words.split())

    def piece_in(self, text: str) -> str | None:
        """Returns a piece that shows the text to be BPE text."""
        pieces = (word for word in text.split()[:-1] if word.endswith(_JOINT))
        return next((piece for piece in pieces if piece in self._words), None)

    def raw_word_in(self, text: str) -> str | None:
        """Returns a word that shows the text to be raw: it is known only once it is prepared."""
        for word in () if f"{_JOINT} " in text else text.split():
            if word not in self._words:
                plain = [word.lower() if self.is_lower else word]  # This spares loading Moses.
                tokens = plain if word.isalnum() else self._tokens(word)
                pieces = self._split(self._plain_bpe, tokens) if self._plain_bpe else tokens
                if pieces and all(piece in self._words for piece in pieces):
                    return word
        return None


_KEPT: WeakKeyDictionary[WordTokenizer, dict[tuple[bool, str | None], RawText]]
_KEPT = WeakKeyDictionary()


def raw_text(tokenizer: WordTokenizer, is_source: bool, language: str | None) -> RawText:
    """Returns a kept one, since reading the vocabulary and the codes outlasts a short call."""
    kept = _KEPT.setdefault(tokenizer, {})
    if (is_source, language) not in kept:
        kept[is_source, language] = RawText(tokenizer, is_source, language)
    return kept[is_source, language]
