"""Finds a glossary's terms in a text."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import regex

from ..base import _checks
from ._sentences import SIGN
from ._spans import LETTER

# Terms are compared word by word, so their spacing does not matter. A sign counts as a word, and
# so does each character of a script that has no spaces.
_WORD = regex.compile(rf"(?:{LETTER}|_)+|{SIGN}")


class Term(NamedTuple):
    start: int
    end: int
    target: str


def _spelling(word: str) -> str:
    return unicodedata.normalize("NFC", word).replace("\u2019", "'")


def words_of(term: str) -> tuple[str, ...]:
    return tuple(map(_spelling, _WORD.findall(term)))


def _is_spelt(own: tuple[str, ...], found: tuple[str, ...]) -> bool:
    """A term's capitals must be there, so that "US" is not "us". A small letter may be either."""
    pairs = zip("".join(own), "".join(found), strict=False)
    return all(a == b for a, b in pairs if a.isupper())


class Glossary:
    def __init__(self, terms: object) -> None:
        if not isinstance(terms, Mapping):
            raise TypeError(f"glossary is a {type(terms).__name__}; it must map terms to terms")
        self._spellings: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
        self._lengths: dict[str, set[int]] = {}  # of the terms that start with each word
        for source, target in terms.items():
            words = words_of(_checks.text("a term of the glossary", source))
            target = " ".join(_checks.text(f"glossary[{source!r}]", target).split())
            if not (words and target):
                raise ValueError(f"glossary[{source!r}] is {target!r}; neither term may be blank")
            folded = tuple(map(str.lower, words))
            earlier = self._spellings.setdefault(folded, {}).setdefault(words, target)
            if earlier != target:
                raise ValueError(f"glossary gives {source!r} both {earlier!r} and {target!r}")
            self._lengths.setdefault(folded[0], set()).add(len(words))

    def _target(self, found: tuple[str, ...]) -> str | None:
        spellings = self._spellings.get(tuple(map(str.lower, found)), {})
        fitting = [own for own in spellings if _is_spelt(own, found)]
        closest = max(fitting, key=lambda own: sum(map(str.isupper, "".join(own))), default=None)
        return None if closest is None else spellings[closest]

    def target_of(self, text: str) -> str | None:
        """Returns the translation of a text that is one term."""
        return self._target(words_of(text)) if self._lengths else None

    def find(self, text: str) -> Iterator[Term]:
        """Yields terms that do not overlap: the first, and the longest that starts there."""
        matches = list(_WORD.finditer(text)) if self._lengths else []
        words, free = tuple(_spelling(match[0]) for match in matches), 0
        for first, word in enumerate(words):
            lengths = self._lengths.get(word.lower(), ()) if first >= free else ()
            ends = (first + length for length in sorted(lengths, reverse=True))
            for end in itertools.dropwhile(len(words).__lt__, ends):
                if target := self._target(words[first:end]):
                    yield Term(matches[first].start(), matches[end - 1].end(), target)
                    free = end
                    break
