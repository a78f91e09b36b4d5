"""BART and its kin: mBART, Pegasus, Marian (OPUS-MT), and M2M100 with NLLB."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..base._config import Config
from ..engine import _description as d
from . import _transformer as t
from ._family import Architecture, activation
from ._spelling import Spelling, table

_SIDES = ("encoder", "decoder")
_HEAD, _HEAD_BIAS = "lm_head.weight", "final_logits_bias"

# A layer's parts have nn.Transformer's names here, and all other weights have Hugging Face's.
_HUGGING_FACE = {
    r"\.cross_attn\.": ".encoder_attn.",
    r"\.linear(\d)\.": r".fc\1.",
    r"\.norm1\.": ".self_attn_layer_norm.",
    r"(decoder\.layers\.\d+)\.norm2\.": r"\1.encoder_attn_layer_norm.",
    r"\.norm[23]\.": ".final_layer_norm.",
}
_PADDLENLP = {
    r"(\w+coder)\.layers\.": r"\1.\1.layers.",
    r"(\w+coder)\.(embed_positions|layernorm_embedding)\.": r"\1.\1_\2.",
    r"(\w+coder)\.layer_norm\.": r"\1.\1.norm.",
    r"^lm_head\.": "lm_head_",
}
_PADDLENLP_PEGASUS = _PADDLENLP | {r"(\w+coder)\.layer_norm\.": r"\1.\1_layernorm."}


@dataclass(frozen=True)
class _Variant:
    # This describes a table from its weights, its name, and its length and width.
    positions: Callable[[Spelling, str, int, int], d.Array]
    embedding_norm: bool = False
    normalize_before: bool = False  # Each stack then ends with a norm too.


def _learned(weights: Spelling, name: str, length: int, width: int) -> d.Array:
    return weights.rows(name, length, width, first=2)


def _sinusoidal(weights: Spelling, name: str, length: int, width: int) -> d.Array:
    def computed() -> np.ndarray:
        angles = np.arange(length)[:, None] * 10000.0 ** (-np.arange(0, width, 2) / width)
        return np.concatenate([np.sin(angles), np.cos(angles[:, : width // 2])], axis=1)

    return weights.rows(name, length, width) if name in weights else d.Array((), (), computed)


def _layers(config: Config, weights: Spelling, at: str, side: str, before: bool) -> list[d.Record]:
    width = config.size("d_model")
    heads = config.divisor(f"{side}_attention_heads", "d_model", width)
    settings = t.LayerSettings(
        width,
        heads,
        config.size(f"{side}_ffn_dim"),
        activation(config, "activation_function", "gelu"),
        normalize_before=before,
        cross_heads=heads if side == "decoder" else None,
    )
    layers = range(config.size(f"{side}_layers"))
    return [record for i in layers for record in t.layer(f"{at}.layers.{i}.", settings, weights)]


def _describe(
    config: Config, weights: Spelling, variant: _Variant, target_vocabulary: int | None = None
) -> Architecture:
    """With a `target_vocabulary` the decoder has an embedding of its own."""
    config.alias(num_attention_heads="encoder_attention_heads")
    own_names = _PADDLENLP_PEGASUS if config.get("model_type") == "pegasus" else _PADDLENLP
    weights = replace(weights, renames=own_names if weights.paddle_layout else _HUGGING_FACE)
    width, size = config.size("d_model"), config.size("vocab_size")
    length = config.size("max_position_embeddings", 1024)
    scale = width**0.5 if config.flag("scale_embedding", False) else 1.0
    usual = f"{config.get('model_type')}." if weights.paddle_layout else "model."
    root = weights.root("encoder.layers.0.linear1.weight", usual)
    shared, own = f"{root}shared.weight", [f"{root}{side}.embed_tokens.weight" for side in _SIDES]

    is_tied, head = config.flag("tie_word_embeddings", True), weights.name(_HEAD)
    is_tied &= _HEAD in weights or not weights.paddle_layout  # PaddleNLP's head is its own.
    if target_vocabulary:
        target, tied_head = weights.tied(own[1], _HEAD)
        names, head = [own[0], target], tied_head if is_tied else head
    elif is_tied:
        _, *names, head = weights.tied(shared, *own, _HEAD)
    else:
        names = [weights.tied(shared, name)[1] for name in own]
    sizes = size, target_vocabulary or size

    def norm(name: str, present: bool) -> d.Norm | None:
        return t.layer_norm(name, width, 1e-5, weights=weights) if present else None

    records, spare = [], [shared, *own, weights.name(_HEAD)]
    for side, name, vocabulary in zip(_SIDES, names, sizes, strict=True):
        at, before = root + side, variant.normalize_before
        positions = variant.positions(weights, f"{at}.embed_positions.weight", length, width)
        first_norm = norm(f"{at}.layernorm_embedding", variant.embedding_norm)
        records += [
            d.stack(width, norm(f"{at}.layer_norm", before)),
            d.embedding(table(name, width, vocabulary), scale, positions, norm=first_norm),
            *_layers(config, weights, at, side, before),
        ]
        spare += [f"{at}.version", f"{at}.embed_positions.weights"]
    bias = d.Array((_HEAD_BIAS,), ((1, sizes[1]),), lambda row: row[0])
    output = d.Linear(table(head, width, sizes[1]), bias if _HEAD_BIAS in weights else None)
    return Architecture([*records, d.head(output)], spare, length)


def bart(config: Config, weights: Spelling) -> Architecture:
    return _describe(config, weights, _Variant(_learned, embedding_norm=True))


def mbart(config: Config, weights: Spelling) -> Architecture:
    config.assume(scale_embedding=weights.paddle_layout)
    variant = _Variant(_learned, embedding_norm=True, normalize_before=True)
    return _describe(config, weights, variant)


def pegasus(config: Config, weights: Spelling) -> Architecture:
    if weights.paddle_layout:
        config.assume(scale_embedding=True, activation_function="relu")
    config.assume(decoder_start_token_id=0)
    return _describe(config, weights, _Variant(_sinusoidal, normalize_before=True))


def marian(config: Config, weights: Spelling) -> Architecture:
    shared = config.flag("share_encoder_decoder_embeddings", True)
    target = None if shared else config.size("decoder_vocab_size", config.size("vocab_size"))
    return _describe(config, weights, _Variant(_sinusoidal), target)


def m2m_100(config: Config, weights: Spelling) -> Architecture:
    config.assume(scale_embedding=True, activation_function="relu", decoder_start_token_id=2)
    first = config.token("pad_token_id", config.size("vocab_size"), 1) + 1

    def positions(weights: Spelling, name: str, length: int, width: int) -> d.Array:
        return d.Array((), (), lambda: t.position_table(first + length, width)[first:])

    return _describe(config, weights, _Variant(positions, normalize_before=True))
