"""T5, T5 v1.1, Flan-T5, mT5 and Switch Transformers."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..base import _checks
from ..base._config import Config
from ..engine import _description as d
from ..formats._generation_config import read_settings
from ._family import ACTIVATIONS, Architecture
from ._spelling import Spelling, table

_EMBEDDINGS = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
_HEAD = "lm_head.weight"
_SWITCH = "switch_transformers"
# The first checkpoints hold this table, which no version of the model reads.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
_IDLE_IN_PADDLENLP = (
    "relative_attention_max_distance",
    "scale_decoder_outputs",
    "dense_act_fn",
    "is_gated_act",
)


def buckets_by_distance(buckets: int, reach: int, both_ways: bool) -> np.ndarray:
    """Returns the bucket of each distance (key minus query position) from -reach to reach."""
    distance = np.arange(-reach, reach + 1)
    per_side = buckets // 2 if both_ways else buckets
    size = np.abs(distance) if both_ways else np.maximum(-distance, 0)
    exact = per_side // 2
    # This uses float32, as training did, because the rounding decides some boundaries.
    growth = np.log(np.maximum(size, 1).astype(np.float32) / np.float32(exact))
    spread = growth / np.float32(math.log(reach / exact)) * np.float32(per_side - exact)
    bucket = np.where(size < exact, size, np.minimum(exact + spread.astype(int), per_side - 1))
    return bucket + per_side * (both_ways & (distance > 0))


def check_buckets(name: str, buckets: int, reach: int) -> None:
    if not 4 <= buckets < 2 * reach:
        raise ValueError(
            f"{name} is {buckets}; it must be at least 4 and under twice the maximum distance, "
            f"{reach}"
        )


def scales_logits(config: Config) -> bool:
    """Tied models scale, but transformers 5 always says tied and has another key for scaling."""
    is_tied = config.flag("tie_word_embeddings", True)
    switch = config.get("model_type", None) == _SWITCH  # Switch never reads the other key.
    return is_tied if switch else config.flag("scale_decoder_outputs", is_tied)


def task_prefixes(config: Config) -> dict[str, str]:
    return {
        task.removeprefix("translation_"): settings["prefix"]
        for task, settings in config.get("task_specific_params", {}).items()
        if task.startswith("translation_") and "prefix" in settings
    }


def _expert_layers(config: Config, side: str, layers: int) -> range:
    """Returns the layers that have experts. Switch spaces them evenly from the second layer on."""
    key = f"num_sparse_{side}_layers"
    wanted = _checks.integer(config.name(key), config.get(key, 3))
    key = f"{side}_sparse_step"
    step = _checks.integer(config.name(key), config.get(key, layers // (wanted or 1)))
    return range(step > 1, layers, step) if step else range(0)


def _require_cache(config: Config) -> None:
    """Without a cache, transformers routes the whole output at each step, which fills experts."""
    settings = read_settings(config)
    if not settings.flag("use_cache", True):
        raise ValueError(
            f"{settings.name('use_cache')} is false, which changes what Switch's experts skip and "
            "is not supported; set it to true"
        )


def _stack(
    config: Config, weights: Spelling, side: str, layers: int, words: d.Matrix
) -> list[d.Record]:
    width, inner = config.size("d_model"), config.size("d_ff")
    heads, head_size = config.size("num_heads"), config.size("d_kv")
    buckets = config.size("relative_attention_num_buckets", 32)
    reach = config.size("relative_attention_max_distance", 128)
    check_buckets(config.name("relative_attention_num_buckets"), buckets, reach)
    kinds = [*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS)]
    switch = config.get("model_type") == _SWITCH
    kind = "relu" if switch else config.choice("feed_forward_proj", kinds, "relu")
    dense = "mlp" if switch else "DenseReluDense"
    expert_layers = _expert_layers(config, side, layers) if switch else range(0)
    gated = not switch and config.flag("is_gated_act", kind.startswith("gated-"))
    implied = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    activation = ACTIVATIONS[config.choice("dense_act_fn", ACTIVATIONS, implied)]

    def norm(name: str) -> d.Norm:
        epsilon = config.real("layer_norm_epsilon", 1e-6)
        return d.Norm("rms", epsilon, weights.vector(f"{name}.weight", width))

    linear = weights.linear

    def attention(kind: str, at: str, name: str, bias: d.Array | None) -> d.Record:
        projections = [linear(f"{at}.{name}.{part}", width, heads * head_size) for part in "qkv"]
        projections.append(linear(f"{at}.{name}.o", heads * head_size, width))
        before = norm(f"{at}.layer_norm")
        return d.attention(
            kind, heads, head_size, 1.0, projections, norm_before=before, distance_bias=bias
        )

    def feed_forward(at: str) -> d.Record:
        parts = ["wi_0", "wi_1"] if gated else ["wi"]
        up, *gate = (linear(f"{at}.{dense}.{part}", width, inner) for part in parts)
        down = linear(f"{at}.{dense}.wo", inner, width)
        return d.feed_forward(activation, up, down, *gate, norm_before=norm(f"{at}.layer_norm"))

    def experts(at: str) -> d.Record:
        count, name = config.size("num_experts", 8), f"{at}.mlp.router.classifier"
        config.choice("router_dtype", ["float32"], "float32")
        router = linear(name, width, count, config.flag("router_bias", False))
        names = [f"{at}.mlp.experts.expert_{number}" for number in range(count)]
        ups = [linear(f"{name}.wi", width, inner) for name in names]
        downs = [linear(f"{name}.wo", inner, width) for name in names]
        capacity, before = config.size("expert_capacity", 64), norm(f"{at}.layer_norm")
        return d.experts(activation, router, 1, ups, downs, capacity, norm_before=before)

    bias = d.Array(
        (weights.name(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"),),
        ((buckets, heads),),
        lambda stored: stored[buckets_by_distance(buckets, reach, side == "encoder")].T,
    )
    records = [d.stack(width, norm(f"{side}.final_layer_norm")), d.embedding(words)]
    for i in range(layers):
        at = f"{side}.block.{i}.layer"
        records.append(attention("self", f"{at}.0", "SelfAttention", bias))
        if side == "decoder":
            records.append(attention("cross", f"{at}.1", "EncDecAttention", None))
        last = experts if i in expert_layers else feed_forward
        records.append(last(f"{at}.{2 if side == 'decoder' else 1}"))
    return records


def describe(config: Config, weights: Spelling) -> list[d.Record]:
    width, vocabulary = config.size("d_model"), config.size("vocab_size")
    layers = config.size("num_layers")
    if config.flag("tie_word_embeddings", True):
        _, source, target, head = (
            table(name, width, vocabulary) for name in weights.tied(*_EMBEDDINGS, _HEAD)
        )
    else:
        _, source, target = (table(name, width, vocabulary) for name in weights.tied(*_EMBEDDINGS))
        head = weights.linear("lm_head", width, vocabulary).weight
    return [
        *_stack(config, weights, "encoder", layers, source),
        *_stack(config, weights, "decoder", config.size("num_decoder_layers", layers), target),
        d.head(d.Linear(head), width**-0.5 if scales_logits(config) else 1.0),
    ]


def t5(config: Config, weights: Spelling) -> Architecture:
    config.alias(hidden_size="d_model", num_attention_heads="num_heads")
    config.assume(eos_token_id=1, decoder_start_token_id=config.get("pad_token_id", 0))
    if weights.paddle_layout:
        weights = replace(
            weights,
            renames={"^(?!lm_head)": weights.root("encoder.final_layer_norm.weight", "t5.")},
        )
        # PaddleNLP keeps these settings, and computes as if they had their defaults.
        config.values |= dict.fromkeys(_IDLE_IN_PADDLENLP)
    spare = list(map(weights.name, [*_EMBEDDINGS, _HEAD, _UNUSED]))
    return Architecture(describe(config, weights), spare, task_prefixes=task_prefixes(config))


def mt5(config: Config, weights: Spelling) -> Architecture:
    config.assume(feed_forward_proj="gated-gelu", scale_decoder_outputs=False)
    return t5(config, weights)


def switch(config: Config, weights: Spelling) -> Architecture:
    _require_cache(config)
    return t5(config, weights)
