"""What a family's module returns, and how that becomes a checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..base._config import Config
from ..engine._description import Record
from ..formats._checkpoint import Checkpoint
from ..formats._generation_config import read_profile
from ..text._tokenizer import Tokenizer

# This maps the names in a config.json to those of a description.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class Architecture(NamedTuple):
    records: list[Record]
    spare: Collection[str]  # stored names that the records may leave unused
    max_positions: int | None = None
    task_prefixes: Mapping[str, str] = {}  # as Profile has them
    token_types: int = 0
    roles: int = 0  # the speakers that role_ids tell apart


def activation(config: Config, key: str, default: str) -> str:
    return ACTIVATIONS[config.choice(key, ACTIVATIONS, default)]


def _refuse_windows(config: Config, max_positions: int | None) -> None:
    """Refuses a window that the layers ignore, since transformers' cache would still apply it."""
    for key in ("sliding_window", "attention_chunk_size"):
        if (window := config.get(key, None)) and window < (max_positions or window + 1):
            raise ValueError(
                f"{config.name(key)} is {window}, but {config.get('model_type')} has no such "
                "layers; remove the key, or lower max_position_embeddings to it"
            )


def checkpoint(
    architecture: Architecture,
    tensors: Mapping[str, np.ndarray],
    config: Config,
    settings: Config,
    tokenizer: Tokenizer | None,
    paddle_library: bool = False,
) -> Checkpoint:
    """Adds the generation `settings`, which mean what transformers or a `paddle_library` says."""
    records, spare, max_positions, task_prefixes, token_types, roles = architecture
    has_windows = any(fields.get("window") for _, fields in records)
    if "layer_types" not in config.values and not has_windows:
        _refuse_windows(config, max_positions)
    profile = read_profile(config, settings, records, paddle_library)
    profile = replace(
        profile,
        max_positions=max_positions,
        task_prefixes=dict(task_prefixes),
        token_types=token_types,
        roles=roles,
    )
    return Checkpoint(records, tensors, spare, profile, tokenizer)
