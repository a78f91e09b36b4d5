"""Says which part of a source each part of its translation comes from, by cross-attention."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..base._devices import download
from ..engine._calls import fusion_score
from ..engine._requests import ScoreRequest
from ..text._restoring import Range
from . import _inputs
from ._task import Task


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of what both start with."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


@dataclass(eq=False)
class Alignment:
    """Computes nothing until it is called. Few sentences need it."""

    task: Task
    prefix: str
    source: str
    source_ids: list[int]
    ids: list[int]

    def _source_token(self, offset: int) -> int:
        """The token at a character. Not every tokenizer has offsets, so the start is read again."""
        before = self.prefix + self.task.prepared(self.source[:offset])
        return _shared(
            self.task.tokenizer.encode(before.rstrip(), self.task.literal), self.source_ids
        )

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        """Where each output token ends in the translation."""
        texts = [self.task.decode(self.ids[:n], self.source_ids) for n in range(len(self.ids) + 1)]
        return np.maximum.accumulate([_shared(text, texts[-1]) for text in texts[1:]])

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        """[output tokens, source tokens], without the prefix and the end token."""
        model, ids = self.task.model, np.array([[self.ids]], np.int64)
        first = self._source_token(0)
        # What an empty source has besides the prefix comes after the text.
        last = len(self.source_ids) - len(self.task.encode("", self.prefix.rstrip())) + first
        weights = np.zeros((len(self.ids), len(self.source_ids)))
        if model.profile.decoder_only:  # It has no cross-attention, so the order is assumed kept.
            columns = np.linspace(first, max(first, last - 1), len(self.ids)).round().astype(int)
            weights[range(len(self.ids)), columns.clip(max=len(self.source_ids) - 1)] = 1
            return weights
        padded = _inputs.pad_texts([self.source_ids], model)
        padded = padded._replace(start_ids=self.task.start_ids)
        request = ScoreRequest(padded.rows(model), ids, attentions=True, threads=model.threads)
        layers = download(fusion_score(model.description, model.weights, request)[1])[:, 0, 0]
        # The lower layers look at the whole sentence, and the upper ones at the word to translate.
        weights[:, first:last] = layers[len(layers) // 2 :].mean((0, 1))[:, first:last]
        return weights / np.maximum(weights.sum(1, keepdims=True), 1e-9)

    def __call__(self, units: Sequence[Range], ranges: Sequence[Range]) -> np.ndarray:
        shares = np.zeros((len(units), len(ranges)))
        if not units:
            return shares
        columns = [slice(*map(self._source_token, each)) for each in ranges]
        for row, (start, end) in zip(shares, units, strict=True):
            first, last = np.searchsorted(self._ends, [start + 1, end])
            tokens = self._weights[first : last + 1].mean(0)
            row[:] = [tokens[each].sum() for each in columns]
        return shares
