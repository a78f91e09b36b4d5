"""What every family's loader returns."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._description import Record
from ._tokenizers import Tokenizer

# generate's options, each with its value when neither the caller nor the checkpoint gives one.
OPTIONS: dict[str, Any] = {
    "max_new_tokens": 256,
    "min_new_tokens": 0,
    "eos_token_id": [],
    "num_return_sequences": 1,
    "num_beams": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "diversity_rate": 0.0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "stop_words_ids": [],
    "stop_strings": [],
}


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
