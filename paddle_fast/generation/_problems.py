"""What can be lost in a translation. Each sentence has a gap for the place."""

from __future__ import annotations

import regex

UNREAD = "the model cannot read some characters of {}"
UNKNOWN = "the model wrote an unknown token in {}"
CUT = "the length limit cut off {}"
FORCED = "a protected span had to be put back by force in {}"
SHORT = "the result is far shorter than its source in {}"
TERM = "a term of the glossary is missing from {}"
ALL = (UNREAD, UNKNOWN, CUT, FORCED, SHORT, TERM)

# A translation has less than this share of its source's length only if something is missing.
# Short sources, such as "How do you do?", vary too much to judge.
_LEAST_SHARE, _LEAST_SOURCE = 0.5, 30
# One of these says about as much as three letters.
_DENSE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]")
_LONGEST_NAME = 20  # More letters in a row that a model cannot read are a passage, not a name.


def said(problem: str) -> str:
    """As a result has it."""
    return problem.format("this text")


def size(text: str) -> int:
    return len(text) + 2 * len(_DENSE.findall(text))


def is_unread(source: str, runs: list[str]) -> bool:
    """Says whether these runs of letters, which were copied, needed translating."""
    is_most = bool(runs) and 2 * sum(map(len, runs)) > sum(map(str.isalpha, source))
    return is_most or any(size(run) > _LONGEST_NAME for run in runs)


def is_short(
    source: str, text: str, share: float = _LEAST_SHARE, least: int = _LEAST_SOURCE
) -> bool:
    return size(source) >= least and size(text) < share * size(source)
