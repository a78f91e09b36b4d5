"""A call's arguments as a request to the core, and that request run in slices."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from ..base._devices import download
from ..base._tensors import require_eager_mode
from ..engine import _core
from ..engine._calls import Decoded, fusion_decoding, fusion_score
from ..engine._collectives import agree
from ..formats._checkpoint import Profile
from . import _inputs, _options
from ._caches import Caches
from ._loaded import Loaded

# A generation returns to Python about this often, so that Ctrl-C is noticed.
SLICE_MS = 250

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Request:
    arrays: Arrays  # The sources come first, and every input is there `search.copies` times.
    search: _options.Search

    @property
    def inputs(self) -> int:
        return len(self.arrays["source"]) // self.search.copies


def read_sources(model: Loaded, inputs: Any, mask: Any, embeds: Any, split: Any) -> Arrays:
    """`split` is the option split_special_tokens."""
    require_eager_mode("a model runs", "for a graph, use export")
    if embeds is None:
        source, keep = _inputs.read_sources(inputs, mask, model.profile, model.tokenizer, split)
    elif inputs is None:
        source, keep = _inputs.read_embeddings(embeds, mask, model.profile)
    else:
        raise ValueError("inputs and inputs_embeds are both given; give one of them")
    return {"source": source, "source_mask": keep}


def prompts(profile: Profile, sources: Arrays) -> list[list[int]]:
    """For each row, the ids that its output continues. After an encoder there are none."""
    rows = zip(sources["source"], sources["source_mask"], strict=True)
    return [ids[keep != 0].tolist() if profile.decoder_only else [] for ids, keep in rows]


def draw_seed(profile: Profile) -> int:
    """Follows paddle.seed; for a split model, the first rank's."""
    seed = download(paddle.randint(0, 2**31 - 1, [1])).item()
    return agree({"seed": "left out"}, proposal=seed) if profile.split else seed


def _require_room(profile: Profile, mask: np.ndarray, fields: Mapping[str, Any], own: bool) -> None:
    """The core stops a row at the last position, which would cut a caller's `own` limit short."""
    lengths = mask.sum(1)
    wanted = np.broadcast_to(fields["max_new_tokens"] if own else 1, lengths.shape)
    room = fields["max_positions"]
    if room is not None and (over := np.flatnonzero(lengths + wanted > room)).size:
        limit = "has positions for" if room == profile.max_positions else "has a max_length of"
        more = f"and max_new_tokens is {wanted[over[0]]}" if own else "which leaves no room"
        raise ValueError(
            f"a prompt has {lengths[over[0]]} tokens, {more}; the model {limit} {room}"
        )


def prepare(profile: Profile, sources: Arrays, options: Mapping[str, Any]) -> Request:
    """`options` are generate's, with `prefix_ids` and `seed`."""
    batch, prefix_ids, seed = len(sources["source"]), options.get("prefix_ids"), options.get("seed")
    search = _options.resolve(profile, options, batch)
    arrays, fields = dict(sources), dict(search.fields)
    if prefix_ids is not None:
        arrays["prefix"] = _inputs.read_prefixes(prefix_ids, batch, profile.vocabulary)
        fields["prefix_pad_id"] = -1
    if search.copies > 1:
        size = 2 * search.copies * sum(array.nbytes for array in arrays.values())  # With tensors.
        _core.check_memory(f"{search.copies} copies of the inputs, for num_return_sequences,", size)
        arrays = {name: array.repeat(search.copies, axis=0) for name, array in arrays.items()}
    if profile.decoder_only:
        own_limit = options.get("max_new_tokens") is not None
        _require_room(profile, arrays["source_mask"], fields, own_limit)
    if search.sample:
        seed = draw_seed(profile) if seed is None else seed
        arrays["seeds"] = _inputs.read_seeds(seed, batch, search.copies)
        fields["seed_per_row"] = hasattr(seed, "__len__")
    elif seed is not None:
        raise ValueError(f"seed={seed!r} would have no effect: it needs do_sample=True")
    return Request(arrays, replace(search, fields=fields))


@contextlib.contextmanager
def naming_the_length(search: _options.Search) -> Iterator[None]:
    """A caller who gave no length cannot tell that it is what takes the memory."""
    try:
        yield
    except MemoryError as error:
        if search.length_from is None:
            raise
        raise MemoryError(
            f"{error}; the length comes from the model's {search.length_from}, and max_new_tokens "
            "overrides it"
        ) from None


def read_call(
    model: Loaded, profile: Profile, inputs: Any, mask: Any, embeds: Any, options: Mapping[str, Any]
) -> Request:
    """`profile` is the model's, perhaps with other defaults."""
    _options.check_names(profile, options)  # First, since a misnamed one may hold the inputs.
    sources = read_sources(model, inputs, mask, embeds, options.get("split_special_tokens"))
    return prepare(profile, sources, options)


class Run:
    """A generation in progress. Nothing is computed between its slices."""

    def __init__(
        self, model: Loaded, request: Request, caches: Caches | None = None, **fields: Any
    ) -> None:
        self._model, self._search = model, request.search
        self._caches = (caches.tensors, caches.planes) if caches else ()
        self._fields = {**request.search.fields, "threads": model.threads, **fields}
        self._tensors = model.tensors(request.arrays)
        if request.search.reads_text:
            self._tensors |= model.token_table

    def bring(self, arrays: Arrays) -> None:
        self._tensors |= self._model.tensors(arrays)

    def advance(self, slice_ms: int, **fields: Any) -> Decoded:
        model, fields = self._model, {**self._fields, "slice_ms": slice_ms, **fields}
        with naming_the_length(self._search):
            decoded = fusion_decoding(
                model.description, model.weights, self._tensors, fields, *self._caches
            )
        self._tensors.setdefault("state", decoded.state)
        return decoded

    def slices(self, slice_ms: int) -> Iterator[Decoded]:
        while True:
            yield (decoded := self.advance(slice_ms))
            if not download(decoded.running).any():
                return

    def finish(self) -> Decoded:
        return deque(self.slices(SLICE_MS), maxlen=1).pop()


def score(
    model: Loaded, arrays: Arrays, targets: np.ndarray, attentions: bool = False
) -> tuple[Any, Any]:
    """The log-probabilities of `targets` [B, K, T] and, on request, their cross attentions."""
    given = {"source": arrays["source"], "source_mask": arrays["source_mask"], "target": targets}
    fields = {
        "start_id": model.profile.start_id,
        "attentions": attentions,
        "threads": model.threads,
    }
    return fusion_score(model.description, model.weights, model.tensors(given), fields)
