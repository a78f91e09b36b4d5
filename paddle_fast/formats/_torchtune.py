"""Presents a decoder's weights that have torchtune's names under Hugging Face's names."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from ..base._lazy import LazyArrays

_EMBEDDING = "tok_embeddings.weight"
_RENAMED = {
    r"^tok_embeddings\.": "embed_tokens.",
    r"\.attn\.output_proj\.": ".self_attn.o_proj.",
    r"\.attn\.": ".self_attn.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.sa_norm\.": ".input_layernorm.",
    r"\.mlp_norm\.": ".post_attention_layernorm.",
    r"\.scale$": ".weight",
}


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def with_hugging_face_names(
    tensors: Mapping[str, np.ndarray], head_size: int
) -> Mapping[str, np.ndarray]:
    if _EMBEDDING not in tensors:
        return tensors
    originals = {_renamed(name): name for name in tensors}

    def read(name: str) -> np.ndarray:
        stored = tensors[originals[name]]
        if not name.endswith(("q_proj.weight", "k_proj.weight")) or len(stored) % head_size:
            return stored
        # torchtune rotates neighbouring elements of a head together; the core pairs its two halves.
        pairs = stored.reshape(len(stored) // head_size, head_size // 2, 2, -1)
        return pairs.swapaxes(1, 2).reshape(stored.shape)

    return LazyArrays(originals, read)
