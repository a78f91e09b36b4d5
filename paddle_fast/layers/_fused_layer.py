"""The base class of the layers that call an op: their weights, device and static graphs."""

from __future__ import annotations

import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle
from paddle import Tensor, nn

from ..base._devices import Place, as_current, has_gpus, is_cpu
from ..base._tracing import untranslated
from ..base._wrapping import before
from ..engine import _library
from ..engine._description import Record
from ..weights._layer_weights import LayerWeights
from ._plain import has_summary_hooks

_F = TypeVar("_F", bound=Callable[..., Any])

# A graph of `to_static` holds the packed copies of these layers.
_traced: set[weakref.ref[FusedLayer]] = set()


@untranslated
def _update_copies(graph: Any, *_: object, **__: object) -> None:
    """Updates the copies before a graph of `to_static` runs, since the graph calls no `forward`."""
    # The graph keeps its weights, so they follow the parameters even after `restore`.
    if "_fused_weights" not in vars(graph):
        held = set(map(id, graph._params))
        layers = ((reference, reference()) for reference in list(_traced))
        found = ((reference, getattr(layer, "_weights", None)) for reference, layer in layers)
        graph._fused_weights = [(r, own) for r, own in found if own and own.has_copy_among(held)]
    for reference, weights in graph._fused_weights:
        if getattr(layer := reference(), "_weights", None) is weights:
            layer._model()
        else:
            weights.tensors()


@functools.cache
def _observe_graphs() -> None:
    for name in ("partial_program", "pir_partial_program"):
        if module := sys.modules.get(f"paddle.jit.dy2static.{name}"):
            before(module.PartialProgramLayer, "__call__", _update_copies)


def fused_call(method: _F) -> _F:
    """Decorates a method that calls an op: it is `untranslated`, and runs on the layer's device."""

    @functools.wraps(method)
    def wrapper(self: FusedLayer, *arguments: object, **keywords: object) -> object:
        if not (has_gpus() and paddle.in_dynamic_mode()) or is_cpu(place := self._place()):
            return method(self, *arguments, **keywords)
        with as_current(place):
            return method(self, *arguments, **keywords)

    return untranslated(cast(_F, wrapper))


class FusedLayer(nn.Layer):
    """A subclass describes its parts in `_records`, and calls `_bind_weights` once they exist."""

    def _records(self) -> list[Record]:
        raise NotImplementedError

    def _root(self) -> nn.Layer:
        """Returns the layer in which the names of the records' tensors are looked up."""
        return self

    def _bind_weights(self, weights: LayerWeights, library: str | os.PathLike[str] | None) -> None:
        weights.sync(self._root(), self._records)
        _library.load_ops_preferring(library)
        self._weights = weights

    def _place(self) -> Place:
        return self._weights.place(self._root(), self._records)

    def _sync_weights(self) -> None:
        self._weights.sync(self._root(), self._records)

    def _is_summarised(self) -> bool:
        return self._weights.cached("summarised", lambda: has_summary_hooks(self._root()))

    def _model(self, may_wait: bool = True) -> tuple[str, list[Tensor]]:
        """Returns the op's current description and weights. See `WriteTracker` for `may_wait`."""
        self._sync_weights()
        if self._is_summarised():
            # This is only a warning, since after an error paddle.summary never removes its hooks.
            warnings.warn(
                f"the parts of {type(self).__name__} run as one op, so paddle.summary and "
                "paddle.flops do not see them",
                stacklevel=2,
            )
        return self._synced_model(may_wait)

    def _synced_model(self, may_wait: bool = True) -> tuple[str, list[Tensor]]:
        """This is `_model` for a caller that has just called `_sync_weights`."""
        if not (self._weights.in_place or paddle.in_dynamic_mode()):
            _observe_graphs()
            _traced.add(weakref.ref(self, _traced.discard))
        return self._weights.description, self._weights.tensors(may_wait)

    def refresh(self) -> None:
        """Makes the op's copies of the weights again, if it has any, after an unreported write."""
        self._weights.invalidate()
        if self._weights.in_graph:
            self._model()

    def _graph_weights(self) -> list[Tensor]:
        return self._model()[1]

    def _state_dict_impl(
        self,
        destination: dict[str, Tensor] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        *rest: Any,
        **keywords: Any,
    ) -> dict[str, Tensor]:
        """Lists the op's weights as non-persistable buffers, so `paddle.jit.save` finds them."""
        arguments = include_sublayers, structured_name_prefix, include_non_persistable_buffer
        state = super()._state_dict_impl(destination, *arguments, *rest, **keywords)
        if include_non_persistable_buffer and self._weights.in_graph:
            for number, tensor in enumerate(self._graph_weights()):
                state[f"{structured_name_prefix}op_weight_{number}"] = tensor
        if destination is not None:
            destination.update(state)
        return state
