"""Cuts text into words: as BERT does, which PaddleNLP has changed a little, and with jieba."""

from __future__ import annotations

import importlib
import re
import string
import unicodedata
from collections.abc import Container, Iterator

_CHINESE = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf"
    "\U0002f800-\U0002fa1f]"
)
_OTHER_SYMBOLS = "\xad\xb2\xb5\xba\xd8\u014b\u01b1\u3007"  # PaddleNLP sets these apart too.
_LONGEST_WORD = 100  # A longer word is unknown.


def jieba_words(text: str, guess: bool = True) -> list[str]:
    """`guess` lets jieba find words that its dictionary lacks."""
    try:
        jieba = importlib.import_module("jieba")  # Only three of PaddleNLP's classes need it.
    except ImportError:
        raise ImportError(
            "this model's tokenizer cuts text into words with jieba; run `pip install jieba`, or "
            "give ids"
        ) from None
    return jieba.lcut(text, HMM=guess)


def is_chinese(text: str) -> bool:
    """Says whether the text is one Chinese character."""
    return bool(_CHINESE.fullmatch(text))


def is_punctuation(text: str) -> bool:
    """Says whether the text is one mark. All of ASCII's signs count."""
    return len(text) == 1 and (text in string.punctuation or unicodedata.category(text)[0] == "P")


def without_controls(text: str) -> str:
    return "".join(c for c in text if c in "\t\n\r" or unicodedata.category(c)[0] != "C")


def without_accents(text: str) -> str:
    """Also replaces compatibility characters, such as full-width letters."""
    return "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))


def _basic_words(text: str, lower: bool) -> list[str]:
    text = _CHINESE.sub(r" \g<0> ", without_controls(text).replace("\ufffd", ""))
    if lower:
        decomposed = unicodedata.normalize("NFD", text.lower())
        text = "".join(c for c in decomposed if unicodedata.category(c) != "Mn")

    def stands_alone(c: str) -> bool:
        return is_punctuation(c) or unicodedata.category(c)[0] == "S" or c in _OTHER_SYMBOLS

    return "".join(f" {c} " if stands_alone(c) else c for c in text).split()


def _longest_first(word: str, vocabulary: Container[str]) -> list[str] | None:
    pieces: list[str] = []
    while word:
        mark = "##" if pieces else ""
        size = next((n for n in range(len(word), 0, -1) if mark + word[:n] in vocabulary), 0)
        if not size:
            return None
        pieces.append(mark + word[:size])
        word = word[size:]
    return pieces


def word_pieces(text: str, vocabulary: Container[str], unknown: str, lower: bool) -> Iterator[str]:
    """Yields BERT's pieces, in which ## marks the later parts of a word."""
    for word in _basic_words(text, lower):
        yield from (len(word) <= _LONGEST_WORD and _longest_first(word, vocabulary)) or [unknown]
