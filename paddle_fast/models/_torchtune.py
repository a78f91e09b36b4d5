"""A decoder's weights under torchtune's names, seen as Hugging Face's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np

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


class _Renamed(Mapping[str, np.ndarray]):
    def __init__(self, tensors: Mapping[str, np.ndarray], head_size: int) -> None:
        self._tensors, self._head_size = tensors, head_size
        self._names = {_renamed(name): name for name in tensors}

    def __getitem__(self, name: str) -> np.ndarray:
        stored, size = self._tensors[self._names[name]], self._head_size
        if not name.endswith(("q_proj.weight", "k_proj.weight")) or len(stored) % size:
            return stored
        # torchtune turns a head's neighbouring elements together, and we turn its two halves.
        return (
            stored.reshape(len(stored) // size, size // 2, 2, -1)
            .swapaxes(1, 2)
            .reshape(stored.shape)
        )

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def with_hugging_face_names(
    tensors: Mapping[str, np.ndarray], head_size: int
) -> Mapping[str, np.ndarray]:
    return _Renamed(tensors, head_size) if _EMBEDDING in tensors else tensors
