"""Finds where sentences end, and where a long one is best cut."""

from __future__ import annotations

from collections.abc import Iterator

import regex
import sentencex

# These scripts put no spaces between words.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
WIDE = r"\u3000-\u303f\uff01-\uff20"  # Chinese and Japanese punctuation
# One character as a reader sees it, apart from a space. The library's \X takes quadratic time.
SIGN = (
    r"(?:\p{Regional_Indicator}{2}|\S)"
    r"(?:[\p{M}\p{Emoji_Modifier}\U000e0020-\U000e007f]|\u200d\p{Extended_Pictographic}?)*+"
)

# sentencex never splits between quotes or brackets, but a model drops sentences there as it does
# anywhere. So they are hidden from it, apart from the apostrophes within words.
_QUOTE = regex.compile(r"""(?!(?<=\w)['\u2019]\w)["'`\p{Ps}\p{Pe}\p{Pi}\p{Pf}]""")
_OPENING = regex.compile(r"(?r)(?<=\s)\S+|[\p{Ps}\p{Pi}]*")
_FIRST_WORD = regex.compile(r"[\W_]*(\w*)")
_TITLE = regex.compile(r"(?r)\b(?:Ms|Mx|Messrs)\.\s*")  # sentencex's lists lack these.
_PLAIN_ENDING = regex.compile(r"(?r)\p{L}{4}\.\s*")

# Places to cut, best first. Each match ends where the second part starts.
_BOUNDARIES = [
    regex.compile(pattern)
    for pattern in (
        r"[.!?\u2026]\p{P}{0,3}\s+|[\u3002\uff01\uff1f]\p{Pe}?",
        r"[;:]\s+|[\uff1b\uff1a]|\s\p{Pd}+\s+",
        r",\s+|[\uff0c\u3001]",
        r"\s+",
        rf"[\p{{P}}{UNSPACED}]\p{{M}}*",
        SIGN,
    )
]


def _starts_sentence(text: str, previous: int, start: int, has_capitals: bool) -> bool:
    """Vetoes a boundary that would cut off a fragment."""
    opening = _FIRST_WORD.match(text, start)
    if not (opening and opening[1]) or _TITLE.match(text, previous, start):
        return False
    # Where a writer uses capitals, a small letter follows "a.m." or "Why?" within a sentence.
    goes_on = has_capitals and opening[1].islower()
    return not goes_on or bool(_PLAIN_ENDING.match(text, previous, start))


def sentence_ranges(text: str, language: str) -> Iterator[tuple[int, int]]:
    """Yields ranges that cover the text. Each has the spaces that follow its sentence."""
    shown, has_capitals = _QUOTE.sub(" ", text), text != text.lower()
    previous, end, has_letters = 0, 0, False
    for sentence in filter(None, map(str.strip, sentencex.segment(language, shown))):
        first = shown.index(sentence, end)
        opening = _OPENING.match(text, end, first)
        start, end = opening.start() if opening else first, first + len(sentence)
        if has_letters and _starts_sentence(text, previous, start, has_capitals):
            yield previous, start
            previous, has_letters = start, False
        has_letters = has_letters or any(map(str.isalpha, sentence))
    yield previous, len(text)


def best_cut(text: str) -> int | None:
    """Returns the best boundary near the middle, or None for a text of one character."""
    for boundary in _BOUNDARIES:
        cuts = (match.end() for match in boundary.finditer(text))
        cut = min(cuts, key=lambda cut: abs(2 * cut - len(text)), default=0)
        if len(text) <= 5 * cut <= 4 * len(text):  # A shorter part would lack its context.
            return cut
    return None
