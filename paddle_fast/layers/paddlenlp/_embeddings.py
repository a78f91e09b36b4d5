"""PaddleNLP's embeddings and vocabulary projection, and the records that describe them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn

from ...base import _checks
from ...engine import _description
from ...engine._description import Matrix, Record
from ...families import _transformer
from .._describe import is_from_paddlenlp, require_plain


def position_encoding_init(n_position: int, d_pos_vec: int, dtype: str = "float32") -> np.ndarray:
    """Returns the sinusoidal table [n_position, d_pos_vec] that PaddleNLP's scripts compute."""
    sizes = _checks.integer("n_position", n_position), _checks.integer("d_pos_vec", d_pos_vec, 1)
    return _transformer.position_table(*sizes, dtype)


class WordEmbedding(nn.Layer):
    def __init__(self, vocabulary: int, width: int, pad_id: int) -> None:
        super().__init__()
        self.emb_dim = width
        spread = nn.initializer.Normal(0.0, width**-0.5)
        self.word_embedding = nn.Embedding(
            vocabulary, width, pad_id, weight_attr=paddle.ParamAttr(initializer=spread)
        )

    def forward(self, word: Tensor) -> Tensor:
        return self.word_embedding(word) * self.emb_dim**0.5


class PositionalEmbedding(nn.Layer):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.emb_dim = width
        table = nn.initializer.Assign(_transformer.position_table(length, width))
        self.pos_encoder = nn.Embedding(
            length, width, weight_attr=paddle.ParamAttr(initializer=table)
        )
        self.pos_encoder.weight.stop_gradient = True

    def forward(self, pos: Tensor) -> Tensor:
        return self.pos_encoder(pos)


@dataclass(frozen=True)
class TiedProjection:
    """The projection of a model with shared weights. It is no layer, so it adds no state keys."""

    embedding: nn.Embedding
    bias = None

    @property
    def weight(self) -> Tensor:
        return self.embedding.weight.T

    def __call__(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.embedding.weight, transpose_y=True)


def require_wrapper(name: str, part: nn.Layer, ours: type, width: int) -> None:
    """Raises unless `part` is an unchanged `ours`, or PaddleNLP's class of the same name."""
    named: list[type[nn.Layer]] = [
        kind for kind in type(part).__mro__ if kind.__name__ == ours.__name__
    ]
    require_plain(name, part, next((k for k in named if is_from_paddlenlp(k.forward)), ours))
    if part.emb_dim != width:
        raise ValueError(f"{name}.emb_dim is {part.emb_dim}; it must be d_model, {width}")


def _rows(name: str, embedding: nn.Embedding, width: int) -> int:
    """Checks an embedding, and returns the number of its entries."""
    require_plain(name, embedding, nn.Embedding)
    if getattr(embedding, "_max_norm", None):
        raise ValueError(f"{name} has a max_norm, which the fused op would not apply")
    rows, found = embedding.weight.shape
    if found != width:
        raise ValueError(f"{name} is {found} wide; it must be as wide as the stack, {width}")
    return rows


def _padding_id(embedding: nn.Embedding) -> int | None:
    index = embedding._padding_idx
    return None if index is None else index % embedding.weight.shape[0]


def word_table(name: str, words: nn.Embedding, width: int) -> Matrix:
    return _description.matrix(f"{name}.weight", width, _rows(name, words, width), transposed=True)


def describe_embedding(
    table: Matrix, words: nn.Embedding, positions_name: str, positions: nn.Embedding
) -> Record:
    """`table` is the `word_table` of `words`, or of an embedding with the same parameter."""
    length = _rows(positions_name, positions, table.inputs)
    if _padding_id(positions) is not None:
        raise ValueError(f"{positions_name} has a padding_idx, which the fused op would not apply")
    return _transformer.embedding(table, f"{positions_name}.weight", length, _padding_id(words))


def describe_head(linear: nn.Linear | TiedProjection, table: Matrix) -> Record:
    """`table` is the word embedding's matrix, which only a tied projection reads."""
    if isinstance(linear, TiedProjection):
        return _description.head(_description.Linear(table))
    require_plain("linear", linear, nn.Linear)
    return _transformer.own_head(table.inputs, linear.weight.shape[1], linear.bias is not None)
