"""Llama, and the decoder that Gemma, Qwen and ERNIE share with it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from ..base import _checks
from ..base._config import Config
from ..engine import _description as d
from ..formats._weight_files import paddle_library
from ..weights._derived import take_outputs
from ._family import Architecture, activation
from ._rotary import shared_rotation
from ._spelling import Spelling, table

SLIDING, FULL = "sliding_attention", "full_attention"
ATTENTION, FEED_FORWARD = ("q", "k", "v", "o"), ("gate", "up", "down")
_HEAD = "lm_head.weight"
_TRAINED = "original_max_position_embeddings"
# PaddleNLP's and PaddleFormers' names for a matrix of the gate and then the up projection.
_FUSED_GATES = ("gate_up_fused_proj", "up_gate_proj")
# A model that also sees images is loaded for its text alone.
_VISION = ("vision_tower.", "multi_modal_projector.", "visual.", "mlp_AR.")


@dataclass(frozen=True)
class Variant:
    """The ways in which a family differs from Llama."""

    activation: str
    attention: Callable[[int], d.Fields]  # each layer's rotation, window and cap
    score_scale: float
    biased: Collection[str]  # among ATTENTION and FEED_FORWARD
    embedding_scale: float = 1.0
    zero_id: int | None = None  # This token's embedding is zeros, whatever the table holds.
    gain_offset: float = 0.0  # A norm multiplies by its stored weight plus this.
    output_norms: bool = False  # Each sublayer's output is normalised too.
    head_norms: bool = False  # Each head of the queries and keys is normalised.
    neighbours_rotate: bool = False  # Elements 2j and 2j + 1 of a head turn together.
    may_be_fused: bool = True
    logit_cap: float | None = None


def _take_paddleformers_rotation(config: Config) -> None:
    """PaddleFormers keeps, and does not read, rope_scaling, and YaRN's factor beside a length."""
    own = config.section("rope_parameters")
    if own.get("rope_type", None) == "yarn" and (trained := own.get(_TRAINED, None)):
        own.values["factor"] = config.size("max_position_embeddings") / trained
    config.values |= {"rope_scaling": None, "rope_parameters": own.values}


def llama_variant(config: Config) -> Variant:
    if config.get("head_dim", None) is None:
        config.values["head_dim"] = config.size("hidden_size") // config.size("num_attention_heads")
    if paddle_library(config) == "paddleformers" and config.get("rope_parameters", None):
        _take_paddleformers_rotation(config)
    rotation = shared_rotation(config)
    return Variant(
        activation(config, "hidden_act", "silu"),
        lambda _: rotation,
        config.size("head_dim") ** -0.5,
        biased=ATTENTION * config.flag("attention_bias", False)
        + FEED_FORWARD * config.flag("mlp_bias", False),
    )


def layer_types(config: Config, usual: list[str]) -> list[str]:
    name = config.name("layer_types")
    listed = _checks.sequence(name, config.get("layer_types", usual))
    _checks.one_for_each(name, listed, len(usual), "layers")
    return [_checks.choice(f"an entry of {name}", entry, [SLIDING, FULL]) for entry in listed]


def is_paddlenlp(config: Config, weights: Spelling) -> bool:
    """PaddleFormers has Paddle's layout too, but Hugging Face's names and settings."""
    own_names = f"{config.get('model_type')}.norm.weight" in weights
    by_version = "paddlenlp_version" in config.values and paddle_library(config) != "paddleformers"
    return weights.paddle_layout and (own_names or by_version)


def take_paddlenlp_settings(config: Config, rope_types: Collection[str] = ()) -> None:
    """PaddleNLP keeps, and does not read, the biases' keys and any scaling but its `rope_types`."""
    config.values |= dict.fromkeys(["attention_bias", "mlp_bias"])
    if config.section("rope_scaling").get("rope_type", None) not in rope_types:
        config.values["rope_scaling"] = None
    config.values["rope_parameters"] = None


def _norm(config: Config, weights: Spelling, variant: Variant, name: str, size: int) -> d.Norm:
    def gain(stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.float32) + variant.gain_offset

    weight = d.Array((weights.name(f"{name}.weight"),), ((size,),), gain)
    return d.Norm("rms", config.real("rms_norm_eps", 1e-6), weight)


