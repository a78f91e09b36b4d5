"""Hands a layer's parameters to the ops, and never hands over stale ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from .._tensors import place_of, to_array, to_tensor
from ..models._description import Record, serialise
from ..models._packing import pack
from ..ops._calls import Tensor, fingerprint


def _find(root: paddle.nn.Layer, path: list[str]) -> Tensor:
    """Through the layers' own tables: attribute lookup would cost a decoding step a millisecond."""
    for key in path[:-1]:
        root = root._sub_layers[key]
    return root._parameters[path[-1]]


class _Arrays(Mapping[str, np.ndarray]):
    """Copies a parameter only when it is asked for."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters

    def __getitem__(self, name: str) -> np.ndarray:
        return to_array(self._parameters[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)


class LayerWeights:
    """The description of a layer's arithmetic, and the tensors that it numbers.

    Without a `precision`, the ops read the parameters in place. With one, they read packed copies,
    which are made again when a sample of the parameters changes. Paddle offers no better signal: a
    parent's `set_state_dict` and an optimiser's step both leave `inplace_version` alone.
    """

    def __init__(self, records: list[Record], precision: str | None) -> None:
        self.description, self._weights = serialise(records, join_qkv=precision is not None)
        self._precision = precision
        self._paths = {name: name.split(".") for w in self._weights for name in w.names}
        self._packed: tuple[Any, list[Tensor]] = (None, [])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_packed": (None, [])}

    def refresh(self) -> None:
        self._packed = (None, [])

    def tensors(self, root: paddle.nn.Layer) -> list[Tensor]:
        """`root` is the layer that the records' names start from."""
        if self._precision is None:
            return [_find(root, self._paths[weight.names[0]]) for weight in self._weights]
        parameters = {name: _find(root, path) for name, path in self._paths.items()}
        live = list(parameters.values())
        # One tuple, replaced whole, so that threads see a signature with its own tensors.
        signature, packed = self._packed
        current = (str(live[0].place), fingerprint(live))
        if current != signature:
            place = place_of(live[0])
            arrays = pack(self._weights, _Arrays(parameters), self._precision)
            packed = [to_tensor(array, place) for array in arrays]
            self._packed = (current, packed)
        return packed
