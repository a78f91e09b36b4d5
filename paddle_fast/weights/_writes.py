"""Notices that tensors have been written, and checksums only those that might have been.

In-place ops raise a tensor's `inplace_version`. `set_value`, and with it `set_state_dict`, does
not, and neither do optimisers or `out=`, so those functions are wrapped. Nothing reports a write by
a graph, or through an array or tensor that shares the memory, so shared memory is checksummed. A
sample of each tensor catches native code that rewrites all of it, such as a broadcast.
"""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

from ..base._devices import download
from ..base._tracing import untranslated
from ..base._wrapping import after
from ..engine._calls import fingerprint

_Storage = getattr(paddle.base.core, "DenseTensor", None) or paddle.base.core.LoDTensor
# These are the unwrapped methods: an address that we take ourselves is never written through.
_tensor_address, _storage_address = paddle.Tensor.data_ptr, _Storage._ptr
_version = paddle.Tensor._inplace_version  # type: ignore[attr-defined]

# This is not a WeakSet, which would fail if another thread added to it during an iteration.
_trackers: set[weakref.ref[WriteTracker]] = set()


def address_of(value: object) -> int | None:
    """Returns the data address of a tensor or its storage, and None for any other value."""
    if isinstance(value, paddle.base.core.eager.Tensor):
        return _tensor_address(value) if value._is_initialized() else None
    return _storage_address(value) if type(value) is _Storage and value._is_initialized() else None


def _notify(event: Callable[[WriteTracker, int], None], values: Iterable[object]) -> None:
    """Calls `event` for each tracked tensor whose memory one of `values` points into."""
    if trackers := [tracker for reference in list(_trackers) if (tracker := reference())]:
        addresses = list(filter(None, map(address_of, values)))
        for tracker in trackers:
            for start in tracker.containing(addresses):
                event(tracker, start)


def _written(tensor: object, *_: object, **__: object) -> None:
    _notify(lambda tracker, _start: tracker.mark_written(), [tensor])


def _optimised(_optimiser: object, parameters_and_grads: Any, *_: object, **__: object) -> None:
    grouped = isinstance(parameters_and_grads, dict)
    for parameter, _gradient in parameters_and_grads["params"] if grouped else parameters_and_grads:
        _written(parameter)


@untranslated
def _computed_into(*_: object, out: Tensor | Sequence[Tensor] | None = None, **__: object) -> None:
    if out is not None:
        for tensor in paddle.utils.flatten(out):
            _written(tensor)


def _shared(*arguments: object, **_: object) -> None:
    _notify(WriteTracker.mark_shared, arguments)


@untranslated
def _graph_ran(inputs: list[Tensor] | None, parameters: list[Tensor] | None, *_: object) -> None:
    _shared(*inputs or (), *parameters or ())


@untranslated
def _pir_graph_ran(graph: PartialProgramLayer, inputs: Sequence[object]) -> None:
    """A graph lists all parameters of its layers, but can write only those that its ops use."""
    held = zip(graph._params, graph._param_values, strict=True)
    _shared(*paddle.utils.flatten(inputs), *(p for p, value in held if not value.use_empty()))


def _address_taken(tensor: object, *_: object, **__: object) -> None:
    _notify(WriteTracker.mark_escaped, [tensor])


# An observer, and the functions that it follows. Each version of Paddle lacks some of them.
_OBSERVED: list[tuple[Callable[..., None], object, str]] = [
    (_written, paddle.Tensor, "set_value copy_"),
    (_written, paddle._C_ops, "assign_value_ full_"),
    (_written, _Storage, "set _copy_from _set_float_element"),
    (_optimised, paddle.optimizer.Optimizer, "_create_optimization_pass"),
    # An alias raises the memory's reference count, but may be freed before the next snapshot.
    (_shared, paddle.Tensor, "_slice _share_buffer_to _unsafe_share_buffer_to _new_shared_tensor"),
    (_shared, paddle.Tensor, "set_"),
    (_shared, _Storage, "_slice _share_data_with _share_data_nocheck_with _share_buffer_with"),
    (_shared, _Storage, "_to_dlpack _to_dlpack_versioned"),
    (_graph_ran, paddle._legacy_C_ops, "run_program"),
    (_pir_graph_ran, PartialProgramLayer, "__call__ sot_call"),
    # A raw pointer, as in CUDA's array interface, raises no reference count.
    (_address_taken, paddle.Tensor, "data_ptr"),
    (_address_taken, _Storage, "_ptr _share_cuda"),
]
# These members of `paddle` have their own references to the functions that take `out=`.
_WITH_OUT = ("Tensor", "tensor", "linalg", "fft", "compat", "functional", "special")


def _takes_out(member: object) -> bool:
    if inspect.isbuiltin(member):  # A native op has no signature, so it might take `out=`.
        return not member.__name__.startswith("_")
    with contextlib.suppress(ValueError):  # Nor has a native method that is already wrapped.
        return inspect.isfunction(member) and "out" in inspect.signature(member).parameters
    return False


