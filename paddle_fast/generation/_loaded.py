"""What `load` makes of a checkpoint, and every kind of call reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base._devices import place_of
from ..base._tensors import Portable, to_tensor
from ..engine._calls import Tensor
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

    @property
    def place(self) -> Any:
        return place_of(self.weights[0])

    def tensors(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        """On the model's device."""
        place = self.place
        return {name: to_tensor(array, place) for name, array in arrays.items()}

    def __reduce__(self) -> tuple[Any, ...]:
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
        )

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        reader = require_tokenizer(self.tokenizer, "it cannot look for stop_strings")
        return reader.token_bytes(self.profile.vocabulary)

    @functools.cached_property
    def token_table(self) -> dict[str, Tensor]:
        """Each token's bytes, end to end, in which the core looks for stop strings."""
        starts = np.cumsum([0, *map(len, self.spellings)]).astype(np.int32)
        data = np.frombuffer(bytearray().join(self.spellings), np.uint8)
        return self.tensors({"token_bytes": data, "token_starts": starts})
