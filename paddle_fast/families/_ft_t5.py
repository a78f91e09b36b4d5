"""T5 in FasterTransformer's layout."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..base import _checks
from ..base._config import Config
from ..base._dtypes import DTYPES
from ..engine import _description as d
from ..engine._split import WHOLE, Split
from ..formats._checkpoint import Checkpoint
from ..formats._ft_files import SETTINGS, Files, Section, stored_dtype
from ..formats._ft_layout import Part, PartArrays, Stack
from ..formats._generation_config import read_settings
from ..text._auto_tokenizer import read_folder_tokenizer
from ..weights._sharding import complete_share
from . import _family, _t5

# This maps FasterTransformer's names to an activation, and whether it is gated.
ACTIVATIONS = {
    name: (activation, gated)
    for activation, gated, names in [
        ("relu", False, "relu Relu"),
        ("gelu_tanh", False, "gelu Gelu"),
        ("silu", False, "silu Silu"),
        ("relu", True, "gated-relu reglu ReGLU"),
        ("gelu_tanh", True, "gated-gelu geglu GeGLU"),
        ("silu", True, "gated-silu SiGLU"),
    ]
    for name in names.split()
}

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_BUCKETS = "relative_attention_num_buckets_or_max_pos_seq_len"


def _activation(config: Config, structure: Config) -> tuple[str, bool]:
    kind = config.choice("feed_forward_proj", ACTIVATIONS, "gelu")
    activation, named_gated = ACTIVATIONS[kind]
    gated = structure.flag("use_gated_activation", named_gated)
    if gated != named_gated and "feed_forward_proj" in config.values:
        raise ValueError(
            f"{structure.name('use_gated_activation')} is {gated}, but feed_forward_proj is "
            f"{kind!r}; they must agree"
        )
    # A conversion from Hugging Face says which GELU the model was trained with.
    if config.get("dense_act_fn", None):
        activation = _family.activation(config, "dense_act_fn", activation)
    return activation, gated


def _stack(side: str, config: Config, structure: Config, memory_width: int) -> Stack:
    layers, head_size, buckets = map(config.size, ("num_layers", "d_kv", _BUCKETS))
    with_bias = structure.flag("t5_with_bias")
    # Megatron's converter writes 0 for relative.
    absolute = structure.get("position_embedding_type", "relative") not in ("relative", 0)
    reach = config.size("relative_attention_max_distance", 128)
    if not absolute:
        _t5.check_buckets(config.name(_BUCKETS), buckets, reach)
    activation, gated = _activation(config, structure)
    key = f"moe_layers_in_{side}"
    listed = structure.get(key) if structure.flag("t5_with_moe") else []
    expert_layers = _checks.token_ids(structure.name(key), listed, layers)
    if expert_layers and gated:
        raise ValueError(f"{structure.name(key)} lists layers, but experts cannot be gated")
    experts = config.size("num_experts") if expert_layers else 0
    for key in {"moe_k", "q_scaling"} & config.values.keys():
        raise ValueError(f"{config.name(key)} would have no effect; move it to [structure]")
    if experts > 1 and "moe_k" not in structure.values:
        raise ValueError(
            f"{structure.name('moe_k')} is missing, and no file shows how many experts each token "
            "was trained with; add it, as in moe_k = 1"
        )
    moe_k = structure.get("moe_k", 1) if experts else 1
    adapter_inner = config.get("adapter_inter_size", 0)
    return Stack(
        side=side,
        layers=layers,
        width=config.size("d_model"),
        vocabulary=config.size("vocab_size"),
        heads=config.size("num_heads"),
        head_size=head_size,
        inner=config.size("d_ff"),
        memory_width=memory_width,
        buckets=buckets,
        absolute=absolute,
        with_bias=with_bias,
        gated=gated,
        experts=experts,
        expert_layers=frozenset(expert_layers),
        adapter_inner=_checks.integer(config.name("adapter_inter_size"), adapter_inner),
        activation=activation,
        max_distance=reach,
        q_scaling=structure.positive("q_scaling", 1 if with_bias else head_size**-0.5),
        chosen_experts=_checks.integer(structure.name("moe_k"), moe_k, 1, experts or 1),
        adapter_position=config.choice("adapter_norm_position", ["pre", "post"], "pre"),
        tied=_t5.scales_logits(config),
        epsilon=config.real("layer_norm_epsilon", 1e-6),
    )


def describe(s: Stack, parts: Iterable[Part], split: Split = WHOLE) -> list[d.Record]:
    """Makes a stack's records from the rank's own parts, under the names of `PartArrays`."""
    heads = len(split.heads(s.heads))
    by_role = {(part.role, part.layer): part for part in parts}

    def vector(role: str, layer: int | None, expert: str = "") -> d.Array | None:
        part = by_role.get((role, layer))
        return d.vector(part.name + expert, *part.shape) if part else None

    def linear(role: str, layer: int, expert: str = "") -> d.Linear:
        part = by_role[role, layer]
        weight = d.matrix(part.name + expert, part.shape[0], part.shape[1])
        return d.Linear(weight, vector(f"{role}.bias", layer, expert))

    def table(role: str) -> d.Matrix:
        return d.matrix(by_role[role, None].name, s.width, s.vocabulary, transposed=True)

    def norm(role: str, layer: int | None) -> d.Norm:
        bias = vector(f"{role}.bias", layer)
        return d.Norm("layer" if bias else "rms", s.epsilon, vector(role, layer), bias)

    def adapter(role: str, layer: int) -> d.Adapter | None:
        if not s.adapter_inner:
            return None
        up, down = linear(f"{role}.wi", layer), linear(f"{role}.wo", layer)
        return d.Adapter(up, down, norm(f"{role}.norm", layer), s.adapter_position)

    def attention(
        kind: str, i: int, roles: list[str], **extra: d.Adapter | d.Array | None
    ) -> d.Record:
        scale, before = 1 / (math.sqrt(s.head_size) * s.q_scaling), norm(f"{kind}_norm", i)
        linears = [linear(role, i) for role in roles]
        return d.attention(kind, heads, s.head_size, scale, linears, norm_before=before, **extra)

    def feed_forward(i: int) -> d.Record:
        before = norm("ffn_norm", i)
        if i in s.expert_layers:
            ups, downs = ([linear(r, i, f"/{e}") for e in range(s.experts)] for r in ("wi", "wo"))
            router = linear("router", i)
            return d.experts(s.activation, router, s.chosen_experts, ups, downs, norm_before=before)
        up, down, gate = linear("wi", i), linear("wo", i), linear("wi2", i) if s.gated else None
        after = adapter("ffn_adapter", i)
        return d.feed_forward(s.activation, up, down, gate, norm_before=before, adapter=after)

    def by_distance(stored: np.ndarray) -> np.ndarray:
        return stored[:, _t5.buckets_by_distance(s.buckets, s.max_distance, s.side == "encoder")]

    decoder, stored = s.side == "decoder", by_role["positions", None]
    positions = d.Array((stored.name,), (stored.shape,), None if s.absolute else by_distance)
    records = [
        d.stack(s.width, norm("final_norm", None), s.memory_width if decoder else None),
        d.embedding(table("embedding"), positions=positions if s.absolute else None),
    ]
    for i in split.layers(s.layers):
        roles, bias = ["qkv", "o"] if decoder else [*"qkvo"], None if s.absolute else positions
        after = adapter("attention_adapter", i)
        records.append(attention("self", i, roles, distance_bias=bias, adapter=after))
        if decoder:
            records.append(attention("cross", i, [f"cross_{role}" for role in "qkvo"]))
        records.append(feed_forward(i))
    if decoder:
        scale = s.width**-0.5 if s.tied and not s.with_bias else 1.0
        records.append(d.head(d.Linear(table("head"), vector("head.bias", None)), scale))
    return complete_share(records, split)


def load(folder: Path) -> Checkpoint:
    names = ("encoder", "decoder", "structure")
    encoder, decoder, structure = (Section(folder / SETTINGS, name) for name in names)
    width = encoder.size("d_model")
    declared = DTYPES[_DTYPES[encoder.choice("weight_data_type", _DTYPES, "fp32")]]
    deepspeed = any(folder.glob("*_layernorm.weight.bin"))
    files = Files(folder, stored_dtype(folder, declared, width), deepspeed)
    records, parts = [], []
    for side, config in [("encoder", encoder), ("decoder", decoder)]:
        stack = _stack(side, config, structure, width)
        own = files.parts(stack)
        records += describe(stack, own)
        parts += own
    files.check_names(parts)
    files.check_sizes(parts)
    tensors, prefixes = PartArrays(parts, files.read), _t5.task_prefixes(decoder)
    # The converter also copied transformers' defaults, such as a length of 20, which must not act.
    decoder.values = {
        "pad_token_id": decoder.get("pad_token_id", None),
        **{key: decoder.get(key) for key in ("decoder_start_token_id", "eos_token_id")},
    }
    limit = stack.buckets if stack.absolute else None
    architecture = _family.Architecture(records, tensors, limit, prefixes)
    settings, tokenizer = read_settings(decoder), read_folder_tokenizer(decoder)
    return _family.checkpoint(architecture, tensors, decoder, settings, tokenizer)
