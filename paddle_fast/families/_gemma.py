"""Gemma 1, 2 and 3, described by how they differ from Llama."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..base import _checks
from ..base._config import Config
from ..engine import _description as d
from ..formats._checkpoint import Checkpoint
from ..formats._torchtune import with_hugging_face_names
from ..formats._weight_files import read_torch_weights
from ._hugging_face import ACTIVATIONS
from ._llama import Variant, decoder
from ._rotary import rotation, shared_rotation

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _gemma_1(config: Config, activation: str, attention: Callable[[int], d.Fields]) -> Variant:
    return Variant(
        ACTIVATIONS[activation],
        attention,
        score_scale=config.size("head_dim") ** -0.5,
        embedding_scale=config.size("hidden_size") ** 0.5,
        gain_offset=1.0,
    )


def _assume_shared(config: Config) -> None:
    config.assume(head_dim=256, max_position_embeddings=8192, tie_word_embeddings=True)
    config.assume(pad_token_id=0, eos_token_id=1)


def _cap(config: Config, key: str) -> float | None:
    return None if config.get(key, None) is None else config.positive(key)


def _gemma_2(config: Config, period: int, fields: dict[str, d.Fields]) -> Variant:
    """Describes Gemma 2 and 3. `fields` is by layer type; each `period`-th layer has no window."""
    layers = config.size("num_hidden_layers")
    usual = [_SLIDING if (index + 1) % period else _FULL for index in range(layers)]
    name = config.name("layer_types")
    listed = _checks.sequence(name, config.get("layer_types", usual))
    types = [_checks.choice(f"an entry of {name}", entry, fields) for entry in listed]
    _checks.one_for_each(name, types, layers, "layers")
    windows = {_SLIDING: config.size("sliding_window", 4096), _FULL: None}
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    return replace(
        _gemma_1(config, activation, lambda i: {**fields[types[i]], "window": windows[types[i]]}),
        score_scale=config.positive("query_pre_attn_scalar", 256) ** -0.5,
        output_norms=True,
        logit_cap=_cap(config, "final_logit_softcapping"),
    )


def load_1(config: Config) -> Checkpoint:
    _assume_shared(config)
    # The released models say gelu and were trained with its tanh form.
    named = config.choice("hidden_act", ACTIVATIONS, "gelu")
    activation = "gelu_pytorch_tanh" if named == "gelu" else named
    # transformers 4 reads this key instead, so the two must agree.
    same = [name for name, own in ACTIVATIONS.items() if own == ACTIVATIONS[activation]]
    config.choice("hidden_activation", same, activation)
    fields = shared_rotation(config)
    tensors = with_hugging_face_names(read_torch_weights(config), config.size("head_dim"))
    return decoder(config, tensors, _gemma_1(config, activation, lambda _: fields))


def load_2(config: Config) -> Checkpoint:
    _assume_shared(config)
    config.assume(num_key_value_heads=4, attn_logit_softcapping=50, final_logit_softcapping=30)
    fields = {**shared_rotation(config), "soft_cap": _cap(config, "attn_logit_softcapping")}
    variant = _gemma_2(config, 2, {_SLIDING: fields, _FULL: fields})
    return decoder(config, read_torch_weights(config), variant)


def load_3(config: Config) -> Checkpoint:
    # The larger models' files leave these out.
    config.assume(vocab_size=262208, num_attention_heads=8, num_key_value_heads=4)
    config.assume(max_position_embeddings=131072)
    _assume_shared(config)
    by_type = config.section("rope_parameters")
    scaling = by_type.section(_FULL)
    scaling.values |= config.section("rope_scaling").values
    local_theta = config.positive("rope_local_base_freq", 1e4)
    fields = {
        _SLIDING: rotation(config, by_type.section(_SLIDING), local_theta),
        _FULL: rotation(config, scaling, config.positive("rope_theta", 1e6)),
    }
    variant = _gemma_2(config, config.size("sliding_window_pattern", 6), fields)
    return decoder(config, read_torch_weights(config), replace(variant, head_norms=True))


def load_3_with_vision(config: Config) -> Checkpoint:
    text = config.section("text_config")
    outer = ("eos_token_id", "pad_token_id", "tie_word_embeddings")
    text.assume(model_type=config.get("model_type"))
    text.values |= {key: config.get(key) for key in outer if config.get(key, None) is not None}
    return load_3(text)