def _paired_by_halves(linear: d.Linear, head_size: int) -> d.Linear:
    """Moves each head's neighbours half a head apart, where the core turns them together."""
    order = np.arange(sum(linear.weight.outputs)).reshape(-1, head_size // 2, 2).swapaxes(1, 2)
    return take_outputs(linear, "paired", order.ravel())


def _layer(
    config: Config, weights: Spelling, variant: Variant, root: str, index: int
) -> list[d.Record]:
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads, size = config.size("num_attention_heads"), config.size("head_dim")
    groups = config.divisor("num_key_value_heads", "num_attention_heads", heads, heads)
    at = f"{root}layers.{index}"

    def linear(block: str, part: str, inputs: int, outputs: int) -> d.Linear:
        return weights.linear(f"{at}.{block}.{part}_proj", inputs, outputs, part in variant.biased)

    def widened(block: str, parts: dict[str, int], *fused: str, runs: int = 1) -> list[d.Linear]:
        """The first layer shows whether one matrix, under any of these names, holds the parts."""
        for name in fused if variant.may_be_fused else ():
            if f"{root}layers.0.{block}.{name}.weight" in weights:
                biased = next(iter(parts)) in variant.biased
                return weights.fused(f"{at}.{block}.{name}", width, parts, biased, runs)
        return [linear(block, part, width, outputs) for part, outputs in parts.items()]

    def norms(size: int, **names: str) -> d.Fields:
        return {
            key: _norm(config, weights, variant, f"{at}.{name}", size)
            for key, name in names.items()
        }

    first = norms(width, norm_before="input_layernorm")
    second = norms(width, norm_before="post_attention_layernorm")
    if variant.output_norms:  # post_attention_layernorm then names another norm.
        first |= norms(width, norm_output="post_attention_layernorm")
        second = norms(
            width, norm_before="pre_feedforward_layernorm", norm_output="post_feedforward_layernorm"
        )
    if variant.head_norms:
        first |= norms(size, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    first |= {"cache_heads": groups, **variant.attention(index)}
    parts = {"q": heads * size, "k": groups * size, "v": groups * size}
    q, k, v = widened("self_attn", parts, "qkv_proj", runs=groups)
    if variant.neighbours_rotate:
        q, k = _paired_by_halves(q, size), _paired_by_halves(k, size)
    out = linear("self_attn", "o", heads * size, width)
    # The libraries' gate is the projection that is activated, which a description calls up.
    up, gate = widened("mlp", {"gate": inner, "up": inner}, *_FUSED_GATES)
    return [
        d.attention("self", heads, size, variant.score_scale, [q, k, v, out], **first),
        d.feed_forward(variant.activation, up, linear("mlp", "down", inner, width), gate, **second),
    ]


def _words_and_head(config: Config, weights: Spelling, root: str) -> tuple[d.Matrix, d.Matrix]:
    width, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    words, head = f"{root}embed_tokens.weight", weights.root(_HEAD, "") + _HEAD
    is_tied = config.flag("tie_word_embeddings", False)
    # PaddleNLP's head is a Linear's matrix unless it is tied, which its version 2 never does.
    is_version_2 = (config.values.get("paddlenlp_version", "3") or "2").startswith("2")
    if is_paddlenlp(config, weights) and (not is_tied or (is_version_2 and head in weights)):
        return table(words, width, vocabulary), d.matrix(head, width, vocabulary)
    words, head = weights.tied(words, head) if is_tied else (weights.name(words), head)
    return table(words, width, vocabulary), table(head, width, vocabulary)


def decoder(config: Config, weights: Spelling, variant: Variant) -> Architecture:
    config.choice("use_bidirectional_attention", [False], False)
    config.choice("is_causal", [True], True)
    if weights.paddle_layout:
        for key in ("alibi", "use_long_sequence_strategies", "rope_scaling_type"):
            if value := config.get(key, None):
                raise ValueError(f"{config.name(key)} is {value!r}, which is not supported")
    width, root = (
        config.size("hidden_size"),
        weights.root("layers.0.input_layernorm.weight", "model."),
    )
    words, head = _words_and_head(config, weights, root)
    records = [
        d.stack(width, _norm(config, weights, variant, f"{root}norm", width)),
        d.embedding(words, variant.embedding_scale, zero_id=variant.zero_id),
    ]
    for index in range(config.size("num_hidden_layers")):
        records += _layer(config, weights, variant, root, index)
    records.append(d.head(d.Linear(head), soft_cap=variant.logit_cap))
    spare = [
        name
        for name in weights.tensors
        if name.endswith((_HEAD, "rotary_emb.inv_freq"))
        or name.removeprefix("model.").startswith(_VISION)
    ]
    return Architecture(records, spare, config.size("max_position_embeddings"))


def llama(config: Config, weights: Spelling) -> Architecture:
    config.assume(max_position_embeddings=2048, eos_token_id=2)
    if is_paddlenlp(config, weights):
        take_paddlenlp_settings(config, ["llama3"])
        config.values["hidden_act"] = "silu"  # Its Llama has no other.
    variant, pad = llama_variant(config), config.get("pad_token_id", None)
    if paddle_library(config) == "paddleformers" and pad is not None:
        size = config.size("vocab_size")
        pad = _checks.integer(config.name("pad_token_id"), pad, -size, size - 1)
        variant = replace(variant, zero_id=pad % size)
    return decoder(config, weights, variant)
