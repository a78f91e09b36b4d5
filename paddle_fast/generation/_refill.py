"""Many sources through one generation: a row that has finished gives its seat to a waiting one."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..base._devices import download
from ..engine import _core
from . import _decoding, _inputs, _options, _results
from ._loaded import Loaded
from ._passes import cache_floats

# Rows per step. Beyond about this many a CPU is bound by arithmetic, and only memory grows.
_BATCH_ROWS = 128
# Source tokens that have room in the cross-attention caches.
_BATCH_TOKENS = 4096
# Seats are refilled once this share of them is free, so that the encoder has rows to batch.
_FREE_SHARE = 0.25

Finished = dict[int, list[list[int]]]  # each source's hypotheses, by its key


def sittings(
    lengths: Mapping[int, int], rows: int, refill: bool
) -> Iterator[tuple[list[int], int]]:
    """Groups of keys, each with its number of seats.

    The longest come first: a lack of memory shows at once, and the last seats empty soonest.
    """
    order = sorted(lengths, key=lambda key: -lengths[key])
    while order:
        longest = lengths[order[0]]
        seats = max(1, min(rows, _BATCH_TOKENS // longest))
        # Long sources get few seats, and those of half the length can have twice as many.
        similar = sum(2 * lengths[key] > longest for key in order)
        count = len(order) if seats >= rows else max(seats, similar)
        count = count if refill else seats
        yield order[:count], seats
        del order[:count]


def _sit(
    model: Loaded,
    sources: Mapping[int, Sequence[int]],
    keys: list[int],
    seats: int,
    options: Mapping[str, Any],
) -> Iterator[Finished]:
    seated, waiting = keys[:seats], deque(keys[seats:])
    width = len(sources[keys[0]])

    def widened(array: np.ndarray) -> np.ndarray:
        """PaddleNLP's relative limit counts from the width, and must not change between slices."""
        return np.pad(array, [(0, 0), (0, width - array.shape[1])])

    def request() -> _decoding.Request:
        ids, mask = _inputs.ragged([sources[key] for key in seated], model.profile)
        seed = options.get("seed")
        seeds = None if seed is None else [(seed + key) % 2**64 for key in seated]
        arrays = {"source": widened(ids), "source_mask": widened(mask)}
        return _decoding.prepare(model.profile, arrays, {**options, "seed": seeds})

    first = request()
    copies, returned = first.search.copies, first.search.fields["returned"]
    run = _decoding.Run(model, first, seats=width if waiting else None)
    busy, restart = set(range(len(seated))), None
    while busy:
        pause = int(len(seated) * (1 - _FREE_SHARE)) * copies if waiting else None
        decoded = run.advance(_decoding.SLICE_MS, pause_at_running=pause, restart=restart)
        flags = download(decoded.running)
        running: Any = flags.reshape(-1, copies).any(1)
        ids = download(decoded.ids).reshape(len(seated), copies * returned, -1)
        lengths = download(decoded.lengths).reshape(len(seated), -1)
        if done := [seat for seat in sorted(busy) if not running[seat]]:
            yield {seated[seat]: _results.trimmed(ids[seat], lengths[seat]) for seat in done}
        busy.difference_update(done)
        restart = None
        if pause is not None and np.count_nonzero(flags) <= pause:
            free = np.flatnonzero(~running)[: len(waiting)].tolist()
            for seat in free:
                seated[seat] = waiting.popleft()
            busy.update(free)
            restart = [seat * copies + copy for seat in free for copy in range(copies)] or None
            run.bring(request().arrays)


def decode(
    model: Loaded, sources: Mapping[int, Sequence[int]], options: Mapping[str, Any]
) -> Iterator[Finished]:
    """Yields sources as they finish. `options` are generate's, the same for every source.

    A source samples with the seed plus its key, so the others make no difference to it.
    """
    search = _options.resolve(model.profile, options)
    if search.sample and options.get("seed") is None:
        options = {**options, "seed": _decoding.draw_seed(model.profile)}
    # A row reserves its cache for the whole length limit. The caches get half of the memory.
    reserved = 4 * cache_floats(model.description) * max(search.fields["max_new_tokens"], 1)
    most = min(_BATCH_ROWS, _core.limit("MEGABYTES") * 10**6 // 2 // reserved)
    rows = max(1, most // (search.fields["beams"] * search.copies))
    lengths = {key: len(ids) for key, ids in sources.items()}
    # The core refills the rows of an encoder, not prompts.
    for keys, seats in sittings(lengths, rows, refill=not model.profile.decoder_only):
        yield from _sit(model, sources, keys, seats, options)
