"""BART in Hugging Face's layout, and the post-norm stacks that Marian shares with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ..base._config import Config
from ..engine import _description as d
from ..formats._checkpoint import Checkpoint
from ..formats._weight_files import read_torch_weights, tied
from ._hugging_face import ACTIVATIONS, checkpoint
from ._transformer import layer_norm

SIDES = ("encoder", "decoder")
_EMBEDDINGS = ["shared.weight", *(f"{side}.embed_tokens.weight" for side in SIDES)]
_HEAD, _HEAD_BIAS = "lm_head.weight", "final_logits_bias"

# The first two rows of a position table are never read.
_POSITION_OFFSET = 2


def _layer(config: Config, at: str, side: str) -> list[d.Record]:
    width, inner = config.size("d_model"), config.size(f"{side}_ffn_dim")
    heads = config.divisor(f"{side}_attention_heads", "d_model", width)

    def linear(name: str, inputs: int = width, outputs: int = width) -> d.Linear:
        return d.linear(f"{at}.{name}", inputs, outputs, bias=True, transposed=True)

    def attention(kind: str, name: str) -> d.Record:
        projections = [linear(f"{name}.{part}_proj") for part in ("q", "k", "v", "out")]
        norm, size = layer_norm(f"{at}.{name}_layer_norm", width, 1e-5), width // heads
        return d.attention(kind, heads, size, size**-0.5, projections, norm_after=norm)

    records = [attention("self", "self_attn")]
    if side == "decoder":
        records.append(attention("cross", "encoder_attn"))
    activation = ACTIVATIONS[config.choice("activation_function", ACTIVATIONS, "gelu")]
    up, down = linear("fc1", width, inner), linear("fc2", inner, width)
    norm = layer_norm(f"{at}.final_layer_norm", width, 1e-5)
    return [*records, d.feed_forward(activation, up, down, None, norm_after=norm)]


def describe(
    config: Config,
    stored: Mapping[str, np.ndarray],
    positions: Callable[[str], tuple[d.Array, d.Norm | None]],
    target_vocabulary: int | None = None,
) -> tuple[list[d.Record], list[str]]:
    """Returns the records, and the stored names that they may leave unused.

    `positions` takes the prefix of a stack's names, and gives its table and the norm after that.
    With a `target_vocabulary` the decoder has an embedding of its own.
    """
    config.alias(num_attention_heads="encoder_attention_heads")
    width, size = config.size("d_model"), config.size("vocab_size")
    scale = width**0.5 if config.flag("scale_embedding", False) else 1.0
    # A model that was saved without its head has no prefix.
    root = "model." if any(name.startswith("model.") for name in stored) else ""
    shared, *own = (root + name for name in _EMBEDDINGS)
    is_tied, head = config.flag("tie_word_embeddings", True), _HEAD

    def table(vocabulary: int, name: str) -> d.Matrix:
        return d.matrix(name, width, vocabulary, transposed=True)

    if target_vocabulary:
        target, output_name = tied(stored, own[1], head)
        tables = [table(size, own[0]), table(target_vocabulary, target)]
        head = output_name if is_tied else head
    elif is_tied:
        _, *names, head = tied(stored, shared, *own, head)
        tables = [table(size, name) for name in names]
    else:
        tables = [table(size, tied(stored, shared, name)[1]) for name in own]
    records = []
    for side, words in zip(SIDES, tables, strict=True):
        places, norm = positions(root + side)
        records += [d.stack(width, None), d.embedding(words, scale, places, norm=norm)]
        for i in range(config.size(f"{side}_layers")):
            records += _layer(config, f"{root}{side}.layers.{i}", side)
    size = target_vocabulary or size
    bias = d.Array((_HEAD_BIAS,), ((1, size),), lambda row: row[0])
    output = d.Linear(table(size, head), bias if _HEAD_BIAS in stored else None)
    versions = [f"{root}{side}.version" for side in SIDES]
    return [*records, d.head(output)], [shared, *own, _HEAD, *versions]


def load(config: Config) -> Checkpoint:
    tensors = read_torch_weights(config)
    width, length = config.size("d_model"), config.size("max_position_embeddings", 1024)

    def positions(at: str) -> tuple[d.Array, d.Norm]:
        name, shape = f"{at}.embed_positions.weight", (length + _POSITION_OFFSET, width)
        table = d.Array((name,), (shape,), lambda stored: stored[_POSITION_OFFSET:])
        return table, layer_norm(f"{at}.layernorm_embedding", width, 1e-5)

    records, spare = describe(config, tensors, positions)
    return checkpoint(config, records, tensors, spare, length)
