"""Runs any number of rows in bounded memory: some are live in the core, and the rest wait."""

from __future__ import annotations

import bisect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import paddle

from ..base._devices import is_cpu
from ..engine import _core
from ..engine._collectives import agree
from ..engine._interruption import from_handler
from ..engine._requests import GenerateRequest, Slice
from . import _batch, _inputs, _options
from ._batch import Batch
from ._decoding import Hypothesis, Run
from ._loaded import Loaded
from ._options import Keywords, Resolved

# The most live beams of a generate call on the CPU. Beyond about 128 a step is bound by arithmetic,
# and only memory grows; this leaves room for many cores, and runs ordinary batches in one piece.
_GENERATE_BEAMS = 512
# The most live beams of a translation, whose small steps let the command save its progress often.
_TRANSLATE_BEAMS = 128
# The cross-attention caches get room for this many source tokens for each of those beams.
_TOKENS_PER_BEAM = 32
# A batch runs in one piece if it reserves no more than the first share of the memory. Otherwise its
# live rows get the second, since a long run is more likely to touch all that it has reserved.
_WHOLE_SHARE, _LIVE_SHARE = 0.85, 0.5
# Waiting rows join once this share of the live ones has finished, so the encoder has rows to batch.
_FREE_SHARE = 0.25
# Rows that run in turn are handed over about this often, so that the command can save them.
_SLICE_MS = 250

Finished = dict[int, list[Hypothesis]]  # the hypotheses of some rows, by row
# Makes the request for some rows of a group, given the length of the group's longest source.
MakeRequest = Callable[[list[int], int], GenerateRequest]


def _cache_bytes(model: Loaded, beams: int, prompt: int, tokens: int) -> int:
    """About what one beam reserves. A sliding layer may have a ring (runtime/generate.cc)."""
    on_cpu, total = is_cpu(model.place), 0
    one_pass = max(min(prompt, 512 if on_cpu else 2048), 64)
    for window, size in model.facts.token_bytes.items():
        ring = window + one_pass
        total += size * (ring if window and ring * (beams if on_cpu else 1) < tokens else tokens)
    return total


def _rows_that_fit(model: Loaded, options: Resolved, longest: int, width: int, share: float) -> int:
    """How many rows fit in a share of the memory, by an estimate of what the core reserves.

    Their sources have up to `longest` tokens, and are padded to `width`.
    """
    search, profile = options.search, model.profile
    memory = _core.limit("MEGABYTES") * 10**6
    if isinstance(place := model.place, paddle.CUDAPlace):
        cuda = paddle.device.cuda
        free = cuda.get_device_properties(place).total_memory - cuda.memory_allocated(place)
        memory = min(memory, free)
    # Each beam reserves its prompt and its whole length limit. The beams share a source's cache.
    prompt, source = (longest, 0) if profile.decoder_only else (1, longest)
    tokens = prompt + max(search.max_new_tokens, default=0) + width * search.relative_length
    tokens = min(tokens, search.max_positions or tokens)
    # The search keeps 32 bytes about each token, and each beam has its logits.
    beam = (
        _cache_bytes(model, search.num_beams, prompt, tokens) + 32 * tokens + 4 * profile.vocabulary
    )
    size = search.num_beams * beam + source * (sum(model.facts.token_bytes.values()) + 32)
    rows = int(memory * share) // (size * options.copies)
    # The ranks of a split model must cut a batch alike, whatever memory each has.
    return agree({}, proposal=rows) if profile.split else rows


def _can_take_fewer(model: Loaded, error: MemoryError, rows: int) -> bool:
    """Whether to try again with fewer live rows after the error.

    The estimate leaves out the workspace, and other users of a GPU. A split model cannot try again,
    since its other ranks may have had enough memory.
    """
    return rows > 1 and not model.profile.split and not from_handler(error)


def _run_group(
    model: Loaded,
    options: Resolved,
    rows: list[int],
    count: int,
    longest: int,
    make_request: MakeRequest,
) -> Iterator[Finished]:
    """Keeps `count` rows live, by giving a finished row's place to a waiting row."""
    live, waiting = rows[:count], deque(rows[count:])
    run, copies = Run(model, options, make_request(live, longest)), options.copies
    capacity = longest if waiting else None
    unfinished, restart = list(range(len(live))), None  # places among the live rows
    while unfinished:
        pause = int(len(live) * (1 - _FREE_SHARE)) * copies if waiting else None
        outputs = run.advance(Slice(_SLICE_MS, pause, capacity, restart))
        running, restart = outputs.running(), None
        if finished := {live[i]: outputs.hypotheses(i) for i in unfinished if not running[i]}:
            yield finished
        unfinished = [place for place in unfinished if running[place]]
        if pause is not None and outputs.running_copies <= pause:
            free = [place for place in range(len(live)) if not running[place]][: len(waiting)]
            for place in free:
                live[place] = waiting.popleft()
            unfinished += free
            restart = [place * copies + copy for place in free for copy in range(copies)] or None
            run.request = make_request(live, longest)


