"""What every kind of call reads: `load` makes it of a checkpoint, FasterGenerator of its parts."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from paddle import Tensor

from ..base._devices import Place, place_of
from ..base._tensors import Portable, to_tensor
from ..engine._description import with_cache_precision
from ..engine._facts import ModelFacts, read_facts
from ..engine._requests import Input, Sources, TokenTable
from ..formats._checkpoint import Profile
from ..text._tokenizer import Tokenizer
from ._texts import require_tokenizer


@dataclass(frozen=True, eq=False)
class Loaded:
    description: str = field(repr=False)
    weights: list[Tensor] = field(repr=False)
    profile: Profile
    tokenizer: Tokenizer | None
    precision: str
    threads: int | None
    draft: Loaded | bool = False  # a smaller model, or whether a copy of the decoder drafts

    @functools.cached_property
    def place(self) -> Place:
        return place_of(self.weights[0])

    @property
    def facts(self) -> ModelFacts:
        return read_facts(self.description)

    def caching_in(self, precision: str | None) -> Loaded:
        """The same model with caches of that precision. None keeps the one that it has."""
        if precision is None or precision == self.facts.cache_precision:
            return self
        return replace(self, description=with_cache_precision(self.description, precision))

    def sources(self, source: Input, kept: Input | None = None, *layout: Input | None) -> Sources:
        """Takes ids or embeddings with their mask [B, S], or a memory with its lengths [B].

        A `layout` is the token types, the positions and the bidirectional lengths.
        """
        if self.facts.memory_width:
            return Sources(memory=source, memory_lengths=kept, start_id=self.profile.start_id)
        names = ("source_types", "source_positions", "bidirectional_lengths")
        given: dict[str, Any] = dict(zip(names, layout, strict=False))
        return Sources(source, kept, start_id=self.profile.start_id, **given)

    def __reduce__(self) -> tuple[object, ...]:
        if self.profile.split:
            raise TypeError("a model that is split across ranks cannot be pickled")
        weights = Portable(self.weights)
        return Loaded, (
            self.description,
            weights,
            self.profile,
            self.tokenizer,
            self.precision,
            self.threads,
            self.draft,
        )

    @functools.cached_property
    def token_table(self) -> TokenTable:
        reader = require_tokenizer(self.tokenizer, "stop_words_ids must replace stop_strings")
        pieces = reader.token_bytes(self.profile.vocabulary)
        starts = np.cumsum([0, *map(len, pieces)]).astype(np.int32)
        data = np.frombuffer(bytearray().join(pieces), np.uint8)
        return TokenTable(data, starts)

    @functools.cached_property
    def token_tensors(self) -> list[Tensor]:
        return [to_tensor(np.asarray(array), self.place) for array in self.token_table]
