"""What every family's loader returns."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..engine._description import Record
from ..engine._requests import BeamRule
from ..text._tokenizer import Tokenizer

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
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "force_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "stop_words_ids": [],
    "stop_strings": [],
}
# As in transformers, None switches these off. For any other option it means the checkpoint's value.
SWITCHES = (
    "begin_suppress_tokens",
    "force_words_ids",
    "forced_bos_token_id",
    "min_p",
    "suppress_tokens",
)


class Lacking(NamedTuple):
    neutral: object  # the value at which the option does nothing
    only_in: str | None = None  # "sampling" or "beam search"; other methods ignore it


# transformers' options that change what is generated, and that generate does not offer.
LACKING = {
    "constraints": Lacking([]),
    "diversity_penalty": Lacking(0, "beam search"),
    "dola_layers": Lacking(None),
    "encoder_no_repeat_ngram_size": Lacking(0),
    "encoder_repetition_penalty": Lacking(1),
    "epsilon_cutoff": Lacking(0, "sampling"),
    "eta_cutoff": Lacking(0, "sampling"),
    "exponential_decay_length_penalty": Lacking(None),
    "forced_decoder_ids": Lacking([]),
    "guidance_scale": Lacking(1),
    "max_time": Lacking(None),
    "num_beam_groups": Lacking(1, "beam search"),
    "penalty_alpha": Lacking(0),
    "sequence_bias": Lacking([]),
    "token_healing": Lacking(False),
    "top_h": Lacking(None, "sampling"),
    "typical_p": Lacking(1, "sampling"),
    "watermarking_config": Lacking(None),
}
# A model without an encoder also lacks these, which count its prompt.
ALL_LACKING = LACKING | {"forced_bos_token_id": Lacking(None), "min_length": Lacking(0)}


@dataclass(frozen=True)
class Profile:
    """What generation needs to know about a model, besides its arithmetic. Plain JSON values."""

    rule: BeamRule
    source_vocabulary: int
    vocabulary: int
    start_id: int | None  # It is None for a model without an encoder.
    pad_id: int | None  # This id marks the padding of ids that come without a mask.
    max_positions: int | None
    defaults: dict[str, Any]  # of generate's options
    last_id: int | None = None  # forced at the length limit
    relative_length: bool = False  # The default limit counts from the source's width.
    renormalize: bool = False  # Beam search normalises again after bans and penalties.
    task_prefixes: dict[str, str] = field(default_factory=dict)  # by "en_to_de", or by "de"
    max_length: int | None = None  # The default limit of a prompt and its output together.
    split: bool = False  # Other ranks hold the rest of the model.
    bos_id: int | None = None
    lacking: dict[str, Any] = field(default_factory=dict)  # the folder's settings among ALL_LACKING
    defaults_file: str = "settings"  # where `defaults` and `lacking` come from
    token_types: int = 0
    roles: int = 0  # the speakers that role_ids tell apart

    @property
    def decoder_only(self) -> bool:
        return self.start_id is None

    @property
    def hides_pad(self) -> bool:
        """PaddleNLP's translation models never attend to the pad id, wherever it is."""
        return self.rule in ("v1", "v2")


@dataclass(frozen=True)
class Checkpoint:
    records: list[Record]
    tensors: Mapping[str, np.ndarray]
    spare: Collection[str]  # stored names that the model may leave unused
    profile: Profile
    tokenizer: Tokenizer | None
