"""Notices that tensors have new values, without reading them all.

In-place ops raise a tensor's `inplace_version`. `set_value`, and with it `set_state_dict`, does
not, and neither do optimisers, so those calls are observed. A sample of each tensor catches most of
what is left, such as a write through NumPy or by a graph.
"""

from __future__ import annotations

import bisect
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from ..ops._calls import Tensor, fingerprint
from ..ops._wrapping import after

# A set of weak references, since another thread may add to it while it is read.
_watches: set[weakref.ref[Watch]] = set()


def _written(address: int) -> None:
    for reference in list(_watches):
        if watch := reference():
            watch.note(address)


def _tensor_written(tensor: Tensor, *_: Any, **__: Any) -> None:
    if isinstance(tensor, paddle.Tensor) and tensor._is_initialized() and tensor.is_dense():
        _written(tensor.data_ptr())


def _storage_written(storage: Any, *_: Any, **__: Any) -> None:
    if storage._is_initialized():
        _written(storage._ptr())


def _optimised(optimiser: Any, parameters_and_grads: Any, *_: Any, **__: Any) -> None:
    grouped = isinstance(parameters_and_grads, dict)
    for parameter, _gradient in parameters_and_grads["params"] if grouped else parameters_and_grads:
        _tensor_written(parameter)


@functools.cache
def _observe_paddle() -> None:
    after(paddle.Tensor, "set_value", _tensor_written)
    after(paddle.Tensor, "copy_", _tensor_written)
    after(paddle._C_ops, "assign_value_", _tensor_written)
    after(paddle._C_ops, "full_", _tensor_written)
    after(type(paddle.base.core.eager.Tensor().get_tensor()), "set", _storage_written)
    after(paddle.optimizer.Optimizer, "_create_optimization_pass", _optimised)


class Watch:
    def __init__(self) -> None:
        self.writes = 0  # that have been observed
        self._covered: Any = None
        self._spans: list[tuple[int, int]] = []  # of memory, in order

    def note(self, address: int) -> None:
        """By address, since a write may come through any tensor that shares the memory."""
        spans = self._spans
        at = bisect.bisect(spans, address, key=lambda span: span[0])
        if at and address < spans[at - 1][1]:
            self.forget()

    def forget(self) -> None:
        self.writes += 1

    def cover(self, tensors: Sequence[Tensor]) -> list[int]:
        """Counts writes to `tensors` from now on. Returns their addresses."""
        addresses = [tensor.data_ptr() for tensor in tensors]
        if addresses != self._covered:
            _observe_paddle()
            _watches.add(weakref.ref(self, _watches.discard))
            sizes = (tensor.size * tensor.element_size() for tensor in tensors)
            self._spans = sorted((at, at + n) for at, n in zip(addresses, sizes, strict=True))
            self._covered = addresses
        return addresses

    def look(self, tensors: Sequence[Tensor], sampled: Sequence[Tensor]) -> Any:
        """Differs once the tensors have been written.

        It comes before they are read, so a write during the reading shows in the next look.
        """
        versions = [tensor.inplace_version for tensor in tensors]
        return self.cover(tensors), self.writes, versions, fingerprint(sampled)
