"""What Hugging Face folders have in common: weights, tokenizer and generation settings."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from ..base._config import Config
from ..engine._description import Record
from ..text._tokenizer_folder import read_folder_tokenizer
from ._checkpoint import Checkpoint
from ._generation_config import read_profile
from ._weight_files import paddle_sign, read_weights

# By Hugging Face's name.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


def read_torch_weights(config: Config) -> Mapping[str, np.ndarray]:
    """For a family that is read only with its matrices as torch has them, [out, in]."""
    tensors = read_weights(config)
    if sign := paddle_sign(config, tensors):
        raise ValueError(
            f"{sign} shows that Paddle wrote these weights, with matrices [in, out]; "
            f"{config.get('model_type')} is read only in Hugging Face's layout"
        )
    return tensors


def _refuse_windows(config: Config, max_positions: int | None) -> None:
    """transformers' cache applies such a key even to a family whose layers ignore it."""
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
    """A family's records, with the tokenizer and generation settings that lie beside `config`."""
    if "layer_types" not in config.values and not any(
        fields.get("window") for _, fields in records
    ):
        _refuse_windows(config, max_positions)
    profile = read_profile(config, records, max_positions, task_prefixes)
    return Checkpoint(records, tensors, spare, profile, read_folder_tokenizer(config))
