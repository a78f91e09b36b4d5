"""What the families of Hugging Face folders share: activation names, tokenizer and settings."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from ..base._config import Config
from ..engine._description import Record
from ..formats._checkpoint import Checkpoint
from ..formats._generation_config import read_profile
from ..text._auto_tokenizer import read_folder_tokenizer

# This maps Hugging Face's names to those of a description.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def _refuse_windows(config: Config, max_positions: int | None) -> None:
    """Refuses a window that the layers ignore, since transformers' cache would still apply it."""
    for key in ("sliding_window", "attention_chunk_size"):
        if (window := config.get(key, None)) and window < (max_positions or window + 1):
            raise ValueError(
                f"{config.name(key)} is {window}, but {config.get('model_type')} has no such "
                "layers; remove the key, or lower max_position_embeddings to it"
            )


def checkpoint(
    config: Config,
    records: list[Record],
    tensors: Mapping[str, np.ndarray],
    spare: Collection[str],
    max_positions: int | None = None,
    task_prefixes: Mapping[str, str] | None = None,
) -> Checkpoint:
    """Adds the tokenizer and generation settings that lie beside `config` to a family's records."""
    has_windows = any(fields.get("window") for _, fields in records)
    if "layer_types" not in config.values and not has_windows:
        _refuse_windows(config, max_positions)
    profile = read_profile(config, records, max_positions, task_prefixes)
    return Checkpoint(records, tensors, spare, profile, read_folder_tokenizer(config))
