"""PaddleNLP's UNIMO and UnifiedTransformer (PLATO): one stack, whose prompt sees itself whole."""

from __future__ import annotations

import numpy as np

from ..base._config import Config
from ..engine import _description as d
from . import _transformer as t
from ._family import Architecture, activation
from ._spelling import Spelling, table

_HEAD = "lm_head.decoder_weight"


def _types(config: Config, weights: Spelling, at: str, roles: int) -> d.Array:
    """Row `type + types * (role + 1)` sums both embeddings. The first rows have no role."""
    width, count = config.size("hidden_size"), config.size("type_vocab_size")
    types = weights.rows(f"{at}token_type_embeddings.weight", count, width)
    if not roles:
        return types

    def summed(by_type: np.ndarray, by_role: np.ndarray) -> np.ndarray:
        return np.concatenate([by_type, *(by_type + role.astype(np.float32) for role in by_role)])

    names = (*types.names, f"{at}role_embeddings.weight")
    return d.Array(names, (*types.shapes, (roles, width)), summed)


def _head_bias(config: Config, banned: list[str], penalty: float) -> d.Array:
    """These models rule out some special tokens, by lowering their logits before the softmax."""
    vocabulary = config.size("vocab_size")
    ids = [config.token(f"{name}_token_id", vocabulary) for name in banned]

    def lowered(stored: np.ndarray) -> np.ndarray:
        bias = stored.astype(np.float32)
        bias[ids] = -penalty
        return bias

    return d.Array(("lm_head.decoder_bias",), ((vocabulary,),), lowered)


def _describe(
    config: Config, weights: Spelling, bias: d.Array, norm_first: bool, roles: int = 0
) -> Architecture:
    """Its one norm outside the layers comes before them if `norm_first`, and otherwise after."""
    root = f"{config.get('model_type')}."
    width, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    length, function = config.size("max_position_embeddings"), activation(config, "hidden_act", "")
    layer = t.LayerSettings(
        width,
        config.divisor("num_attention_heads", "hidden_size", width),
        config.size("intermediate_size"),
        function,
        config.flag("normalize_before"),
    )
    at = f"{root}embeddings."
    spare = [f"{at}word_embeddings.weight", _HEAD]
    words, head = (table(name, width, vocabulary) for name in weights.tied(*spare))
    norm = t.layer_norm(root + ("encoder_norm" if norm_first else "encoder.norm"), width, 1e-5)
    records = [
        d.stack(width, None if norm_first else norm, bidirectional_prompts=True),
        d.embedding(
            words,
            positions=weights.rows(f"{at}position_embeddings.weight", length, width),
            norm=norm if norm_first else None,
            types=_types(config, weights, at, roles),
        ),
    ]
    for index in range(config.size("num_hidden_layers")):
        records += t.layer(f"{root}encoder.layers.{index}.", layer, weights)
    transform = d.Transform(
        weights.linear("lm_head.transform", width, width, bias=True),
        function,
        t.layer_norm("lm_head.layer_norm", width, 1e-5),
    )
    records.append(d.head(d.Linear(head, bias), transform=transform))
    return Architecture(
        records, spare, length, token_types=config.size("type_vocab_size"), roles=roles
    )


def unimo(config: Config, weights: Spelling) -> Architecture:
    config.assume(hidden_act="relu", normalize_before=False)
    config.assume(unk_token_id=17963, pad_token_id=0, bos_token_id=1, eos_token_id=3)
    bias = _head_bias(config, ["unk", "pad", "bos"], 1e9)
    return _describe(config, weights, bias, norm_first=True)


def unified_transformer(config: Config, weights: Spelling) -> Architecture:
    config.assume(hidden_act="gelu", normalize_before=True, mask_token_id=30000)
    config.assume(unk_token_id=0, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    roles = config.size("role_type_size") if config.get("role_type_size", None) else 0
    bias = _head_bias(config, ["unk", "bos", "mask"], 1e4)
    return _describe(config, weights, bias, norm_first=False, roles=roles)
