"""The tensors of one stack of FasterTransformer's T5: their roles, shapes and file names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..base._lazy import LazyArrays
from ..engine._split import Split

_FFN = ["ffn_norm", "wi", "wi2", "wo", "final_norm"]
_CROSS = ["cross_norm", "cross_q", "cross_k", "cross_v", "cross_o"]
_ADAPTERS = [
    f"{place}_adapter.{role}"
    for place in ("attention", "ffn")
    for role in ("wi", "wo", "norm", "norm.bias")
]


def _roles(biased: list[str], tables: list[str], extra: list[str]) -> list[str]:
    return [*biased, *tables, *(f"{role}.bias" for role in biased), *extra, "router", *_ADAPTERS]


# These are the roles of the entries in the `.w` list of FasterTransformer's weight classes.
ROLES = {
    "encoder": _roles(["self_norm", *"qkvo", *_FFN], ["positions", "embedding"], []),
    "decoder": _roles(
        ["self_norm", "qkv", "o", *_CROSS, *_FFN], ["embedding", "head", "positions"], ["head.bias"]
    ),
}

EXPERTS = "mlp.deepspeed_moe"


@dataclass(frozen=True)
class Stack:
    """The settings of an encoder or a decoder."""

    side: str  # encoder or decoder
    layers: int
    width: int
    vocabulary: int
    heads: int
    head_size: int
    inner: int
    memory_width: int
    buckets: int  # With absolute positions, this is the length of their table.
    absolute: bool
    with_bias: bool
    gated: bool
    experts: int
    expert_layers: frozenset[int]
    adapter_inner: int
    # The settings below affect no tensor's name or shape.
    activation: str = "relu"
    max_distance: int = 128
    q_scaling: float = 1.0
    chosen_experts: int = 1
    adapter_position: str = "pre"
    tied: bool = True
    epsilon: float = 1e-6


@dataclass(frozen=True)
class Part:
    """A tensor, which is a range of a `.w` entry in memory and a file per tensor rank on disk."""

    role: str
    layer: int | None
    name: str  # without the rank and ".bin"
    shape: tuple[int, ...]
    # The flat tensor has this many equal runs, and each rank holds a share of every run.
    # A tensor that is not split has None.
    runs: int | None = None
    experts: int = 0  # If not 0, there are this many tensors of that shape, end to end.

    @property
    def size(self) -> int:
        return max(self.experts, 1) * math.prod(self.shape)


def _norm(s: Stack, role: str, layer: int | None, at: str, biased: bool) -> Iterator[Part]:
    yield Part(role, layer, f"{at}.weight", (s.width,))
    if biased:
        yield Part(f"{role}.bias", layer, f"{at}.bias", (s.width,))


def _layer(s: Stack, i: int, deepspeed: bool) -> Iterator[Part]:
    block, layers = f"{s.side}.block.{i}", f"{s.side}.layers.{i}"
    attended, decoder = s.heads * s.head_size, s.side == "decoder"

    def at(standard: str, other: str) -> str:
        return f"{layers}.{other}" if deepspeed else f"{block}.layer.{standard}"

    def widen(
        role: str, name: str, inputs: int, outputs: int, fused: int = 1, experts: int = 0
    ) -> Iterator[Part]:
        yield Part(role, i, f"{name}.weight", (inputs, fused * outputs), fused * inputs, experts)
        if s.with_bias:
            yield Part(f"{role}.bias", i, f"{name}.bias", (fused * outputs,), fused, experts)

    def narrow(role: str, name: str, inputs: int, experts: int = 0) -> Iterator[Part]:
        yield Part(role, i, f"{name}.weight", (inputs, s.width), 1, experts)
        if s.with_bias:
            yield Part(f"{role}.bias", i, f"{name}.bias", (s.width,), None, experts)

    norms = ["input", "post_attention", "post_inter_attention"]
    for n, role in enumerate(["self_norm", *["cross_norm"] * decoder, "ffn_norm"]):
        yield from _norm(s, role, i, at(f"{n}.layer_norm", f"{norms[n]}_layernorm"), s.with_bias)

    words = {"q": "query", "k": "key", "v": "value", "qkv": "query_key_value"}
    for role in ["qkv"] if decoder else "qkv":
        name = at(f"0.SelfAttention.{role}", f"attention.{words[role]}")
        yield from widen(role, name, s.width, attended, fused=len(role))
    yield from narrow("o", at("0.SelfAttention.o", "attention.dense"), attended)
    if decoder:
        for role, inputs in [("q", s.width), ("k", s.memory_width), ("v", s.memory_width)]:
            name = at(f"1.EncDecAttention.{role}", f"inter_attention.{words[role]}")
            yield from widen(f"cross_{role}", name, inputs, attended)
        yield from narrow("cross_o", at("1.EncDecAttention.o", "inter_attention.dense"), attended)

    # Experts have only DeepSpeed's names; gates and adapters only the standard ones.
    dense = f"{1 + decoder}.DenseReluDense"
    if i in s.expert_layers:
        name = f"{layers}.{EXPERTS}.experts.deepspeed_experts"
        yield Part("router", i, f"{layers}.{EXPERTS}.gate.wg.weight", (s.width, s.experts))
        yield from widen("wi", f"{name}.dense_h_to_4h", s.width, s.inner, experts=s.experts)
        yield from narrow("wo", f"{name}.dense_4h_to_h", s.inner, s.experts)
    else:
        yield from widen("wi", at(f"{dense}.wi", "mlp.dense_h_to_4h"), s.width, s.inner)
        yield from narrow("wo", at(f"{dense}.wo", "mlp.dense_4h_to_h"), s.inner)
    if s.gated:
        yield from widen("wi2", f"{block}.layer.{dense}.wi2", s.width, s.inner)

    for role in ["attention_adapter", "ffn_adapter"] if s.adapter_inner else []:
        name, up = f"{block}.after_{role}", (s.width, s.adapter_inner)
        yield Part(f"{role}.wi", i, f"{name}.DenseSiluDense.wi.weight", up, s.width)
        yield Part(f"{role}.wo", i, f"{name}.DenseSiluDense.wo.weight", up[::-1], 1)
        yield from _norm(s, f"{role}.norm", i, f"{name}.layer_norm", biased=True)


def list_parts(s: Stack, deepspeed: bool = False) -> list[Part]:
    """Lists the tensors in layer order. `deepspeed` picks Megatron-DeepSpeed's file names."""
    final = f"{s.side}.final_layernorm" if deepspeed else f"{s.side}.final_layer_norm"
    parts = list(_norm(s, "final_norm", None, final, s.with_bias))
    for i in range(s.layers):
        parts += _layer(s, i, deepspeed)
    table, words = (s.vocabulary, s.width), "word_embeddings.weight"
    parts.append(Part("embedding", None, words if deepspeed else "shared.weight_T", table))
    if s.absolute:
        name = "position_embeddings.weight" if deepspeed else "shared.ape"
        parts.append(Part("positions", None, name, (s.buckets, s.width)))
    else:
        name = f"{s.side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        parts.append(Part("positions", None, name, (s.heads, s.buckets), 1))
    if s.side == "decoder":
        parts.append(Part("head", None, words if deepspeed else "lm_head.weight", table))
        if s.with_bias:
            parts.append(Part("head.bias", None, "shared.bias", (s.vocabulary,)))
    return parts


