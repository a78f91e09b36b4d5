"""One call's checked inputs and options, and the request for them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import paddle

from ..base._devices import download
from ..base._tensors import require_eager_mode
from ..engine import _core
from ..engine._calls import check_request
from ..engine._collectives import agree
from ..engine._requests import GenerateRequest, Seeds
from ..formats._checkpoint import OPTIONS, Profile
from . import _inputs, _languages, _layout, _options
from ._inputs import Padded
from ._loaded import Loaded
from ._options import LAYOUT, Keywords, Resolved

# The distance between the seeds of one row's copies. It is huge, so that no copy gets a seed that
# a person would give to the next row.
_SEED_STRIDE = np.uint64(0xD1342543DE82EF95)

_LAST_OPTIONS: WeakKeyDictionary[Loaded, tuple[Profile, object, Resolved]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Batch:
    model: Loaded
    sources: Padded
    options: Resolved
    prefix: np.ndarray | None  # [rows, length], padded with -1
    seeds: np.ndarray | None  # uint64 [rows], or [1] if the rows share one seed
    seed_per_row: bool

    def __len__(self) -> int:
        return len(self.sources.mask)

    def check(self) -> np.ndarray:
        """Has the core check all rows, under the caller's numbers. Returns their length limits."""
        request = self._request(slice(None), self.seeds)
        return check_request(self.model.description, self.model.weights, request)

    def request(self) -> GenerateRequest:
        """Each row appears `copies` times in it."""
        if (copies := self.options.copies) == 1:
            return self._request(slice(None), self.seeds)
        arrays = [array for array in (*self.sources, self.prefix) if array is not None]
        size = 2 * copies * sum(array.nbytes for array in arrays)  # with the core's
        _core.check_memory(f"{copies} copies of the inputs, for num_return_sequences,", size)
        row, copy = np.divmod(np.arange(len(self) * copies), copies)
        if self.seeds is not None and self.seed_per_row:
            return self._request(row, self.seeds[row] + copy.astype(np.uint64) * _SEED_STRIDE)
        return self._request(row, self.seeds)

    def _request(self, rows: slice | np.ndarray, seeds: np.ndarray | None) -> GenerateRequest:
        model, search = self.model, self.options.search
        return GenerateRequest(
            self.sources.rows(model, rows),
            search if isinstance(rows, slice) else search.select(rows.tolist()),
            None if seeds is None else Seeds(seeds.view(np.int64), self.seed_per_row),
            None if self.prefix is None else self.prefix[rows],
            token_table=model.token_table if any(search.stop_texts) else None,
        )


def read_sources(
    model: Loaded, inputs: object, mask: object, embeds: object, keywords: Keywords
) -> Padded:
    require_eager_mode("a model runs", "for a graph, use export")
    if inputs is not None and embeds is not None:
        raise ValueError("inputs and inputs_embeds are both given; give one of them")
    whole = None
    if model.facts.bidirectional_prompts and mask is not None:
        mask, whole = _layout.split_mask(mask)
    if width := model.facts.memory_width:
        sources = _inputs.read_memory(inputs, mask, width)
    elif embeds is None:
        sources = _inputs.read_ids(inputs, mask, model, keywords)
    else:
        sources = _inputs.read_embeddings(embeds, mask)

    def has_text() -> bool:  # Few calls ask, and a tensor would be downloaded again for it.
        return embeds is None and not width and _inputs.has_text(inputs)

    if keywords.get("source_language") is not None and not has_text():
        raise ValueError("source_language would have no effect: it goes with inputs that are texts")
    for name in LAYOUT:
        if keywords.get(name) is not None and has_text():
            raise ValueError(f"{name} goes with ids or embeddings, not with strings or messages")
    sources = sources if whole is None else sources._replace(bidirectional=whole)
    return _layout.with_places(sources, model.profile, keywords)


def draw_seed(profile: Profile) -> int:
    """A seed that follows paddle.seed. All ranks of a split model get the first rank's."""
    seed = download(paddle.randint(0, 2**31 - 1, [1])).item()
    return agree({"seed": "left out"}, proposal=seed) if profile.split else seed


def _resolve(model: Loaded, profile: Profile, keywords: Keywords, rows: int) -> Resolved:
    """A loop gives the same plain options each time, and a small model would notice their cost."""
    given = [(name, type(value), value) for name, value in keywords.items()]
    if not all(kind in (int, float, bool, str) for _, kind, _ in given):
        return _options.resolve(profile, keywords, rows)
    key = given, _core.limit("OUTPUT"), _core.limit("MEGABYTES")
    last = _LAST_OPTIONS.get(model)
    if last is None or last[0] is not profile or last[1] != key:
        last = _LAST_OPTIONS[model] = profile, key, _options.resolve(profile, keywords, rows)
    return last[2]


def make_batch(model: Loaded, profile: Profile, sources: Padded, keywords: Keywords) -> Batch:
    """`profile` is the model's, perhaps with other defaults."""
    rows, prefix_ids, seed = len(sources.mask), keywords.get("prefix_ids"), keywords.get("seed")
    keywords, start_ids = _languages.choose_targets(model, keywords, rows)
    if start_ids is not None:
        sources = sources._replace(start_ids=start_ids)
    options, prefix, seeds = _resolve(model, profile, keywords, rows), None, None
    if prefix_ids is not None:
        prefix = _inputs.read_prefixes(prefix_ids, rows, profile.vocabulary)
    if options.search.method == "sampling":
        seeds = _inputs.read_seeds("seed", draw_seed(profile) if seed is None else seed, rows)
    _options.refuse_idle_seed(options, seed)
    return Batch(model, sources, options, prefix, seeds, hasattr(seed, "__len__"))


def _with_whole_replies(
    model: Loaded, profile: Profile, sources: Padded, keywords: Keywords, chats: list[bool]
) -> Batch:
    """A reply ends by itself, unlike a text's continuation, so it needs no default limit."""
    limits = [2**31 if is_chat else OPTIONS["max_new_tokens"] for is_chat in chats]
    defaults = {**profile.defaults, "max_new_tokens": limits[0] if all(chats) else limits}
    given = {name: value for name, value in keywords.items() if name != "max_new_tokens"}
    batch = make_batch(model, replace(profile, defaults=defaults), sources, given)
    return replace(batch, options=replace(batch.options, length_from=None))


def read_batch(
    model: Loaded,
    profile: Profile,
    inputs: object,
    mask: object,
    embeds: object,
    keywords: Keywords,
) -> Batch:
    """The batch of a call with generate's arguments."""
    _options.check_names(profile, keywords)  # A misnamed keyword may be what holds the inputs.
    sources = read_sources(model, inputs, mask, embeds, keywords)
    has_default = profile.max_length or "max_new_tokens" in profile.defaults
    has_limit = has_default or keywords.get("max_new_tokens") is not None
    may_chat = profile.decoder_only and embeds is None
    if may_chat and not has_limit and any(chats := _inputs.chat_rows(inputs)):
        return _with_whole_replies(model, profile, sources, keywords, chats)
    return make_batch(model, profile, sources, keywords)
