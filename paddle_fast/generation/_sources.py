"""Decodes any number of tokenised sentences, and hands each over soon after it has finished."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import _batch, _inputs, _options
from ._batch import Batch
from ._decoding import Finished, Run
from ._loaded import Loaded
from ._options import Keywords

# The most live beams, whose small steps let the command save its progress often.
_LIVE_BEAMS = 128
# Finished rows are handed over about this often, so that the command can save them.
_HAND_OVER_MS = 250
# A request pads its sources to the longest. This many tokens take 24 MB.
_PADDED_TOKENS = 1 << 20


class Source(NamedTuple):
    """A sentence to translate."""

    name: str  # for an error
    ids: Sequence[int]
    seed: int | None = None
    force_words: Sequence[Sequence[int]] = ()


def _batch_of(model: Loaded, sources: Sequence[Source], keywords: Keywords) -> Batch:
    profile, own = model.profile, dict(keywords)
    shared = _options.resolve(profile, keywords).search
    if shared.method == "sampling":
        own["seed"] = [source.seed for source in sources]
    if any(source.force_words for source in sources):
        own["force_words_ids"] = [[*shared.force_words[0], *s.force_words] for s in sources]
    if shared.relative_length:  # It would count from the longest source of a batch.
        limits = (shared.max_new_tokens[0] + len(source.ids) for source in sources)
        own["max_new_tokens"] = [min(limit, profile.max_positions or limit) for limit in limits]
    padded = _inputs.pad_texts([source.ids for source in sources], model)
    return _batch.make_batch(model, profile, padded, own)


def decode_sources(
    model: Loaded, sources: Sequence[Source], keywords: Keywords
) -> Iterator[Finished]:
    """Yields the sources, by their indices, as they finish. No option may differ by row.

    A row's result does not depend on the others.
    """
    order = sorted(range(len(sources)), key=lambda row: -len(sources[row].ids))
    # The longest prompt leaves the least room. The core would name its row, and not its source.
    if sources and model.profile.decoder_only:
        batch = _batch_of(model, [longest := sources[order[0]]], keywords)
        try:
            batch.check()
        except ValueError as error:
            raise ValueError(f"cannot run {longest.name}, the longest: {error}") from None
    while order:
        count = max(1, _PADDED_TOKENS // max(1, len(sources[order[0]].ids)))
        rows, order = order[:count], order[count:]
        names = [sources[row].name for row in rows]
        batch = _batch_of(model, [sources[row] for row in rows], keywords)
        run = Run(batch, "rows", live_beams=_LIVE_BEAMS, name=names.__getitem__)
        with contextlib.closing(run):
            for finished in run.rows(_HAND_OVER_MS):
                yield {rows[at]: found for at, found in finished.items()}
