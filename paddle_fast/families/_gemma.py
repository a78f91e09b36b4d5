"""Gemma 1, 2 and 3, described by how they differ from Llama."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..base._config import Config
from ..engine import _description as d
from . import _llama
from ._family import ACTIVATIONS, Architecture, activation
from ._llama import ATTENTION, FULL, SLIDING, Variant, decoder
from ._rotary import rotation, shared_rotation
from ._spelling import Spelling

_TORCHTUNE = {
    r"^embed_tokens\.": "tok_embeddings.",
    r"\.self_attn\.o_proj\.": ".attn.output_proj.",
    r"\.self_attn\.": ".attn.",
    r"\.gate_proj\.": ".w1.",
    r"\.down_proj\.": ".w2.",
    r"\.up_proj\.": ".w3.",
    r"\.input_layernorm\.": ".sa_norm.",
    r"\.post_attention_layernorm\.": ".mlp_norm.",
    r"norm\.weight$": "norm.scale",
}


def _variant_1(config: Config, function: str, attention: Callable[[int], d.Fields]) -> Variant:
    return Variant(
        function,
        attention,
        score_scale=config.size("head_dim") ** -0.5,
        biased=ATTENTION * config.flag("attention_bias", False),
        embedding_scale=config.size("hidden_size") ** 0.5,
        gain_offset=1.0,
    )


def _assume_shared(config: Config) -> None:
    config.assume(head_dim=256, max_position_embeddings=8192, tie_word_embeddings=True)
    config.assume(pad_token_id=0, eos_token_id=1)


def _cap(config: Config, key: str) -> float | None:
    return None if config.get(key, None) is None else config.positive(key)


def _variant_2(config: Config, period: int, fields: dict[str, d.Fields]) -> Variant:
    """Describes Gemma 2 and 3. `fields` is by layer type; each `period`-th layer has no window."""
    layers = range(config.size("num_hidden_layers"))
    types = _llama.layer_types(config, [SLIDING if (i + 1) % period else FULL for i in layers])
    windows = {SLIDING: config.size("sliding_window", 4096), FULL: None}
    function = activation(config, "hidden_activation", "gelu_pytorch_tanh")
    return replace(
        _variant_1(config, function, lambda i: {**fields[types[i]], "window": windows[types[i]]}),
        score_scale=config.positive("query_pre_attn_scalar", 256) ** -0.5,
        output_norms=True,
        may_be_fused=False,
        logit_cap=_cap(config, "final_logit_softcapping"),
    )


def _activation_1(config: Config) -> str:
    # The released models say gelu and were trained with its tanh form.
    named = activation(config, "hidden_act", "gelu")
    function = "gelu_tanh" if named == "gelu" else named
    # transformers 4 reads this key instead, so the two must agree.
    same = [name for name, own in ACTIVATIONS.items() if own == function]
    config.choice("hidden_activation", same, same[0])
    return function


def gemma_1(config: Config, weights: Spelling) -> Architecture:
    _assume_shared(config)
    if weights.paddle_layout:
        _llama.take_paddlenlp_settings(config)
    # PaddleNLP's Gemma has the exact GELU, whatever its settings say.
    function = "gelu" if weights.paddle_layout else _activation_1(config)
    fields = shared_rotation(config)
    variant = _variant_1(config, function, lambda _: fields)
    if "tok_embeddings.weight" in weights:
        weights = replace(weights, renames=_TORCHTUNE)
        variant = replace(variant, neighbours_rotate=True)
    return decoder(config, weights, variant)


def gemma_2(config: Config, weights: Spelling) -> Architecture:
    _assume_shared(config)
    config.assume(num_key_value_heads=4, attn_logit_softcapping=50, final_logit_softcapping=30)
    fields = {**shared_rotation(config), "soft_cap": _cap(config, "attn_logit_softcapping")}
    return decoder(config, weights, _variant_2(config, 2, {SLIDING: fields, FULL: fields}))


def gemma_3(config: Config, weights: Spelling) -> Architecture:
    # The larger models' files leave these out.
    config.assume(vocab_size=262208, num_attention_heads=8, num_key_value_heads=4)
    config.assume(max_position_embeddings=131072)
    _assume_shared(config)
    by_type = config.section("rope_parameters")
    scaling = by_type.section(FULL)
    scaling.values |= config.section("rope_scaling").values
    local_theta = config.positive("rope_local_base_freq", 1e4)
    fields = {
        SLIDING: rotation(config, by_type.section(SLIDING), local_theta),
        FULL: rotation(config, scaling, config.positive("rope_theta", 1e6)),
    }
    variant = _variant_2(config, config.size("sliding_window_pattern", 6), fields)
    return decoder(config, weights, replace(variant, head_norms=True))


def gemma_3_with_vision(config: Config, weights: Spelling) -> Architecture:
    """The text model's settings become the config's own, for the generation settings too."""
    outer = ("eos_token_id", "pad_token_id", "tie_word_embeddings")
    kept = {key: config.get(key) for key in outer if config.get(key, None) is not None}
    config.values = {"model_type": config.get("model_type")} | config.section("text_config").values
    config.values |= kept
    return gemma_3(config, weights)