@functools.cache
def _observe_paddle() -> None:
    for observer, owner, names in _OBSERVED:
        for name in names.split():
            if hasattr(owner, name):
                after(owner, name, observer)
    members = [getattr(paddle, name, None) for name in _WITH_OUT]
    for owner in [paddle, *members, paddle.nn.functional]:
        for name, _ in inspect.getmembers(owner, _takes_out):
            after(owner, name, _computed_into)


def in_paddle_memory(tensor: Tensor) -> Tensor:
    """Copies a CPU tensor, since one that shares an array's memory is checksummed at every call."""
    return copy.deepcopy(tensor) if tensor.place.is_cpu_place() else tensor


class _Signals(NamedTuple):
    """The evidence of a write that is cheap to gather."""

    addresses: list[int]
    writes: int
    versions: list[int]
    samples: bytes


# Two snapshots differ if a tensor was written in between. The checksums are by address.
Snapshot = tuple[_Signals, dict[int, bytes]]


# It is held from a snapshot until the copies are made. All layers share it: packing is rare, and a
# layer that held a lock could not be copied.
packing = threading.Lock()
# A fork waits for the lock, since the child would have no thread to release it.
os.register_at_fork(
    before=packing.acquire, after_in_parent=packing.release, after_in_child=packing.release
)


class WriteTracker:
    """Follows the writes to a list of tensors, each of which it knows by its start address."""

    def __init__(self) -> None:
        self.writes = 0  # The number of writes that wrapped functions have reported.
        self._addresses: list[int] | None = None
        self._spans: tuple[list[int], list[int]] = [], []  # The sorted starts, and their ends.
        self._signals: _Signals | None = None
        self._checksums: dict[int, bytes] = {}  # Only those that are known to be still valid.
        self._escaped: set[int] = set()  # The tensors that may be written without any sign.

    def containing(self, addresses: Iterable[int]) -> list[int]:
        """Returns the start of each tracked tensor in which one of the addresses lies."""
        starts, ends = self._spans
        found = ((bisect.bisect(starts, address) - 1, address) for address in addresses)
        return [starts[at] for at, address in found if at >= 0 and address < ends[at]]

    def mark_written(self) -> None:
        self.writes += 1

    def mark_shared(self, start: int) -> None:
        """Makes the next snapshot checksum this tensor again."""
        self._checksums.pop(start, None)

    def mark_escaped(self, start: int) -> None:
        """Makes every later snapshot checksum this tensor again."""
        self._escaped.add(start)
        self.mark_shared(start)

    def track(self, tensors: Sequence[Tensor]) -> list[int]:
        """Follows what happens to `tensors` from now on. Returns their addresses."""
        addresses = list(map(_tensor_address, tensors))
        if addresses != self._addresses:
            _observe_paddle()
            _trackers.add(weakref.ref(self, _trackers.discard))
            held = zip(addresses, tensors, strict=True)
            ends = {at: at + tensor.size * tensor.element_size() for at, tensor in held if at}
            self._spans = sorted(ends), [ends[at] for at in sorted(ends)]
            self._escaped.intersection_update(ends)
            # The op gets a copy of a strided view, whose count of references shows no sharing.
            self._escaped.update(_tensor_address(t) for t in tensors if not t.is_contiguous())
            self._addresses = addresses
        return addresses

    def snapshot(
        self, tensors: Sequence[Tensor], own_references: int = 1, may_wait: bool = True
    ) -> Snapshot:
        """Take it before reading the tensors, so that a write during the read shows in the next.

        Memory with more than `own_references` references is shared. Reading the samples waits for
        a GPU, so without `may_wait` the last ones are reused unless another signal has changed.
        Only one thread at a time may call this.
        """
        versions = list(map(_version, tensors))
        addresses, writes, last = self.track(tensors), self.writes, self._signals
        samples, references = fingerprint(tensors, whole=False)
        must_not_wait = not (may_wait or samples.place.is_cpu_place())
        if must_not_wait and last is not None and last[:3] == (addresses, writes, versions):
            signals = last
        else:
            signals = _Signals(addresses, writes, versions, download(samples).tobytes())
        if signals != last:
            self._checksums, self._signals = {}, signals
        aliased = itertools.compress(addresses, (references > own_references).tolist())
        shared = {*self._escaped, *aliased}
        for start in shared:
            self.mark_shared(start)
        sums = dict(self._checksums)
        if unread := {at: t for at, t in zip(addresses, tensors, strict=True) if at not in sums}:
            rows, _ = fingerprint(list(unread.values()), whole=True)
            sums.update(zip(unread, map(bytes, download(rows)), strict=True))
            self._checksums.update({at: sums[at] for at in unread if at not in shared})
        return signals, sums
