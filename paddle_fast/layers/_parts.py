"""The parts of a user's model that a search reads: a stack, its embeddings and its head."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from ..base._devices import has_gpus, name_of, place_of
from ..base._tensors import has_values, is_tensor
from ..engine._description import Record
from ._describe import describe_layers, describe_norm, describe_stack
from ._plain import require_plain
from ._probes import require_lookup
from ._tables import Part, Tables

_LAYERS = (nn.TransformerDecoderLayer, nn.TransformerEncoderLayer)
_DECODERS = (
    "a paddle.nn.TransformerDecoder or TransformerEncoder, or a list of the layers of one, which "
    "may end with a LayerNorm"
)


class PartNames(NamedTuple):
    """The names of the arguments that brought the parts, which messages use."""

    words: str = "word_embedding"
    positions: str = "positions"
    head: str = "head"
    scale: str = "embedding_scale"


def _describe_list(held: nn.LayerList | nn.Sequential) -> list[Record]:
    container = nn.LayerList if isinstance(held, nn.LayerList) else nn.Sequential
    require_plain("decoder", held, container)
    entries: list[tuple[str, Any]] = list(held._sub_layers.items())
    norm = entries.pop() if entries and isinstance(entries[-1][1], nn.LayerNorm) else None
    if not entries:
        raise ValueError(f"decoder has no layer; it must be {_DECODERS}")
    kind = next((kind for kind in _LAYERS if isinstance(entries[0][1], kind)), _LAYERS[0])
    return describe_layers("decoder", "decoder.", dict(entries), kind, norm)


def _describe_decoder(decoder: nn.Layer) -> list[Record]:
    for kind in (nn.TransformerDecoder, nn.TransformerEncoder):
        if isinstance(decoder, kind):
            return describe_stack(decoder, kind, "decoder.", name="decoder")
    if isinstance(decoder, nn.LayerList | nn.Sequential):
        return _describe_list(decoder)
    raise TypeError(f"decoder is a {type(decoder).__name__}; it must be {_DECODERS}")


class Parts(nn.Layer):
    """Holds the parts under their arguments' names. It is never called, and has no parent."""

    def __init__(
        self,
        names: PartNames,
        decoder: object,
        tables: tuple[object, object, object],
        scale: float,
        offset: int,
        norm: object,
    ) -> None:
        """`tables` are the words, the positions and the head."""
        super().__init__()
        self._names, self._scale, self._offset = names, scale, offset
        self._tried_every_id = False
        if isinstance(decoder, (*_LAYERS, list, tuple)):
            layers = decoder if isinstance(decoder, list | tuple) else [decoder]
            decoder = nn.LayerList()
            for i, layer in enumerate(layers):
                # A stack without a final norm has None in its place.
                if layer is not None or i < len(layers) - 1:
                    decoder.append(self._layer(f"decoder.{i}", layer, _DECODERS))
        self.decoder = self._layer("decoder", decoder, _DECODERS)
        if norm is not None:
            self.embedding_norm = self._layer("embedding_norm", norm, "a paddle.nn.LayerNorm")
        for name, table in zip(names[:3], tables, strict=True):
            if is_tensor(table):
                if not isinstance(table, paddle.base.core.eager.Tensor):
                    raise TypeError(
                        f"{name} is a tensor of a static graph; it must have values, so make the "
                        "generator in eager mode, and not in a forward that is traced"
                    )
                if not table.is_leaf:
                    raise ValueError(
                        f"{name} is computed from a trainable tensor, and would keep its present "
                        "values after training; pass that parameter or its layer. For a view of "
                        f"it, or for values that are to stay, pass {name}.detach()"
                    )
                self._parameters[name] = table  # A buffer is followed as a parameter is.
            elif table is not None or name != names.positions:
                kinds = "Linear or Embedding" if name == names.head else "Embedding"
                self._sub_layers[name] = self._layer(
                    name, table, f"a paddle.nn.{kinds}, or a tensor"
                )

    @staticmethod
    def _layer(name: str, value: object, rule: str) -> nn.Layer:
        if not isinstance(value, nn.Layer):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be {rule}")
        return value

    def _part(self, name: str) -> Part:
        return Part(name, {**self._parameters, **self._sub_layers}[name])

    @property
    def _positions(self) -> Part | None:
        name = self._names.positions
        return self._part(name) if name in self._parameters or name in self._sub_layers else None

    @property
    def _first_weight(self) -> Tensor:
        held = (part._parameters.values() for part in self.decoder.sublayers())
        return next(weight for weights in held for weight in weights if weight is not None)

    @property
    def has_values(self) -> bool:
        return has_values(self._part(self._names.words).weight)

    @property
    def vocabulary(self) -> int:
        head = self._part(self._names.head)
        return head.weight.shape[1] if isinstance(head.value, nn.Linear) else head.rows

    @property
    def max_positions(self) -> int | None:
        return None if self._positions is None else self._positions.rows - self._offset

    def records(self) -> list[Record]:
        stack = _describe_decoder(self.decoder)
        width, words, norm = stack[0][1]["width"], self._part(self._names.words), None
        if "embedding_norm" in self._sub_layers:
            given = self._sub_layers["embedding_norm"]
            norm = describe_norm("embedding_norm", "embedding_norm", given, width)
        tables = Tables(width, probed=True)
        embedding = tables.embedding(words, self._scale, self._positions, self._offset, norm)
        head = tables.head(self._part(self._names.head))
        if self.vocabulary > words.rows:
            raise ValueError(
                f"{self._names.head} has {self.vocabulary} tokens; it must have no more than the "
                f"{words.rows} of {words.path}, which reads each token that is made"
            )
        self._tried_every_id = False
        self.check()
        return [*stack, embedding, head]

    def check(self) -> None:
        """Checks what may change without a sign: an embedding's own `forward`, and the devices."""
        every_id, words = not self._tried_every_id, self._part(self._names.words)
        rule = f"to look ids up and multiply by {self._names.scale}, {self._scale}"
        tried = require_lookup(words, rule, every_id, scale=self._scale)
        if self._positions is not None:
            rule = f"to add position_offset, {self._offset}, to ids and look them up"
            tried &= require_lookup(self._positions, rule, every_id, offset=self._offset)
        self._tried_every_id |= tried
        if has_gpus() and self.has_values:
            for name, tensor in self._parameters.items():
                here, there = (name_of(place_of(t)) for t in (tensor, self._first_weight))
                if here != there:
                    raise ValueError(f"{name} is on {here}; it must be on the decoder's, {there}")
