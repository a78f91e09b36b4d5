"""Tokens and their text, as they are made."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass

from ..base._devices import download
from ..engine._calls import Decoded
from ..text._tokenizer import Detokenizer
from . import _decoding
from ._endings import finish_reason
from ._loaded import Loaded

# About two frames of a screen. Resuming costs up to half a millisecond, which a small model's
# steps would feel if each were a slice.
SLICE_MS = 30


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

    finish_reason: str | None = None
    """With the last token: "end", "stop" or "length"."""


def tokens(
    model: Loaded, request: _decoding.Request, slices: Iterable[Decoded]
) -> Generator[Token, None, None]:
    """Step by step and, within a step, row by row, wherever the slices fall."""
    prompts, tokenizer = _decoding.prompts(model.profile, request.arrays), model.tokenizer
    detokenizers = [Detokenizer(tokenizer, prompt) for prompt in prompts] if tokenizer else None
    first = 0
    for decoded in slices:
        ids, values = download(decoded.ids)[:, 0], download(decoded.log_probabilities)[:, 0]
        lengths, running = download(decoded.lengths)[:, 0].tolist(), download(decoded.running)
        for step in range(first, steps := max(lengths, default=0)):
            for row in (row for row in range(len(prompts)) if step < lengths[row]):
                token, last = int(ids[row, step]), step + 1 == lengths[row] and not running[row]
                text, reason = detokenizers[row].add(token, last) if detokenizers else None, None
                if last:
                    made = ids[row, : step + 1].tolist()
                    reason = finish_reason(model, request.search, row, len(prompts[row]), made)
                yield Token(row, token, text, float(values[row, step]), last, reason)
        first = steps