def _run_in_turn(
    model: Loaded,
    options: Resolved,
    lengths: Mapping[int, int],
    make_request: MakeRequest,
    most_beams: int,
    width: int | None = None,
) -> Iterator[Finished]:
    """Runs the rows in groups of similar source length, with at most `most_beams` beams live.

    The longest come first: a lack of memory shows at once, and the last live rows end soonest.
    """
    most_rows = max(1, most_beams // (options.search.num_beams * options.copies))
    # The core can replace a row that has an encoder, if the largest length limit stays the same.
    has_encoder = not (model.profile.decoder_only or model.facts.memory_width)
    replaces = has_encoder and len(set(options.search.max_new_tokens)) == 1
    order, start = sorted(lengths, key=lambda row: -lengths[row]), 0
    while start < len(order):
        longest = lengths[order[start]]
        fitting = _rows_that_fit(model, options, longest, width or longest, _LIVE_SHARE)
        count = max(1, min(most_rows, fitting, most_beams * _TOKENS_PER_BEAM // longest))
        end = start + count
        if replaces and count == most_rows:
            end = len(order)
        elif replaces:  # Sources of half this length start a new group, with more rows live.
            end = max(end, bisect.bisect_left(order, -longest / 2, key=lambda row: -lengths[row]))
        group, done = order[start:end], set[int]()
        try:
            for finished in _run_group(model, options, group, count, longest, make_request):
                done.update(finished)
                yield finished
            start = end
        except MemoryError as error:
            if not _can_take_fewer(model, error, live := min(count, len(group))):
                raise
            order[start:end], most_rows = [row for row in group if row not in done], live // 2


def decode_batch(batch: Batch) -> Iterator[Finished]:
    """Yields a generate call's rows as they finish, each as it would end in one large request."""
    model, options = batch.model, batch.options
    most_beams = _GENERATE_BEAMS if is_cpu(model.place) else sys.maxsize
    width, in_one_piece = batch.sources.mask.shape[1], True
    if len(batch) > 1 or model.profile.split:  # Ranks make the same calls, even for unequal inputs.
        fitting = _rows_that_fit(model, options, width, width, _WHOLE_SHARE)
        beams = len(batch) * options.search.num_beams * options.copies
        in_one_piece = len(batch) <= 1 or (len(batch) <= fitting and beams <= most_beams)
    if not in_one_piece or options.copies > 1:
        batch.check()  # The requests below number their rows otherwise than the caller does.
    if in_one_piece:
        try:
            outputs = Run(model, options, batch.request()).advance(Slice())
            yield {row: outputs.hypotheses(row) for row in range(len(batch))}
            return
        except MemoryError as error:
            if not _can_take_fewer(model, error, len(batch)):
                raise
    # The core keeps a memory's padding in its caches, and leaves out that of other sources.
    counts = (
        [width] * len(batch) if model.facts.memory_width else batch.sources.mask.sum(1).tolist()
    )
    lengths = dict(enumerate(counts))
    yield from _run_in_turn(
        model, options, lengths, lambda rows, _: batch.request(rows), most_beams, width
    )


class Source(NamedTuple):
    """A sentence to translate."""

    name: str  # for an error
    ids: Sequence[int]
    seed: int | None = None
    force_words: Sequence[Sequence[int]] = ()


def decode_sources(
    model: Loaded, sources: Sequence[Source], keywords: Keywords
) -> Iterator[Finished]:
    """Yields the sources, by their indices, as they finish. No option may differ by row.

    Only live rows are padded, and a row's result does not depend on the others.
    """
    profile = model.profile
    shared = _options.resolve(profile, keywords).search

    def keywords_of(rows: Sequence[int]) -> Keywords:
        own, chosen = dict(keywords), [sources[row] for row in rows]
        if shared.method == "sampling":
            own["seed"] = [source.seed for source in chosen]
        if any(source.force_words for source in chosen):
            own["force_words_ids"] = [[*shared.force_words[0], *s.force_words] for s in chosen]
        if shared.relative_length:  # It would count from the longest source of a batch.
            limits = (shared.max_new_tokens[0] + len(source.ids) for source in chosen)
            own["max_new_tokens"] = [min(limit, profile.max_positions or limit) for limit in limits]
        return own

    def make_batch(rows: list[int], longest: int) -> Batch:
        padded = _inputs.pad_texts([sources[row].ids for row in rows], model, longest)
        return _batch.make_batch(model, profile, padded, keywords_of(rows))

    def make_request(rows: list[int], longest: int) -> GenerateRequest:
        return make_batch(rows, longest).request()

    lengths = {row: len(source.ids) for row, source in enumerate(sources)}
    # The longest prompt leaves the least room. The core would name its row, and not its source.
    if sources and profile.decoder_only:
        row = max(lengths, key=lambda row: lengths[row])
        batch = make_batch([row], lengths[row])
        try:
            batch.check()
        except ValueError as error:
            raise ValueError(f"cannot run {sources[row].name}, the longest: {error}") from None
    limited = keywords_of(list(lengths)) if shared.relative_length and sources else keywords
    options = _options.resolve(profile, limited)
    return _run_in_turn(model, options, lengths, make_request, _TRANSLATE_BEAMS)
