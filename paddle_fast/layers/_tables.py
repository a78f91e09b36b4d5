"""Describes the embeddings before a stack and the head after it, from layers or bare tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from ..base._tensors import is_tensor
from ..engine import _description
from ..engine._description import Array, Linear, Matrix, Norm, Record
from ._plain import require_plain


class Part(NamedTuple):
    """An embedding, a linear layer or a tensor, at a `path` within the layer that is described."""

    path: str
    value: Any

    @property
    def key(self) -> str:
        return f"{self.path}.weight" if isinstance(self.value, nn.Layer) else self.path

    @property
    def weight(self) -> Tensor:
        return self.value._parameters["weight"] if isinstance(self.value, nn.Layer) else self.value

    @property
    def rows(self) -> int:
        """A table of positions may have an axis of one for the batch, as [1, L, D] or [L, 1, D]."""
        return int(np.prod(self.weight.shape[:-1]))

    @property
    def zero_row(self) -> int | None:
        """An embedding gives zeros for its padding_idx, whatever its weight holds there."""
        index = self.value._padding_idx if isinstance(self.value, nn.Embedding) else None
        return None if index is None else int(index) % self.rows


@dataclass(frozen=True)
class _PositionRows:
    """Makes the core's table. It is no closure, so that equal descriptions compare as equal."""

    offset: int
    zero_row: int | None

    def __call__(self, stored: np.ndarray) -> np.ndarray:
        rows = stored.reshape(-1, stored.shape[-1]).astype(np.float32)
        if self.zero_row is not None:
            rows[self.zero_row] = 0
        return rows[self.offset :]


class Tables:
    """Describes the tables of one model, so that a tensor that serves twice is packed once.

    `probed` says that the caller tries an embedding's own `forward` on some ids.
    """

    def __init__(self, width: int, probed: bool = False) -> None:
        self._width, self._probed = width, probed
        self._matrices: dict[int, Matrix] = {}
        self._lookups: list[object] = []  # the word embeddings

    def _check(self, part: Part, what: str, batch_axis: bool = False) -> None:
        name, value = part
        if not is_tensor(value):
            require_plain(name, value, nn.Embedding, probed=self._probed)
            if getattr(value, "_max_norm", None):
                raise ValueError(f"{name} has a max_norm, which the fused op would not apply")
        elif value.dtype not in (paddle.float32, paddle.float16, paddle.bfloat16):
            raise ValueError(f"{name} is {value.dtype}; it must be float32, float16 or bfloat16")
        shape = list(part.weight.shape)
        if 0 in shape or not (
            len(shape) == 2 or (batch_axis and len(shape) == 3 and 1 in shape[:2])
        ):
            raise ValueError(f"{name} has the shape {shape}; it must be [{what}, {self._width}]")
        if shape[-1] != self._width:
            raise ValueError(
                f"{name} is {shape[-1]} wide; it must be as wide as the stack, {self._width}"
            )

    def _matrix(self, part: Part) -> Matrix:
        self._check(part, "vocabulary")
        matrix = _description.matrix(part.key, self._width, part.rows, transposed=True)
        return self._matrices.setdefault(id(part.weight), matrix)

    def _positions(self, part: Part, offset: int) -> Array:
        self._check(part, "positions", batch_axis=True)
        if offset >= part.rows:
            raise ValueError(
                f"position_offset is {offset}; it must be less than the {part.rows} rows of "
                f"{part.path}"
            )
        return Array((part.key,), (tuple(part.weight.shape),), _PositionRows(offset, part.zero_row))

    def embedding(
        self,
        words: Part,
        scale: float,
        positions: Part | None,
        offset: int = 0,
        norm: Norm | None = None,
    ) -> Record:
        """A token's input is norm(scale * words[token] + positions[offset + step])."""
        table = self._matrix(words)
        self._lookups.append(words.value)
        added = None if positions is None else self._positions(positions, offset)
        return _description.embedding(table, scale, added, words.zero_row, norm)

    def head(self, part: Part) -> Record:
        """An embedding or a tensor [V, D] is a tied head, of which only the weight is read."""
        name, value = part
        # The `forward` of a word embedding is its lookup, but that of any other may project.
        if isinstance(value, nn.Embedding) and not any(value is each for each in self._lookups):
            require_plain(name, value, nn.Embedding)
        if is_tensor(value) or isinstance(value, nn.Embedding):
            return _description.head(Linear(self._matrix(part)))
        require_plain(name, value, nn.Linear)
        inputs, vocabulary = part.weight.shape
        if inputs != self._width:
            raise ValueError(
                f"{name} takes {inputs} features; it must take the stack's width, {self._width}"
            )
        bias = value.bias is not None
        return _description.head(_description.linear(name, inputs, vocabulary, bias, False))
