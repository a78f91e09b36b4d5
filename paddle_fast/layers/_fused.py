"""What every layer that calls an op shares: its weights, and its way into a static graph."""

from __future__ import annotations

import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle
from paddle import nn

from ..base._devices import as_current, has_gpus, is_cpu, place_of
from ..base._tracing import untranslated
from ..base._wrapping import before
from ..engine import _library
from ..engine._calls import Tensor
from ..engine._description import Record
from ._weights import LayerWeights

_F = TypeVar("_F", bound=Callable[..., Any])

# The layers whose packed copies a graph holds.
_traced: set[weakref.ref[FusedLayer]] = set()


@untranslated
def _update_copies(graph: Any, *_: Any, **__: Any) -> None:
    """Comes before a graph of `to_static` runs, since that runs no Python of ours."""
    held = set(map(id, graph._params))
    for reference in list(_traced):
        layer = reference()
        if layer is not None and "_weights" in vars(layer) and layer._weights.packed_among(held):
            layer._model()


@functools.cache
def _observe_graphs() -> None:
    for name in ("partial_program", "pir_partial_program"):
        if module := sys.modules.get(f"paddle.jit.dy2static.{name}"):
            before(module.PartialProgramLayer, "__call__", _update_copies)


def fused_call(method: _F) -> _F:
    """For a method that calls the ops: `untranslated`, and run on the layer's own device."""

    @functools.wraps(method)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (has_gpus() and paddle.in_dynamic_mode()) or is_cpu(place := self._place()):
            return method(self, *arguments, **keywords)
        with as_current(place):
            return method(self, *arguments, **keywords)

    return untranslated(cast(_F, wrapper))


class FusedLayer(nn.Layer):
    """A subclass gives `_records`, and calls `_start` once the parts that they describe exist."""

    def _records(self) -> list[Record]:
        raise NotImplementedError

    def _root(self) -> nn.Layer:
        """The layer where the records' names start."""
        return self

    def _start(self, weights: LayerWeights, library: str | os.PathLike[str] | None) -> None:
        weights.follow(self._root(), self._records)
        _library.load_ops_preferring(library)
        self._weights = weights

    def _place(self) -> Any:
        self._weights.follow(self._root(), self._records)
        return place_of(self._weights.parameters(())[0])

    def _model(self, may_wait: bool = True) -> tuple[str, list[Tensor]]:
        """An op's description and weights, as they are now. `may_wait` is `Watch.look`'s."""
        self._weights.follow(self._root(), self._records)
        if self._weights.watched:
            # An error would keep those functions from ever removing their hooks.
            warnings.warn(
                f"the parts of {type(self).__name__} run as one op, so paddle.summary and "
                "paddle.flops do not see them",
                stacklevel=2,
            )
        return self._model_as_described(may_wait)

    def _model_as_described(self, may_wait: bool = True) -> tuple[str, list[Tensor]]:
        if not (self._weights.in_place or paddle.in_dynamic_mode()):
            _observe_graphs()
            _traced.add(weakref.ref(self, _traced.discard))
        return self._weights.description, self._weights.tensors(may_wait)

    def refresh(self) -> None:
        """Makes the op's copies of the weights again, if it has any, after an unreported write."""
        self._weights.forget()
        if self._weights.in_graph:
            self._model()

    def _graph_weights(self) -> list[Tensor]:
        return self._model()[1]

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
            for number, tensor in enumerate(self._graph_weights()):
                state[f"{structured_name_prefix}op_weight_{number}"] = tensor
        if destination is not None:
            destination.update(state)
        return state
