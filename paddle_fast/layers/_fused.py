"""What every layer that calls an op shares: its weights, and its way into a static graph."""

from __future__ import annotations

import os
from typing import Any

import paddle
from paddle import nn

from ..models._description import Record
from ..ops import _library
from ..ops._calls import Tensor
from ..ops._tracing import untranslated
from ._weights import LayerWeights


class FusedLayer(nn.Layer):
    """A subclass gives `_records`, and calls `_start` once the parts that they describe exist."""

    def _records(self) -> list[Record]:
        raise NotImplementedError

    def _root(self) -> nn.Layer:
        """The layer where the records' names start."""
        return self

    def _start(self, weights: LayerWeights, library: str | os.PathLike[str] | None) -> None:
        weights.follow(self._root(), self._records)
        _library.register(library)
        self._weights = weights

    def _model(self) -> tuple[str, list[Tensor]]:
        """An op's description and weights, as they are now."""
        self._weights.follow(self._root(), self._records)
        return self._weights.description, self._weights.tensors()

    def refresh(self) -> None:
        """Makes the op's copies of the weights again, if it has any.

        Needed after editing single elements in place, and after changing weights beneath a parent
        that runs as a full static graph. Every other change is noticed.
        """
        self._weights.forget()
        if self._weights.in_graph:
            self._model()

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        """`paddle.jit.save` looks a graph's tensors up here, among the non-persistable buffers."""
        arguments = include_sublayers, structured_name_prefix, include_non_persistable_buffer
        state = super()._state_dict_impl(destination, *arguments, *rest, **keywords)
        if include_non_persistable_buffer and self._weights.in_graph:
            for number, tensor in enumerate(self._model()[1]):
                state[f"{structured_name_prefix}op_weight_{number}"] = tensor
        if destination is not None:
            destination.update(state)
        return state

    def _catch_up(self) -> None:
        """Comes before `forward`, which may be a graph and then runs no Python of ours."""
        if self._weights.in_graph and paddle.in_dynamic_mode():
            _update(self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._catch_up()
        return super().__call__(*arguments, **keywords)


@untranslated
def _update(layer: FusedLayer) -> None:
    if not layer._weights.in_place:
        layer._model()
