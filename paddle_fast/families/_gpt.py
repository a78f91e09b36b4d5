"""Decoders with learned positions: Hugging Face's GPT-2, and PaddleNLP's GPT and OPT."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..base._config import Config
from ..engine import _description as d
from ..weights._derived import derive
from . import _transformer as t
from ._family import Architecture, activation
from ._spelling import Spelling, table

_WORDS, _POSITIONS = "embeddings.word_embeddings.weight", "embeddings.position_embeddings.weight"
_HEAD = "lm_head.weight"

# The names here are those of PaddleNLP's GPT.
_GPT_2 = {
    r"embeddings\.word_embeddings\.": "wte.",
    r"embeddings\.position_embeddings\.": "wpe.",
    r"decoder\.norm\.": "ln_f.",
    r"decoder\.layers\.": "h.",
    r"\.self_attn\.q_proj\.": ".attn.c_attn.",
    r"\.self_attn\.out_proj\.": ".attn.c_proj.",
    r"\.linear1\.": ".mlp.c_fc.",
    r"\.linear2\.": ".mlp.c_proj.",
    r"\.norm(\d)\.": r".ln_\1.",
}
_OPT = {r"decoder\.norm\.": "decoder.final_layer_norm.", r"^lm_head\.": "lm_head.decoder_"}


def _layer(config: Config, function: str, before: bool, epsilon: float = 1e-5) -> t.LayerSettings:
    width = config.size("hidden_size")
    heads = config.divisor("num_attention_heads", "hidden_size", width)
    inner = config.size("intermediate_size", 4 * width)
    return t.LayerSettings(width, heads, inner, function, before, epsilons=(epsilon, epsilon))


def _describe(
    config: Config,
    weights: Spelling,
    layer: t.LayerSettings,
    first_position: int = 0,
    final_norm: bool = True,
    word_width: int | None = None,
) -> Architecture:
    """With a `word_width`, embeddings of that width are projected into the stack and out of it."""
    root = weights.root(_POSITIONS, f"{config.get('model_type')}.")
    width, vocabulary = layer.width, config.size("vocab_size")
    length = config.size("max_position_embeddings")
    words, head = weights.name(root + _WORDS), weights.name(_HEAD)
    spare = [words, head]
    if config.flag("tie_word_embeddings", True):
        words, head = weights.tied(root + _WORDS, _HEAD)
    transform = None
    if word_width:
        sources = {words: (vocabulary, word_width)}
        sources[f"{root}embeddings.project_in.weight"] = word_width, width
        words = derive(f"{words}[projected]", sources, lambda a, b: np.matmul(a, b, dtype="f4"))
        transform = d.Transform(weights.linear(f"{root}decoder.project_out", width, word_width))
    norm = t.layer_norm(f"{root}decoder.norm", width, layer.epsilons[0], weights=weights)
    positions = weights.rows(root + _POSITIONS, length, width, first_position)
    records = [
        d.stack(width, norm if final_norm else None),
        d.embedding(table(words, width, vocabulary), positions=positions),
    ]
    for index in range(config.size("num_hidden_layers")):
        records += t.layer(f"{root}decoder.layers.{index}.", layer, weights)
    output = d.Linear(table(head, word_width or width, vocabulary))
    return Architecture([*records, d.head(output, transform=transform)], spare, length)


def _take_gpt_2_keys(config: Config) -> None:
    config.alias(n_embd="hidden_size", n_head="num_attention_heads", n_inner="intermediate_size")
    config.alias(n_layer="num_hidden_layers", n_positions="max_position_embeddings")


def gpt_2(config: Config, weights: Spelling) -> Architecture:
    _take_gpt_2_keys(config)
    config.assume(max_position_embeddings=1024, eos_token_id=50256)
    config.choice("add_cross_attention", [False], False)
    function = activation(config, "activation_function", "gelu_new")
    layer = _layer(config, function, True, config.real("layer_norm_epsilon", 1e-5))
    # Its Conv1D layers hold matrices as Paddle's do.
    weights = replace(weights, paddle_layout=True, renames=_GPT_2)
    made = _describe(config, weights, replace(layer, joined_qkv=True))
    attentions = [fields for kind, fields in made.records if kind == "self_attention"]
    for depth, fields in enumerate(attentions, 1):
        if not config.flag("scale_attn_weights", True):
            fields["scale"] = 1.0
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            fields["scale"] /= depth
    masks = [name for name in weights.tensors if name.endswith((".attn.bias", ".masked_bias"))]
    return made._replace(spare=[*made.spare, *masks])


def gpt(config: Config, weights: Spelling) -> Architecture:
    _take_gpt_2_keys(config)
    config.choice("hidden_activation", ["gelu"], "gelu")
    # PaddleNLP divides the queries by this factor's root, and multiplies the scores by all of it.
    growth = config.positive("scale_qk_coeff", 1) ** 0.5
    made = _describe(
        config, weights, _layer(config, "gelu_tanh", config.flag("normalize_before", True))
    )
    for kind, fields in made.records:
        if kind == "self_attention":
            fields["scale"] *= growth
    return made


def opt(config: Config, weights: Spelling) -> Architecture:
    config.alias(ffn_dim="intermediate_size", activation_function="hidden_act")
    function, before = (
        activation(config, "hidden_act", "relu"),
        config.flag("normalize_before", True),
    )
    layer = _layer(config, "gelu_tanh" if function == "gelu" else function, before)
    if "lm_head.decoder_weight" not in weights:  # The head is a parameter of its own.
        config.values["tie_word_embeddings"] = False
    word_width = config.size("word_embed_proj_dim", layer.width)
    return _describe(
        config,
        replace(weights, renames=_OPT),
        layer,
        first_position=2,
        final_norm=before,
        word_width=None if word_width == layer.width else word_width,
    )
