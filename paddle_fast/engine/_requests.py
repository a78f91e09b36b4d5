"""What a call asks of the core, as typed objects, and the fields that each becomes.

docs/formats.md defines the fields. This module needs no Paddle.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

if TYPE_CHECKING:
    from paddle import Tensor

_T = TypeVar("_T")

Input: TypeAlias = "Tensor | np.ndarray"  # An array becomes a tensor on the weights' device.
PerRow: TypeAlias = tuple[_T, ...]  # one value for all rows, or one for each row
Words: TypeAlias = tuple[tuple[int, ...], ...]  # A word is a run of token ids.
Fields: TypeAlias = dict[str, object]  # A field that is None is left out of the request.

BeamRule: TypeAlias = Literal["v1", "v2", "hugging_face", "paddlenlp"]
Method: TypeAlias = Literal["greedy", "sampling"] | BeamRule

# The options that only some methods read, under the names that `Model.generate` gives them.
_READS: dict[Method, tuple[str, ...]] = {
    "greedy": (),
    "sampling": ("temperature", "top_k", "top_p", "min_p"),
    "v1": ("num_beams", "diversity_rate"),
    "v2": ("num_beams", "diversity_rate", "length_penalty"),
    "hugging_face": ("num_beams", "diversity_rate", "length_penalty", "early_stopping"),
    "paddlenlp": ("num_beams", "diversity_rate", "length_penalty", "early_stopping"),
}


@functools.cache
def idle_options(method: Method) -> tuple[str, ...]:
    """The options that another method reads and this method does not."""
    every = dict.fromkeys(name for names in _READS.values() for name in names)
    return tuple(name for name in every if name not in _READS[method])


def _word_fields(key: str, lists: PerRow[Sequence[Sequence[int]]]) -> Fields:
    """Each word is written as its length and then its ids."""
    parts = [[number for word in words for number in (len(word), *word)] for words in lists]
    if not any(parts):
        return {}
    sizes = list(map(len, parts)) if len(parts) > 1 else None
    return {key: [number for part in parts for number in part], f"{key}.sizes": sizes}


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """How to search. Every front end translates its own arguments into this object.

    The core checks the ranges, and decides each row's length limit from the four length options.
    """

    method: Method
    num_beams: int = 1
    returned: int = 1  # hypotheses of each row, at most num_beams
    length_penalty: PerRow[float] = (0.0,)
    diversity_rate: PerRow[float] = (0.0,)
    early_stopping: bool | Literal["never"] = False
    renormalize: bool = False  # Beam search normalises again after bans and penalties.
    temperature: PerRow[float] = (1.0,)  # FasterTransformer's layers also set it without sampling.
    top_k: PerRow[int] = (0,)
    top_p: PerRow[float] = (1.0,)
    min_p: PerRow[float] = (0.0,)
    mean_scores: bool = False  # Greedy search and sampling give the scores of PaddleNLP's generate.

    max_new_tokens: PerRow[int]
    relative_length: bool = False  # The batch's padded width is added to max_new_tokens.
    max_positions: int | None = None  # A row stops once its prompt and output have so many tokens.
    whole_limit: bool = False  # A row that max_positions would stop early is refused instead.

    min_new_tokens: PerRow[int] = (0,)
    end_ids: tuple[int, ...]
    fill_id: int  # pads the returned ids
    first_id: PerRow[int] = (-1,)  # forced at the first step, unless it is -1
    last_id: int | None = None  # forced at the length limit
    repetition_penalty: PerRow[float] = (1.0,)
    presence_penalty: PerRow[float] = (0.0,)
    penalised_id: PerRow[int] = (-1,)  # The two penalties count it as seen, unless it is -1.
    no_repeat_ngram_size: PerRow[int] = (0,)
    bad_words: PerRow[Words] = ((),)
    first_bad_words: PerRow[Words] = ((),)  # banned in the first step that is not forced
    force_words: PerRow[Words] = ((),)  # Each hypothesis of a beam search includes them all.
    stop_words: PerRow[Words] = ((),)
    stop_texts: PerRow[tuple[bytes, ...]] = ((),)

    def select(self, rows: Sequence[int]) -> SearchOptions:
        """The options of a batch that is made of these rows."""
        # Every tuple among the fields is a PerRow, except end_ids.
        varying = {
            name: tuple(values[row] for row in rows)
            for name, values in vars(self).items()
            if isinstance(values, tuple) and len(values) > 1 and name != "end_ids"
        }
        return replace(self, **varying) if varying else self  # type: ignore[arg-type]

    def fields(self) -> Fields:
        """The defaults above are the core's too, so an option that has its default is left out."""
        defaults = vars(SearchOptions)
        fields = {
            name: value
            for name, value in vars(self).items()
            if name not in defaults or value != defaults[name]
        }
        method = fields.pop("method")
        fields |= {
            # The core runs greedy search and sampling as v1 with one beam.
            "rule": "v1" if method in ("greedy", "sampling") else method,
            "sample": method == "sampling" or None,
            "beams": fields.pop("num_beams", None),
            "returned": self.returned,  # Shape inference reads this field.
            "end_ids": self.end_ids or None,
        }
        for key in ("bad_words", "first_bad_words", "force_words", "stop_words", "stop_texts"):
            if key in fields:
                fields |= _word_fields(key, fields.pop(key))
        return fields


