"""PaddleNLP's embeddings and vocabulary projection."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor, nn

from ...base import _checks
from ...families import _transformer
from .._plain import is_from_paddlenlp, require_plain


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


def projecting_layer(linear: nn.Linear | TiedProjection) -> nn.Linear | nn.Embedding:
    return linear.embedding if isinstance(linear, TiedProjection) else linear


def require_wrapper(name: str, part: nn.Layer, ours: type, width: int) -> None:
    """Raises unless `part` is an unchanged `ours`, or PaddleNLP's class of the same name."""
    named: list[type[nn.Layer]] = [
        kind for kind in type(part).__mro__ if kind.__name__ == ours.__name__
    ]
    require_plain(name, part, next((k for k in named if is_from_paddlenlp(k.forward)), ours))
    if part.emb_dim != width:
        raise ValueError(f"{name}.emb_dim is {part.emb_dim}; it must be d_model, {width}")
