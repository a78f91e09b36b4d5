"""Keeps packed copies fresh under `paddle.enable_static`, where all values lie in a scope."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from ..base._devices import place_of
from ..base._lazy import LazyArrays
from ..base._tensors import to_array, to_tensor
from ..base._wrapping import before
from ..engine._calls import Tensor
from ..weights._writes import Watch, address_of
from ._programs import survey

# By scope, and by the name of the first copy. A program goes on working without its layer.
_followed: weakref.WeakKeyDictionary[Any, dict[str, ScopeCopies]] = weakref.WeakKeyDictionary()


def _before_run(_executor: Any, program: Any = None, *rest: Any, **keywords: Any) -> None:
    """The scope is the sixth argument of `Executor.run`."""
    scope = keywords.get("scope") or (rest[4:5] or [None])[0] or paddle.static.global_scope()
    for copies in list(_followed.get(scope, {}).values()):
        copies.prepare_for(program or paddle.static.default_main_program(), scope)


def _before_saving(*_: Any, **__: Any) -> None:
    scope = paddle.static.global_scope()
    for copies in list(_followed.get(scope, {}).values()):
        copies.update(scope)


@functools.cache
def _observe_executors() -> None:
    before(paddle.static.Executor, "run", _before_run)
    before(paddle.static.io, "save_vars", _before_saving)
    if module := sys.modules.get("paddle.static.pir_io"):
        before(module, "save_vars_pir", _before_saving)


class ScopeCopies:
    """`parameters` gives their names in the scope, by those that `pack` knows them by."""

    def __init__(
        self,
        names: list[str],
        parameters: Mapping[str, str],
        pack: Callable[[Mapping[str, np.ndarray]], Iterator[np.ndarray]],
    ) -> None:
        self._names, self._parameters, self._pack = names, parameters, pack
        self._tensors: dict[str, Tensor] = {}  # which share the parameters' memory
        self._watch = Watch()
        self._state: Any = None

    def fill(self, values: Mapping[str, np.ndarray], place: Any) -> None:
        """Writes the parameters into the global scope, and follows them there from now on."""
        scope = paddle.static.global_scope()
        with paddle.base.dygraph.guard():
            for name, array in values.items():
                made = to_tensor(array, place)  # Its storage does not keep it alive.
                scope.var(name).get_tensor()._copy_from(made.get_tensor(), place)
        self.update(scope)
        _observe_executors()
        _followed.setdefault(scope, {})[self._names[0]] = self

    def prepare_for(self, program: Any, scope: Any) -> None:
        held, written = survey(program)
        # A loaded inference program has copies of the same names, but no parameters.
        if self._names[0] in held and not held.isdisjoint(self._tensors):
            self.update(scope)
            held = written  # It holds every parameter, though only the copies are read.
        for name in held & self._tensors.keys():
            self._watch.doubt(address_of(self._tensors[name]) or 0)

    def update(self, scope: Any) -> None:
        with paddle.base.dygraph.guard():
            for name in self._parameters.values():
                storage = scope.var(name).get_tensor()
                if address_of(storage) != address_of(self._tensors.get(name)):
                    self._tensors[name] = paddle.base.core.eager.Tensor(storage)
            live = list(self._tensors.values())
            state = self._watch.look(live, own_holders=2)
            if state != self._state:
                names = self._parameters
                arrays = LazyArrays(names, lambda key: to_array(self._tensors[names[key]]))
                for name, array in zip(self._names, list(self._pack(arrays)), strict=True):
                    scope.var(name).get_tensor().set(array, place_of(live[0]))
                self._state = state
