"""What a generation returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..base._devices import download
from ..engine import _core
from ..engine._calls import fusion_score
from ..engine._requests import ScoreRequest
from . import _inputs
from ._batch import Batch
from ._decoding import Finished


@dataclass(frozen=True)
class Generation:
    """Each field is indexed [row][hypothesis], best hypothesis first."""

    sequences: list[list[list[int]]]
    """New token ids: no start token and no prompt, the end token included."""

    scores: list[list[float]]
    """Beam search: the ranking score. Otherwise the summed log-probability or, for a model that
    PaddleNLP or PaddleFormers saved, the mean that its own generate gives."""

    texts: list[list[str]] | None
    """None if the model has no tokenizer."""

    log_probabilities: list[list[list[float]]] = field(repr=False)
    """One for each new token, after penalties and before top-k and top-p."""

    cross_attentions: list[list[np.ndarray]] | None = field(repr=False, compare=False)
    """With output_attentions=True: float32 [layers, heads, new tokens, source tokens]."""

    finish_reasons: list[list[str]]
    """ "end" for an end token, "stop" for a stop word or string, "length" for the limit."""

    @property
    def lengths(self) -> list[list[int]]:
        return [list(map(len, row)) for row in self.sequences]

    @property
    def summed_log_probabilities(self) -> list[list[float]]:
        return [list(map(math.fsum, row)) for row in self.log_probabilities]


def require_room_for_attentions(batch: Batch) -> None:
    """Runs before the generation, so it counts the longest output that a row may have."""
    steps, (rows, width) = int(batch.check().max(initial=0)), batch.sources.mask.shape
    hypotheses = rows * batch.options.copies * batch.options.search.returned
    size = 4 * batch.model.facts.cross_heads * hypotheses * steps * width
    what = f"the cross attentions of {steps} new tokens, for output_attentions=True,"
    _core.check_memory(what, 2 * size)  # a tensor, and the array that is made from it


def cross_attentions(batch: Batch, finished: Finished) -> dict[int, list[np.ndarray]]:
    """Scores the finished ids, since the search keeps no attentions of the beams that it tries."""
    if not finished:
        return {}
    model, rows = batch.model, list(finished)
    targets = _inputs.padded([each.ids for row in rows for each in finished[row]], -1)
    sources, mask = batch.sources.rows(model, rows), batch.sources.mask[rows]
    targets = targets.reshape(len(rows), len(finished[rows[0]]), targets.shape[1])
    request = ScoreRequest(sources, targets, attentions=True, threads=model.threads)
    found = download(fusion_score(model.description, model.weights, request)[1])
    return {
        row: [found[:, b, k, :, : len(each.ids), :kept] for k, each in enumerate(finished[row])]
        for b, (row, kept) in enumerate(zip(rows, mask.sum(1), strict=True))
    }


def collect(
    batch: Batch, found: Finished, maps: Mapping[int, list[np.ndarray]] | None = None
) -> Generation:
    """Puts the rows, which may finish in any order, into the caller's order.

    `maps` has their cross attentions.
    """
    rows, texts = [found[row] for row in range(len(batch))], None
    if tokenizer := batch.model.tokenizer:
        pairs = zip(rows, batch.sources.prompts(batch.model.profile), strict=True)
        texts = [[tokenizer.decode(each.ids, prompt) for each in row] for row, prompt in pairs]
    return Generation(
        sequences=[[each.ids for each in row] for row in rows],
        scores=[[each.score for each in row] for row in rows],
        texts=texts,
        log_probabilities=[[each.log_probabilities for each in row] for row in rows],
        cross_attentions=None if maps is None else [maps[row] for row in range(len(batch))],
        finish_reasons=[[str(each.finish_reason) for each in row] for row in rows],
    )
