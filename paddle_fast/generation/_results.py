"""What a generation returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base._devices import download
from ..engine import _core
from ..engine._calls import Decoded
from ..engine._records import read_records
from . import _decoding, _options
from ._endings import finish_reason
from ._loaded import Loaded


@dataclass(frozen=True)
class Generation:
    """Each field is indexed [row][hypothesis], best hypothesis first."""

    sequences: list[list[list[int]]]
    """New token ids: no start token and no prompt, the end token included."""

    scores: list[list[float]]
    """Beam search: the ranking score. Otherwise the summed log-probability."""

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


def trimmed(values: np.ndarray, lengths: np.ndarray) -> list[list[Any]]:
    """Each line of `values` [..., T], as a list of its own length."""
    lines = values.reshape(lengths.size, values.shape[-1])
    return [line[:n].tolist() for line, n in zip(lines, lengths.ravel().tolist(), strict=True)]


def require_room_for_attentions(model: Loaded, request: _decoding.Request) -> None:
    """Before the generation, so for the longest output that it may have."""
    fields, records = request.search.fields, read_records(model.description)
    heads = sum(int(record["heads"]) for kind, record in records if kind == "cross_attention")
    rows, width = request.arrays["source_mask"].shape
    steps = max(_options.listed(fields["max_new_tokens"])) + width * fields["relative_length"]
    size = 4 * heads * rows * fields["returned"] * steps * width
    what = f"the cross attentions of {steps} new tokens, for output_attentions=True,"
    _core.check_memory(what, 2 * size)  # A tensor, and the array that is made of it.


def _cross_attentions(model: Loaded, request: _decoding.Request, decoded: Decoded) -> list[Any]:
    """A pass over the returned ids gives each hypothesis its own, whichever beams it came by."""
    ids, lengths = download(decoded.ids), download(decoded.lengths)
    targets = np.where(np.arange(ids.shape[2]) < lengths[..., None], ids, -1)
    found = download(_decoding.score(model, request.arrays, targets, attentions=True)[1])
    kept = request.arrays["source_mask"].sum(1)
    return [found[:, b, k, :, :n, : kept[b]] for (b, k), n in np.ndenumerate(lengths)]


def collect(
    model: Loaded, request: _decoding.Request, decoded: Decoded, attentions: bool = False
) -> Generation:
    per_input = request.search.copies * request.search.fields["returned"]

    def by_input(flat: list[Any]) -> list[list[Any]]:
        return [flat[first : first + per_input] for first in range(0, len(flat), per_input)]

    lengths, tokenizer = download(decoded.lengths), model.tokenizer
    sequences = trimmed(download(decoded.ids), lengths)
    prompts = _decoding.prompts(model.profile, request.arrays)
    returned = request.search.fields["returned"]
    made = [(i // returned, prompts[i // returned], ids) for i, ids in enumerate(sequences)]
    reasons = [finish_reason(model, request.search, row, len(p), ids) for row, p, ids in made]
    return Generation(
        by_input(sequences),
        by_input(download(decoded.scores).ravel().tolist()),
        by_input([tokenizer.decode(ids, prompt) for _, prompt, ids in made]) if tokenizer else None,
        by_input(trimmed(download(decoded.log_probabilities), lengths)),
        by_input(_cross_attentions(model, request, decoded)) if attentions else None,
        by_input(reasons),
    )