class Sources(NamedTuple):
    """What a generation or a scoring starts from: either `source` or `memory`."""

    source: Input | None = None  # ids [B, S], or embeddings [B, S, D]
    source_mask: Input | None = None
    pad_id: int | None = None  # marks the padding of a source that has no mask
    memory: Input | None = None  # an encoder's output [B, S, D]
    memory_lengths: Input | None = None
    start_id: int | PerRow[int] | None = None  # opens the output, unless the sources are prompts
    source_types: Input | None = None  # [B, S]
    source_positions: Input | None = None  # [B, S], or [3, B, S] for rotary sections
    bidirectional_lengths: Input | None = None  # [B]: so many of a prompt's tokens see each other

    @property
    def first(self) -> Input:
        """The op's first input, whose first axis is the batch."""
        return cast("Input", self.memory if self.source is None else self.source)


class Seeds(NamedTuple):
    """One seed for each row, or a single seed of which each row takes another random stream."""

    values: Input
    per_row: bool


class TokenTable(NamedTuple):
    """The bytes of all tokens, end to end, in which the core looks for `stop_texts`."""

    token_bytes: Input
    token_starts: Input


class Delivery(NamedTuple):
    """What a request in a session has beyond a GenerateRequest."""

    deliver: Literal["rows", "tokens", "whole"]  # each as it is made, or all at once
    live_beams: int | None = None  # Further rows wait while so many beams run,
    live_tokens: int | None = None  # or while the running rows' sources have so many tokens.
    hold: bool | None = None  # Its pages stay in the pool until it is released.
    timeout_ms: int | None = None


class GenerateRequest(NamedTuple):
    sources: Sources
    options: SearchOptions
    seeds: Seeds | None = None
    prefix: Input | None = None  # [B, P]: the ids that each output must start with
    prefix_pad_id: int = -1
    token_table: TokenTable | None = None

    def fields(self) -> Fields:
        fields = {**self.sources._asdict(), **self.options.fields()}
        if self.seeds:
            fields |= {"seeds": self.seeds.values, "seed_per_row": self.seeds.per_row}
        if self.prefix is not None:
            fields |= {"prefix": self.prefix, "prefix_pad_id": self.prefix_pad_id}
        if self.token_table and "stop_texts" in fields:
            fields |= self.token_table._asdict()
        return fields


class ScoreRequest(NamedTuple):
    sources: Sources
    target: Input  # [B, K, T], padded with -1
    attentions: bool = False
    threads: int | None = None

    def fields(self) -> Fields:
        fields = self._asdict()
        return {**fields.pop("sources")._asdict(), **fields}


class ForwardRequest(NamedTuple):
    """One pass of a stack over either `hidden` or `tokens`."""

    hidden: Input | None = None
    tokens: Input | None = None
    causal: bool | None = None
    lengths: Input | None = None
    self_mask: Input | None = None
    memory_mask: Input | None = None
    memory: Input | None = None
    memory_lengths: Input | None = None
    step: int | None = None
    step_tensor: Input | None = None
    places: Input | None = None
    positions: Input | None = None
    threads: int | None = None


class Plane(NamedTuple):
    """Where an attention's keys, or its values, are cached."""

    cache: int  # index among the caches
    layout: str  # the cache's trailing axes: tbw, btw, bhtd or bhctx
    plane: int = 0  # index among the cache's flattened leading axes


def cache_records(planes: Sequence[tuple[Plane, Plane]], numbers: Sequence[int]) -> str:
    """The lines that follow a request. `numbers` has each cache's index among the op's inputs."""
    return "".join(
        f"\ncache keys={numbers[keys.cache]} keys.layout={keys.layout} keys.plane={keys.plane} "
        f"values={numbers[values.cache]} values.layout={values.layout} values.plane={values.plane}"
        for keys, values in planes
    )
