"""Tokens and their text, as they are made."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from ..text._tokenizer import Detokenizer
from ._decoding import Run

# A stream returns to Python this often, which is about two frames of a screen. A return for each
# step would slow a small model down.
_READ_MS = 30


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


def tokens(run: Run) -> Generator[Token, None, None]:
    """Yields step by step and, within a step, row by row, however far each row has come."""
    batch = run.batch
    prompts, tokenizer = batch.sources.prompts(batch.model.profile), batch.model.tokenizer
    detokenizers = [Detokenizer(tokenizer, prompt) for prompt in prompts] if tokenizer else None
    # For each row: ids, log-probabilities, and with the last a finish reason.
    unread: list[deque[tuple[int, float, str | None]]] = [deque() for _ in prompts]
    turns = deque(range(len(batch)))
    while turns:
        row = turns.popleft()
        while not unread[row]:
            for number, (ids, values, _, reason) in run.read(_READ_MS):
                reasons = [*[None] * (len(ids) - 1), reason]
                unread[number] += zip(ids, values, reasons, strict=True)
        token, value, reason = unread[row].popleft()
        if not (last := reason is not None):
            turns.append(row)
        text = detokenizers[row].add(token, last) if detokenizers else None
        yield Token(row, token, text, value, last, reason)


class Stream(Generator[Token, None, None]):
    """A generator of a run's tokens, which any thread may close, even while another waits in it."""

    def __init__(self, run: Run, made: Generator[Token, None, None]) -> None:
        self._tokens: Generator[Token, None, None] | None = made
        self._cancel = weakref.finalize(self, run.request.cancel)
        self._cancel.atexit = False

    def send(self, value: None) -> Token:
        if (made := self._tokens) is None:
            raise StopIteration
        try:
            return next(made)
        except InterruptedError:
            if self._tokens is None:
                raise StopIteration from None
            raise

    def throw(self, *error: Any) -> Token:
        self.close()
        return super().throw(*error)

    def close(self) -> None:
        self._tokens = None  # Its last reference goes, which closes it.
        self._cancel()


def stream(run: Run) -> Stream:
    def released_at_the_end() -> Generator[Token, None, None]:
        with contextlib.closing(run):
            yield from tokens(run)

    return Stream(run, released_at_the_end())
