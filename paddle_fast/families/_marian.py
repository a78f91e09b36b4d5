"""Marian (OPUS-MT) in Hugging Face's layout: BART's stacks, with sinusoidal positions."""

from __future__ import annotations

import numpy as np

from ..base._config import Config
from ..engine import _description as d
from ..formats._checkpoint import Checkpoint
from ..formats._weight_files import read_torch_weights
from . import _bart
from ._hugging_face import checkpoint


def _position_table(length: int, width: int) -> np.ndarray:
    """Each row has all the sines, and then all the cosines."""
    angles = np.arange(length)[:, None] * 10000.0 ** (-np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles[:, : width // 2])], axis=1)


def load(config: Config) -> Checkpoint:
    tensors = read_torch_weights(config)
    width, length = config.size("d_model"), config.size("max_position_embeddings", 1024)
    computed = d.Array((), (), lambda: _position_table(length, width))

    def positions(at: str) -> tuple[d.Array, None]:
        name = f"{at}.embed_positions.weight"
        return d.Array((name,), ((length, width),)) if name in tensors else computed, None

    shared = config.flag("share_encoder_decoder_embeddings", True)
    target = None if shared else config.size("decoder_vocab_size", config.size("vocab_size"))
    records, spare = _bart.describe(config, tensors, positions, target)
    return checkpoint(config, records, tensors, spare, length)
