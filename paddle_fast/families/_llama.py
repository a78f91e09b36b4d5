"""Llama in Hugging Face's layout, and the decoder that Gemma shares with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..base._config import Config
from ..base._dtypes import from_paddle
from ..base._lazy import LazyArrays
from ..engine import _description as d
from ..formats._checkpoint import Checkpoint
from ..formats._weight_files import paddle_sign, read_weights, tied
from ._hugging_face import ACTIVATIONS, checkpoint
from ._rotary import shared_rotation

_FIRST_NORM = "layers.0.input_layernorm.weight"
# A model that also sees images is loaded for its text alone.
_VISION = ("vision_tower.", "multi_modal_projector.")


@dataclass(frozen=True)
class Variant:
    """The ways in which a family differs from Llama."""

    activation: str
    attention: Callable[[int], d.Fields]  # each layer's rotation, window and cap
    score_scale: float
    embedding_scale: float = 1.0
    gain_offset: float = 0.0  # A norm multiplies by its stored weight plus this.
    output_norms: bool = False  # Each sublayer's output is normalised too.
    head_norms: bool = False  # Each head of the queries and keys is normalised.
    logit_cap: float | None = None


def _norm(config: Config, variant: Variant, name: str, size: int) -> d.Norm:
    def gain(stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.float32) + variant.gain_offset

    weight = d.Array((f"{name}.weight",), ((size,),), gain)
    return d.Norm("rms", config.real("rms_norm_eps", 1e-6), weight)


def _layer(config: Config, variant: Variant, at: str, index: int) -> list[d.Record]:
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads, size = config.size("num_attention_heads"), config.size("head_dim")
    groups = config.divisor("num_key_value_heads", "num_attention_heads", heads, heads)

    def linear(name: str, inputs: int, outputs: int) -> d.Linear:
        biased = config.flag("mlp_bias" if name.startswith("mlp") else "attention_bias", False)
        return d.linear(f"{at}.{name}_proj", inputs, outputs, biased, transposed=True)

    def norms(size: int, **names: str) -> d.Fields:
        return {key: _norm(config, variant, f"{at}.{name}", size) for key, name in names.items()}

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
    counts = {"q": heads, "k": groups, "v": groups}
    projections = [linear(f"self_attn.{part}", width, n * size) for part, n in counts.items()]
    projections.append(linear("self_attn.o", heads * size, width))
    # Hugging Face's gate is the projection that is activated, which a description calls up.
    up, gate = linear("mlp.gate", width, inner), linear("mlp.up", width, inner)
    return [
        d.attention("self", heads, size, variant.score_scale, projections, **first),
        d.feed_forward(variant.activation, up, linear("mlp.down", inner, width), gate, **second),
    ]


def decoder(config: Config, tensors: Mapping[str, np.ndarray], variant: Variant) -> Checkpoint:
    width, vocabulary = config.size("hidden_size"), config.size("vocab_size")
    config.choice("use_bidirectional_attention", [False], False)
    config.choice("is_causal", [True], True)

    def stored(ending: str, usual: str) -> str:
        """Finds a name by its ending; its prefix depends on the class that saved the model."""
        return next((name for name in tensors if name.endswith(ending)), usual + ending)

    root = stored(_FIRST_NORM, "model.").removesuffix(_FIRST_NORM)
    words, output = f"{root}embed_tokens.weight", stored("lm_head.weight", "")
    if config.flag("tie_word_embeddings", False):
        words, output = tied(tensors, words, output)
    table, head = (d.matrix(name, width, vocabulary, transposed=True) for name in (words, output))

    records = [
        d.stack(width, _norm(config, variant, f"{root}norm", width)),
        d.embedding(table, variant.embedding_scale),
    ]
    for index in range(config.size("num_hidden_layers")):
        records += _layer(config, variant, f"{root}layers.{index}", index)
    records.append(d.head(d.Linear(head), soft_cap=variant.logit_cap))
    spare = [
        name
        for name in tensors
        if name.endswith(("lm_head.weight", "rotary_emb.inv_freq"))
        or name.removeprefix("model.").startswith(_VISION)
    ]
    return checkpoint(config, records, tensors, spare, config.size("max_position_embeddings"))


def _from_paddle_layout(
    config: Config, tensors: Mapping[str, np.ndarray]
) -> Mapping[str, np.ndarray]:
    for key in ("alibi", "use_long_sequence_strategies", "rope_scaling_type"):  # PaddleNLP's
        config.choice(key, [False], False)
    # PaddleFormers stores the head as [vocabulary, width]; PaddleNLP 3 does so only if it is tied.
    as_embedding = "paddlenlp_version" not in config.values or (
        config.flag("tie_word_embeddings", False) and config.get("paddlenlp_version", "2") >= "3"
    )
    transposed = ("_proj.weight",) if as_embedding else ("_proj.weight", "lm_head.weight")

    def read(name: str) -> np.ndarray:
        stored = from_paddle(tensors[name])
        return stored.T if name.endswith(transposed) else stored

    return LazyArrays(tensors, read)


def load(config: Config) -> Checkpoint:
    usual = config.size("hidden_size") // config.size("num_attention_heads")
    size = config.values["head_dim"] = config.size("head_dim", usual)
    config.assume(max_position_embeddings=2048, eos_token_id=2)
    activation = ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "silu")]
    rotation = shared_rotation(config)
    variant = Variant(activation, lambda _: rotation, size**-0.5)
    tensors = read_weights(config)
    if paddle_sign(config, tensors):
        tensors = _from_paddle_layout(config, tensors)
    return decoder(config, tensors, variant)
