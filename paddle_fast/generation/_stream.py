"""Tokens and their text, as they are made."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass

from ..models._tokenizers import Tokenizer
from ..ops._calls import Decoded

# About two frames of a screen. Resuming costs up to half a millisecond, which a small model's
# steps would feel if each were a slice.
SLICE_MS = 30

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


@dataclass(frozen=True)
class Token:
    """One new token of a stream."""

    row: int
    id: int

    text: str | None
    """What the row's text gains: whole characters, or none yet. None without a tokenizer."""

    log_probability: float

    last: bool
    """Whether the row ends here."""


class Speller:
    """Turns ids into text one at a time, at a cost that does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        # A token's text depends on what precedes it, so the ids last shown are decoded again.
        self._shown: list[int] = []
        self._held: list[int] = []

    def add(self, token: int, last: bool) -> str:
        self._held.append(token)
        text = self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
        if not text or (text.endswith(_UNFINISHED) and not last):
            return ""
        self._shown, self._held = self._held, []
        return text


def tokens(
    slices: Iterable[Decoded], rows: int, tokenizer: Tokenizer | None
) -> Generator[Token, None, None]:
    """Step by step and, within a step, row by row, wherever the slices fall."""
    spellers = [Speller(tokenizer) for _ in range(rows)] if tokenizer else None
    first = 0
    for decoded in slices:
        ids, values = decoded.ids.numpy()[:, 0], decoded.log_probabilities.numpy()[:, 0]
        lengths, running = decoded.lengths.numpy()[:, 0].tolist(), decoded.running.numpy()
        for step in range(first, steps := max(lengths, default=0)):
            for row in (row for row in range(rows) if step < lengths[row]):
                token, last = int(ids[row, step]), step + 1 == lengths[row] and not running[row]
                text = spellers[row].add(token, last) if spellers else None
                yield Token(row, token, text, float(values[row, step]), last)
        first = steps
