"""Tokens and their text, as they are made."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass

from ..text._tokenizer import Detokenizer
from ._batch import Batch
from ._decoding import Outputs

# A stream returns to Python this often, which is about two frames of a screen. Resuming costs up to
# half a millisecond, so a slice for each step would slow a small model down.
SLICE_MS = 30


@dataclass(frozen=True)
class Token:
    """One new token of a stream."""

    row: int
    id: int

    text: str | None
    """The whole characters that this token completes, if any. None without a tokenizer."""

    log_probability: float

    last: bool
    """Whether the row ends here."""

    finish_reason: str | None = None
    """With the last token: "end", "stop" or "length"."""


def tokens(batch: Batch, slices: Iterable[Outputs]) -> Generator[Token, None, None]:
    """Yields step by step and, within a step, row by row, wherever the slices end."""
    prompts, tokenizer = batch.sources.prompts(batch.model.profile), batch.model.tokenizer
    detokenizers = [Detokenizer(tokenizer, prompt) for prompt in prompts] if tokenizer else None
    shown = 0  # steps that earlier slices have yielded
    for outputs in slices:
        news = [outputs.hypotheses(row, start=shown)[0] for row in range(len(batch))]
        for step in range(steps := max((len(new.ids) for new in news), default=0)):
            for row, new in enumerate(news):
                if step >= len(new.ids):
                    continue
                reason = new.finish_reason if step + 1 == len(new.ids) else None
                token, last = new.ids[step], reason is not None
                text = detokenizers[row].add(token, last) if detokenizers else None
                yield Token(row, token, text, new.log_probabilities[step], last, reason)
        shown += steps
