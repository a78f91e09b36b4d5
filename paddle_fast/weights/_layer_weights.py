"""Gives the ops a layer's description and weights, and keeps both up to date with the layer."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn

from ..base._devices import Place, place_of
from ..base._dtypes import DTYPES
from ..base._lazy import LazyArrays
from ..base._tensors import dtype_name, has_values, to_array, to_tensor
from ..base._tracing import eagerly, untraced
from ..engine._description import Record, Weight, serialise
from ._formats import format_rule
from ._packing import pack
from ._static_copies import ScopeCopies
from ._static_programs import written_by
from ._structure import Structure
from ._writes import Snapshot, WriteTracker, packing

_T = TypeVar("_T")

# A graph tells its tensors apart by name, and Paddle's own numbering starts again in each guard.
_numbers = itertools.count()


class LayerWeights:
    """The description of a layer's arithmetic, and the tensors that it numbers.

    Without a `precision`, the ops read the parameters in place. With one, they read packed copies,
    which are made again when the parameters have been written. Matrices whose names start with one
    of `float16_prefixes` are float16 whatever the precision.
    """

    def __init__(self, precision: str | None, float16_prefixes: tuple[str, ...] = ()) -> None:
        self._precision, self._float16_prefixes = precision, float16_prefixes
        self.description = ""
        self._weights: list[Weight] = []
        self._parameters: dict[str, Tensor] = {}
        self._structure: Structure | None = None
        self._cache: dict[object, Any] = {}
        self._tracker = WriteTracker()
        self._packed: list[Tensor] = []
        self._packed_at: Snapshot | None = None
        self.packings = 0  # How often the copies have been made.
        self.in_place = precision is None
        self.in_graph = False  # Whether a static graph holds the tensors.

    def __reduce__(self) -> tuple[object, ...]:
        return LayerWeights, (self._precision, self._float16_prefixes)

    def sync(self, root: nn.Layer, describe: Callable[[], list[Record]]) -> None:
        """Calls `describe` again if a part of `root` has changed. Its names are paths in `root`."""
        if self._structure is not None and self._structure.matches(root):
            return
        with untraced():
            records = describe()
        description, weights = serialise(records, not self.in_place, format_rule(self._precision))
        self._parameters = {name: self._find(root, name) for w in weights for name in w.names}
        if (description, weights) != (self.description, self._weights):
            self.description, self._weights = description, weights
            self._packed = []
            self.invalidate()
        self._structure, self._cache = Structure(root), {}
        # A raw pointer may be taken before the first call. Under LazyGuard there is no memory yet.
        if not self.in_place and self.has_values:
            self._tracker.track([p for p in self.parameters() if has_values(p)])

    def place(self, root: nn.Layer, describe: Callable[[], list[Record]]) -> Place:
        """Returns the first parameter's device. It skips `sync` while that name still exists."""
        with contextlib.suppress(StopIteration, KeyError, AttributeError):
            return place_of(self._find(root, next(iter(self._parameters))))
        self.sync(root, describe)
        return place_of(self.parameters()[0])

    def cached(self, key: object, make: Callable[[], _T]) -> _T:
        """Returns the result of `make`, which is kept until a part of the layer changes."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def parameters(self, but: tuple[str, ...] = ()) -> list[Tensor]:
        """Returns the described parameters, except those whose names contain a string of `but`."""
        named = self._parameters.items()
        return self.cached(but, lambda: [p for n, p in named if not any(b in n for b in but)])

    def _find(self, root: nn.Layer, name: str) -> Tensor:
        """Reads the layers' own tables, since attributes are placeholders in a traced graph."""
        *path, last = name.split(".")
        for key in path:
            root = root._sub_layers[key]
        return root._parameters[last]

    def _arrays(self) -> Mapping[str, np.ndarray]:
        return LazyArrays(self._parameters, lambda name: to_array(self._parameters[name]))

    def _fixed_dtype(self, weight: Weight) -> str:
        """Returns the dtype that "auto" stands for in a graph. A subclass may choose another."""
        return "float32"

    def invalidate(self) -> None:
        self._tracker.mark_written()

    def unwritten_check(self) -> Callable[[], bool]:
        """Returns a function that says whether the parameters still have their present values."""
        tracker = self._tracker
        tracker.track(self.parameters())
        writes = tracker.writes
        return lambda: tracker.writes == writes

    def has_copy_among(self, ids: set[int]) -> bool:
        """A graph holds all of the copies or none, so only the first one's `id` is looked up."""
        return any(id(tensor) in ids for tensor in self._packed[:1])

    @property
    def has_values(self) -> bool:
        """Parameters that were made under `paddle.enable_static` have no values."""
        return isinstance(next(iter(self._parameters.values())), paddle.base.core.eager.Tensor)

    def tensors(self, may_wait: bool = True) -> list[Tensor]:
        if not paddle.in_dynamic_mode() and not self.in_graph:
            self.in_graph, self._packed = True, []
            self.invalidate()
        if self.in_place:
            return [self._parameters[weight.names[0]] for weight in self._weights]
        if paddle.in_dynamic_mode():
            return self._fresh_copies(may_wait)
        self._refuse_earlier_writes()
        if self.has_values:
            with eagerly():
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
            if weight.names[0].startswith(self._float16_prefixes):
                return "float16"
            # "auto" picks a dtype by the values, but a graph cannot change its dtypes later.
            fixed = self.in_graph and self._precision == "auto"
            return self._fixed_dtype(weight) if fixed else str(self._precision)

        return pack(self._weights, arrays, precision)

    def _fresh_copies(self, may_wait: bool = True) -> list[Tensor]:
        live = self.parameters()
        with packing:
            snapshot = self._tracker.snapshot(live, may_wait=may_wait)
            if snapshot != self._packed_at:
                place, self._packed_at = place_of(live[0]), None
                if not self.in_graph:
                    self._packed = []  # The old copies are freed before the new ones are made.
                made = [to_tensor(array, place) for array in self._pack(self._arrays())]
                if self.in_graph and self._packed:
                    for held, new in zip(self._packed, made, strict=True):
                        held.get_tensor()._share_data_with(new.get_tensor())
                else:
                    for tensor in made:
                        tensor.name = f"op_weight_{next(_numbers)}"
                    self._packed = made
                self._packed_at = snapshot
                self.packings += 1
            return self._packed

    def _declare(self) -> list[Tensor]:
        """Declares the copies in a static program. They hold NaN until `fill` is called."""
        blanks = {
            name: np.broadcast_to(np.float32(0), shape)
            for weight in self._weights
            for name, shape in zip(weight.names, weight.shapes, strict=True)
        }
        unset = nn.initializer.Constant(float("nan"))
        self._packed = [
            paddle.static.create_parameter(array.shape, array.dtype.name, default_initializer=unset)  # type: ignore[arg-type]
            for array in self._pack(blanks)
        ]
        return self._packed

    def fill(self, arrays: Mapping[str, np.ndarray], place: Place) -> None:
        """Gives the parameters and the declared copies their values, in the global scope."""
        if not self._packed:
            raise RuntimeError("the model is in no program yet; call it before export_params")
        names = {key: parameter.name for key, parameter in self._parameters.items()}
        values = {
            parameter.name: arrays[key].astype(DTYPES[dtype_name(parameter)])
            for key, parameter in self._parameters.items()
        }
        ScopeCopies([copy.name for copy in self._packed], names, self._pack).fill(values, place)
