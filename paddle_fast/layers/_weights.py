"""Hands a layer's parameters to the ops, and never hands over stale ones."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import paddle

from ..base._devices import place_of
from ..base._dtypes import DTYPES
from ..base._lazy import LazyArrays
from ..base._tensors import dtype_name, to_array, to_tensor
from ..engine._calls import Tensor
from ..engine._description import Record, Weight, serialise
from ..weights._outline import Outline
from ..weights._packing import pack
from ..weights._writes import Watch
from ._inspect import drops_out, is_watched
from ._programs import written_by
from ._scope import ScopeCopies

_T = TypeVar("_T")

# Packing is rare, and a lock for each layer would keep layers from being copied.
_packing = threading.Lock()
# A fork waits for it: a child has no thread that would finish the packing and release it.
os.register_at_fork(
    before=_packing.acquire, after_in_parent=_packing.release, after_in_child=_packing.release
)

# A graph tells its tensors apart by name, and Paddle's own numbering starts again in each guard.
_numbers = itertools.count()


def _find(root: paddle.nn.Layer, name: str) -> Tensor:
    """Through the layers' own tables: while a graph is traced, attributes are placeholders."""
    *path, last = name.split(".")
    for key in path:
        root = root._sub_layers[key]
    return root._parameters[last]


class LayerWeights:
    """The description of a layer's arithmetic, and the tensors that it numbers.

    Without a `precision`, the ops read the parameters in place. With one, they read packed copies,
    which are made again when the parameters have been written.

    Matrices whose names start with one of `halved` are float16 whatever the precision.
    """

    def __init__(self, precision: str | None, halved: tuple[str, ...] = ()) -> None:
        self._precision, self._halved = precision, halved
        self.description = ""
        self._weights: list[Weight] = []
        self._parameters: dict[str, Tensor] = {}
        self._outline: Outline | None = None
        self._remembered: dict[Any, Any] = {}
        self._watch = Watch()
        self._packed: list[Tensor] = []
        self._packed_state: Any = None
        self.in_place = precision is None
        self.drops_out = False
        self.watched = False  # by paddle.summary
        self.in_graph = False  # A static graph holds the tensors.

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerWeights, (self._precision, self._halved)

    def follow(self, root: paddle.nn.Layer, describe: Callable[[], list[Record]]) -> None:
        """Describes `root`, where the records' names start, again if a part of it has changed."""
        if self._outline is not None and self._outline.fits(root):
            return
        description, weights = serialise(describe(), join_qkv=not self.in_place)
        self._parameters = {name: self._holder(root, name) for w in weights for name in w.names}
        if (description, weights) != (self.description, self._weights):
            self.description, self._weights = description, weights
            self._packed = []
            self.forget()
        self.drops_out, self.watched = drops_out(root), is_watched(root)
        self._outline, self._remembered = Outline(root), {}
        # An address may be lent before the first call. Under LazyGuard there is none yet.
        if not self.in_place and self.has_values:
            self._watch.cover([p for p in self.parameters(()) if p._is_initialized()])

    def remembered(self, key: Any, make: Callable[[], _T]) -> _T:
        """What `make` returns, kept until a part of the layer changes."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def parameters(self, but: tuple[str, ...]) -> list[Tensor]:
        """Those whose names hold none of `but`."""
        named = self._parameters.items()
        return self.remembered(but, lambda: [p for n, p in named if not any(b in n for b in but)])

    def _holder(self, root: paddle.nn.Layer, name: str) -> Tensor:
        """The parameter in which the values of that name lie."""
        return _find(root, name)

    def _arrays(self) -> Mapping[str, np.ndarray]:
        return LazyArrays(self._parameters, lambda name: to_array(self._parameters[name]))

    def _fixed_dtype(self, weight: Weight) -> str:
        return "float32"

    def forget(self) -> None:
        self._watch.forget()

    def until_written(self) -> Callable[[], bool]:
        """A function that says whether the parameters still have the values that they have now."""
        watch = self._watch
        watch.cover(self.parameters(()))
        writes = watch.writes
        return lambda: watch.writes == writes

    def packed_among(self, ids: set[int]) -> bool:
        return any(id(tensor) in ids for tensor in self._packed[:1])

    @property
    def has_values(self) -> bool:
        """Parameters that were made under `paddle.enable_static` have none."""
        return isinstance(next(iter(self._parameters.values())), paddle.base.core.eager.Tensor)

    def tensors(self, may_wait: bool = True) -> list[Tensor]:
        if not paddle.in_dynamic_mode() and not self.in_graph:
            self.in_graph, self._packed = True, []
            self.forget()
        if self.in_place:
            return [self._parameters[weight.names[0]] for weight in self._weights]
        if paddle.in_dynamic_mode():
            return self._fresh_copies(may_wait)
        self._refuse_earlier_writes()
        if self.has_values:
            with paddle.base.dygraph.guard():
                return self._fresh_copies()
        return self._packed or self._declare()

    def _refuse_earlier_writes(self) -> None:
        """The copies are made before a graph runs, so they would miss what it writes itself."""
        written = written_by(paddle.static.default_main_program())
        for name, parameter in self._parameters.items():
            if parameter.name in written:
                raise ValueError(
                    f"the graph writes {name} before the op that reads a packed copy of it; put "
                    "the write and the call in separate graphs"
                )

    def _pack(self, arrays: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
        def precision(weight: Weight) -> str:
            if weight.names[0].startswith(self._halved):
                return "float16"
            # A graph fixes each dtype, so there it must not depend on the values.
            fixed = self.in_graph and self._precision == "auto"
            return self._fixed_dtype(weight) if fixed else str(self._precision)

        return pack(self._weights, arrays, precision)

    def _fresh_copies(self, may_wait: bool = True) -> list[Tensor]:
        live = self.parameters(())
        with _packing:
            state = self._watch.look(live, may_wait=may_wait)
            if state != self._packed_state:
                place = place_of(live[0])
                made = [to_tensor(array, place) for array in self._pack(self._arrays())]
                if self.in_graph and self._packed:
                    for held, new in zip(self._packed, made, strict=True):
                        held.get_tensor()._share_data_with(new.get_tensor())
                else:
                    for tensor in made:
                        tensor.name = f"op_weight_{next(_numbers)}"
                    self._packed = made
                self._packed_state = state
            return self._packed

    def _declare(self) -> list[Tensor]:
        """For parameters without values: NaN stands in until `fill`."""
        blanks = {
            name: np.broadcast_to(np.float32(0), shape)
            for weight in self._weights
            for name, shape in zip(weight.names, weight.shapes, strict=True)
        }
        unset = paddle.nn.initializer.Constant(float("nan"))
        self._packed = [
            paddle.static.create_parameter(array.shape, array.dtype.name, default_initializer=unset)  # type: ignore[arg-type]
            for array in self._pack(blanks)
        ]
        return self._packed

    def fill(self, arrays: Mapping[str, np.ndarray], place: Any) -> None:
        """Gives the parameters and the declared copies their values, in the global scope."""
        if not self._packed:
            raise RuntimeError("the model is in no program yet; call it before export_params")
        names = {key: parameter.name for key, parameter in self._parameters.items()}
        values = {
            parameter.name: arrays[key].astype(DTYPES[dtype_name(parameter)])
            for key, parameter in self._parameters.items()
        }
        ScopeCopies([copy.name for copy in self._packed], names, self._pack).fill(values, place)
