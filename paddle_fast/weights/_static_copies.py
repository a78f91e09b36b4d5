"""Keeps packed copies fresh under `paddle.enable_static`, where all values lie in a scope."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..base._devices import Place, place_of
from ..base._lazy import LazyArrays
from ..base._tensors import to_array, to_tensor
from ..base._wrapping import before
from ._static_programs import held_and_written
from ._writes import Snapshot, WriteTracker, address_of

Scope = Any  # Paddle's stubs do not export this class.

# The copies in each scope, by their first name. They are kept here since a program outlives layers.
_tracked: weakref.WeakKeyDictionary[Scope, dict[str, ScopeCopies]] = weakref.WeakKeyDictionary()


def _before_run(_executor: object, program: object = None, *rest: Any, **keywords: Any) -> None:
    """The scope is the sixth argument of `Executor.run`."""
    scope = keywords.get("scope") or (rest[4:5] or [None])[0] or paddle.static.global_scope()
    for copies in list(_tracked.get(scope, {}).values()):
        copies.prepare_for(program or paddle.static.default_main_program(), scope)


def _before_saving(*_: object, **__: object) -> None:
    scope = paddle.static.global_scope()
    for copies in list(_tracked.get(scope, {}).values()):
        copies.update(scope)


@functools.cache
def _observe_executors() -> None:
    before(paddle.static.Executor, "run", _before_run)
    before(paddle.static.io, "save_vars", _before_saving)
    if module := sys.modules.get("paddle.static.pir_io"):
        before(module, "save_vars_pir", _before_saving)


class ScopeCopies:
    """The packed copies of one layer, which are the variables `names` of a scope.

    `parameters` maps each name that `pack` reads to that parameter's variable in the scope.
    """

    def __init__(
        self,
        names: list[str],
        parameters: Mapping[str, str],
        pack: Callable[[Mapping[str, np.ndarray]], Iterator[np.ndarray]],
    ) -> None:
        self._names, self._parameters, self._pack = names, parameters, pack
        self._tensors: dict[str, Tensor] = {}  # These share the memory of the scope's parameters.
        self._tracker = WriteTracker()
        self._packed_at: Snapshot | None = None

    def fill(self, values: Mapping[str, np.ndarray], place: Place) -> None:
        """Writes the parameters into the global scope, and tracks them there from now on."""
        scope = paddle.static.global_scope()
        with paddle.base.dygraph.guard():
            for name, array in values.items():
                made = to_tensor(array, place)  # The variable keeps the tensor alive for the copy.
                scope.var(name).get_tensor()._copy_from(made.get_tensor(), place)
        self.update(scope)
        _observe_executors()
        _tracked.setdefault(scope, {})[self._names[0]] = self

    def prepare_for(self, program: object, scope: Scope) -> None:
        """Updates the copies if `program` reads them, and notes the parameters it may write."""
        held, written = held_and_written(program)
        # A loaded inference program has copies of the same names, but no parameters.
        if self._names[0] in held and not held.isdisjoint(self._tensors):
            self.update(scope)
            held = written  # This program holds every parameter, but reads only the copies.
        for name in held & self._tensors.keys():
            self._tracker.mark_shared(address_of(self._tensors[name]) or 0)

    def update(self, scope: Scope) -> None:
        with paddle.base.dygraph.guard():
            for name in self._parameters.values():
                storage = scope.var(name).get_tensor()
                if address_of(storage) != address_of(self._tensors.get(name)):
                    self._tensors[name] = paddle.base.core.eager.Tensor(storage)
            live = list(self._tensors.values())
            snapshot = self._tracker.snapshot(live, own_references=2)  # The scope holds one too.
            if snapshot != self._packed_at:
                names = self._parameters
                arrays = LazyArrays(names, lambda key: to_array(self._tensors[names[key]]))
                for name, array in zip(self._names, list(self._pack(arrays)), strict=True):
                    scope.var(name).get_tensor().set(array, place_of(live[0]))
                self._packed_at = snapshot
