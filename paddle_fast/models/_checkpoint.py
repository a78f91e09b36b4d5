"""What every family's loader returns."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._description import Record
from ._tokenizers import Tokenizer


@dataclass(frozen=True)
class Profile:
    """What generation needs to know about a model, besides its arithmetic. Plain JSON values."""

    rule: str  # of beam search: v1, v2 or hugging_face
    source_vocabulary: int
    vocabulary: int
    start_id: int | None  # None: the model has no encoder, and continues prompts.
    pad_id: int | None  # In a source without a mask, this id is padding.
    max_positions: int | None
    defaults: dict[str, Any]  # of generate's options
    first_id: int | None = None  # forced at the first step
    last_id: int | None = None  # forced at the length limit
    relative_length: bool = False  # The default limit counts from the source's width.
    renormalize: bool = False  # Beam search normalises again after bans and penalties.
    task_prefixes: dict[str, str] = field(default_factory=dict)  # by target language
    max_length: int | None = None  # The default limit of a prompt and its output together.
    split: bool = False  # Other ranks hold the rest of the model.

    @property
    def decoder_only(self) -> bool:
        return self.start_id is None


@dataclass(frozen=True)
class Checkpoint:
    records: list[Record]
    tensors: Mapping[str, np.ndarray]
    spare: Collection[str]  # stored names that the model may leave unused
    profile: Profile
    tokenizer: Tokenizer | None
