"""paddle.nn.Transformer's stacks and PaddleNLP's model around them, by their state keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..engine import _description as d
from ._spelling import Spelling

SOURCE_EMBEDDING = "src_word_embedding.word_embedding.weight"
TARGET_EMBEDDING = "trg_word_embedding.word_embedding.weight"
SOURCE_POSITIONS = "src_pos_embedding.pos_encoder.weight"
TARGET_POSITIONS = "trg_pos_embedding.pos_encoder.weight"
# PaddleNLP's scripts add these to a checkpoint. They match no parameter.
SCRIPT_POSITIONS = ("encoder.pos_encoder.weight", "decoder.pos_encoder.weight")
_AS_PADDLE = Spelling()


@dataclass(frozen=True)
class LayerSettings:
    """The settings of a layer that its state keys do not show."""

    width: int
    heads: int
    inner: int
    activation: str = "relu"
    normalize_before: bool = True
    cross_heads: int | None = None  # None in an encoder
    memory_width: int | None = None
    epsilons: tuple[float, ...] = (1e-5, 1e-5, 1e-5)  # of norm1, norm2 and norm3
    absent: frozenset[str] = frozenset()  # biases and gains, by their key within the layer
    joined_qkv: bool = False  # self_attn.q_proj holds Q, K and V side by side


def layer_norm(
    name: str,
    width: int,
    epsilon: float,
    gain: bool = True,
    bias: bool = True,
    weights: Spelling = _AS_PADDLE,
) -> d.Norm:
    return d.Norm(
        "layer",
        epsilon,
        weights.vector(f"{name}.weight", width) if gain else None,
        weights.vector(f"{name}.bias", width) if bias else None,
    )


def layer(at: str, s: LayerSettings, weights: Spelling = _AS_PADDLE) -> list[d.Record]:
    """Describes an encoder or decoder layer whose state keys start with `at`."""

    def linear(name: str, inputs: int, outputs: int) -> d.Linear:
        return weights.linear(at + name, inputs, outputs, f"{name}.bias" not in s.absent)

    def norm(number: int) -> dict[str, d.Norm]:
        name = f"norm{number}"
        gain, bias = (f"{name}.{part}" not in s.absent for part in ("weight", "bias"))
        made = layer_norm(f"{at}{name}", s.width, s.epsilons[number - 1], gain, bias, weights)
        return {"norm_before" if s.normalize_before else "norm_after": made}

    def attention(kind: str, heads: int, source_width: int, number: int) -> d.Record:
        if kind == "self" and s.joined_qkv:
            projections = [linear("self_attn.q_proj", s.width, 3 * s.width)]
        elif f"{at}{kind}_attn.qkv_proj.weight" in weights:
            parts = dict.fromkeys("qkv", s.width)
            projections = weights.fused(f"{at}{kind}_attn.qkv_proj", s.width, parts, True, heads)
        else:
            widths = {"q": s.width, "k": source_width, "v": source_width}
            projections = [linear(f"{kind}_attn.{p}_proj", n, s.width) for p, n in widths.items()]
        projections.append(linear(f"{kind}_attn.out_proj", s.width, s.width))
        size = s.width // heads
        return d.attention(kind, heads, size, size**-0.5, projections, **norm(number))

    records = [attention("self", s.heads, s.width, 1)]
    if s.cross_heads is not None:
        records.append(attention("cross", s.cross_heads, s.memory_width or s.width, 2))
    up, down = linear("linear1", s.width, s.inner), linear("linear2", s.inner, s.width)
    return [*records, d.feed_forward(s.activation, up, down, None, **norm(len(records) + 1))]


def named_stack(layers: Mapping[str, LayerSettings], final_norm: d.Norm | None) -> list[d.Record]:
    """Describes a stack whose layers are given by the start of their state keys."""
    first = next(iter(layers.values()))
    sublayers = (record for at, settings in layers.items() for record in layer(at, settings))
    return [d.stack(first.width, final_norm, first.memory_width), *sublayers]


def stack(
    prefix: str, layers: Sequence[LayerSettings], final_norm: d.Norm | None
) -> list[d.Record]:
    """Describes a TransformerEncoder or TransformerDecoder whose state keys start with `prefix`."""
    return named_stack({f"{prefix}layers.{i}.": each for i, each in enumerate(layers)}, final_norm)


def position_table(length: int, width: int, dtype: str = "float32") -> np.ndarray:
    """Each row has all the sines, then all the cosines, then a zero if the width is odd."""
    half = width // 2
    angles = np.arange(length)[:, None] * 10000.0 ** -(np.arange(half) / max(half - 1, 1))
    parts = [np.sin(angles), np.cos(angles), np.zeros((length, width % 2))]
    return np.concatenate(parts, axis=1).astype(dtype)


def fitted_positions(stored: np.ndarray | None, length: int, width: int) -> np.ndarray:
    """Returns a table of `length` rows. PaddleNLP never trains it, so it can be computed again."""
    if stored is None:
        return position_table(length, width)
    if stored.shape[1:] != (width,) or len(stored) == length:
        return stored
    # bfloat16 rounds by up to 1/512.
    if not np.allclose(stored.astype(np.float32), position_table(len(stored), width), atol=0.01):
        raise ValueError(
            f"the checkpoint has a position table of its own, with {len(stored)} rows, but "
            f"max_length gives the model {length}; they must be as many"
        )
    return position_table(length, width)


def translation_model(
    encoder: list[d.Record],
    decoder: list[d.Record],
    vocabularies: tuple[int, int],
    positions: int,
    weight_sharing: bool,
    pad_id: int,
) -> list[d.Record]:
    """Puts the two stacks between PaddleNLP's embeddings and its vocabulary projection."""
    width = decoder[0][1]["width"]
    source, target = vocabularies
    table = d.matrix(TARGET_EMBEDDING, width, target, transposed=True)
    source_table = table if weight_sharing else d.matrix(SOURCE_EMBEDDING, width, source, True)
    head = d.Linear(table) if weight_sharing else d.linear("linear", width, target, False, False)

    def embedding(words: d.Matrix, name: str) -> d.Record:
        return d.embedding(words, width**0.5, d.Array((name,), ((positions, width),)), pad_id)

    return [
        *encoder,
        embedding(source_table, SOURCE_POSITIONS),
        *decoder,
        embedding(table, TARGET_POSITIONS),
        d.head(head),
    ]