def own_parts(s: Stack, parts: Iterable[Part], split: Split) -> dict[Part, Part]:
    """Maps each part that the rank needs to its share of that part. All shares must be equal."""
    layers, kept = split.layers(s.layers), {}
    for part in parts:
        if part.layer is not None and part.layer not in layers:
            continue
        shape = list(part.shape)
        if part.runs:
            if (run := math.prod(shape) // part.runs) % split.tensor:
                raise ValueError(
                    f"tensor_para_size is {split.tensor}; it must divide the heads and the inner "
                    f"sizes, but {part.name} has {run} values to share at a time"
                )
            shape[0 if part.runs == 1 and shape[0] > 1 else -1] //= split.tensor
        kept[part] = replace(part, shape=tuple(shape))
    return kept


def own_values(part: Part, values: np.ndarray, split: Split) -> np.ndarray:
    """Cuts the rank's share out of a whole part's values, and flattens it."""
    if not part.runs:
        return values.ravel()
    shares = values.reshape(max(part.experts, 1) * part.runs, split.tensor, -1)
    return shares[:, split.rank % split.tensor].ravel()


class PartArrays(LazyArrays):
    """Looks up a part by name, or an expert by "name/number". `read` gets the part and number."""

    def __init__(self, parts: Iterable[Part], read: Callable[[Part, int], np.ndarray]) -> None:
        self.places = places = {
            f"{part.name}/{expert}" if part.experts else part.name: (part, expert)
            for part in parts
            for expert in range(max(part.experts, 1))
        }
        super().__init__(places, lambda name: read(*places[name]).reshape(places[name][0].shape))
