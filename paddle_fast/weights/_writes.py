"""Notices that tensors have new values, and reads only those that might have.

In-place ops raise a tensor's `inplace_version`. `set_value`, and with it `set_state_dict`, does
not, and neither do optimisers or `out=`, so those calls are observed. Nothing tells of a write by
a graph, or through an array or another tensor, so memory that these can reach is checksummed. A
sample of each tensor catches native code that rewrites all of it, as a broadcast does.
"""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

from ..base._devices import download
from ..base._tracing import untranslated
from ..base._wrapping import after
from ..engine._calls import Tensor, fingerprint

_Storage = getattr(paddle.base.core, "DenseTensor", None) or paddle.base.core.LoDTensor
# Taken before they are observed, since our own use of an address lends it to nobody.
_tensor_address, _storage_address = paddle.Tensor.data_ptr, _Storage._ptr

# A set of weak references, since another thread may add to it while it is read.
_watches: set[weakref.ref[Watch]] = set()


def address_of(value: Any) -> int | None:
    """Of a tensor or its storage."""
    if isinstance(value, paddle.base.core.eager.Tensor):
        return _tensor_address(value) if value._is_initialized() else None
    return _storage_address(value) if type(value) is _Storage and value._is_initialized() else None


def _tell(event: Callable[[Watch, int], None], values: Iterable[Any]) -> None:
    """By address, since the memory may be reached through any tensor that shares it."""
    if watches := [watch for reference in list(_watches) if (watch := reference())]:
        addresses = list(filter(None, map(address_of, values)))
        for watch in watches:
            for start in watch.holding(addresses):
                event(watch, start)


def _written(tensor: Any, *_: Any, **__: Any) -> None:
    _tell(lambda watch, _start: watch.forget(), [tensor])


def _optimised(optimiser: Any, parameters_and_grads: Any, *_: Any, **__: Any) -> None:
    grouped = isinstance(parameters_and_grads, dict)
    for parameter, _gradient in parameters_and_grads["params"] if grouped else parameters_and_grads:
        _written(parameter)


@untranslated
def _computed_into(*_: Any, out: Any = None, **__: Any) -> None:
    if out is not None:
        for tensor in paddle.utils.flatten(out):
            _written(tensor)


def _shared(*arguments: Any, **_: Any) -> None:
    _tell(Watch.doubt, arguments)


@untranslated
def _graph_ran(inputs: Any, parameters: Any, *_: Any) -> None:
    _shared(*inputs or (), *parameters or ())


@untranslated
def _pir_graph_ran(graph: Any, inputs: Any) -> None:
    """It holds every parameter of its layers, also those that only packed copies stand for."""
    held = zip(graph._params, graph._param_values, strict=True)
    _shared(*paddle.utils.flatten(inputs), *(p for p, value in held if not value.use_empty()))


def _lent(tensor: Any, *_: Any, **__: Any) -> None:
    _tell(Watch.lend, [tensor])


# Each of the two Paddles has only some of these.
_OBSERVED: list[tuple[Callable[..., None], Any, str]] = [
    (_written, paddle.Tensor, "set_value copy_"),
    (_written, paddle._C_ops, "assign_value_ full_"),
    (_written, _Storage, "set _copy_from _set_float_element"),
    (_optimised, paddle.optimizer.Optimizer, "_create_optimization_pass"),
    # What these make shows in a count of the memory's holders, but may be gone by the next look.
    (_shared, paddle.Tensor, "_slice _share_buffer_to _unsafe_share_buffer_to _new_shared_tensor"),
    (_shared, paddle.Tensor, "set_"),
    (_shared, _Storage, "_slice _share_data_with _share_data_nocheck_with _share_buffer_with"),
    (_shared, _Storage, "_to_dlpack _to_dlpack_versioned"),
    (_graph_ran, paddle._legacy_C_ops, "run_program"),
    (_pir_graph_ran, PartialProgramLayer, "__call__ sot_call"),
    # A bare address, as in CUDA's array interface, shows in no count.
    (_lent, paddle.Tensor, "data_ptr"),
    (_lent, _Storage, "_ptr _share_cuda"),
]
# Each has its own names for functions that take `out=`.
_WITH_OUT = ("Tensor", "tensor", "linalg", "fft", "compat", "functional", "special")


def _takes_out(member: Any) -> bool:
    if inspect.isbuiltin(member):  # An op that is exported as it is shows no signature.
        return not member.__name__.startswith("_")
    with contextlib.suppress(ValueError):  # Nor does a method that is already observed.
        return inspect.isfunction(member) and "out" in inspect.signature(member).parameters
    return False


@functools.cache
def _observe_paddle() -> None:
    for observer, owner, names in _OBSERVED:
        for name in names.split():
            if hasattr(owner, name):
                after(owner, name, observer)
    for owner in [
        paddle,
        *(getattr(paddle, name, None) for name in _WITH_OUT),
        paddle.nn.functional,
    ]:
        for name, _ in inspect.getmembers(owner, _takes_out):
            after(owner, name, _computed_into)


def owned(tensor: Tensor) -> Tensor:
    """A copy in Paddle's own memory. One in an array's would be read whole at each look."""
    return copy.deepcopy(tensor) if tensor.place.is_cpu_place() else tensor


class Watch:
    """It knows each tensor by the address at which that starts."""

    def __init__(self) -> None:
        self.writes = 0  # that have been observed
        self._covered: Any = None
        self._spans: tuple[list[int], list[int]] = [], []  # starts and ends, in order
        self._signs: Any = None
        self._sums: dict[int, bytes] = {}  # of the tensors that nothing has reached since
        self._lent: set[int] = set()

    def holding(self, addresses: Iterable[int]) -> list[int]:
        """The tensors in which any of the addresses lie."""
        starts, ends = self._spans
        found = ((bisect.bisect(starts, address) - 1, address) for address in addresses)
        return [starts[at] for at, address in found if at >= 0 and address < ends[at]]

    def forget(self) -> None:
        self.writes += 1

    def doubt(self, start: int) -> None:
        self._sums.pop(start, None)

    def lend(self, start: int) -> None:
        self._lent.add(start)
        self.doubt(start)

    def cover(self, tensors: Sequence[Tensor]) -> list[int]:
        """Follows what happens to `tensors` from now on. Returns their addresses."""
        addresses = list(map(_tensor_address, tensors))
        if addresses != self._covered:
            _observe_paddle()
            _watches.add(weakref.ref(self, _watches.discard))
            held = zip(addresses, tensors, strict=True)
            ends = {at: at + tensor.size * tensor.element_size() for at, tensor in held if at}
            self._spans = sorted(ends), [ends[at] for at in sorted(ends)]
            self._lent.intersection_update(ends)
            self._covered = addresses
        return addresses

    def look(self, tensors: Sequence[Tensor], own_holders: int = 1, may_wait: bool = True) -> Any:
        """Differs once the tensors have been written. It is for one thread at a time.

        It comes before they are read, so a write during the reading shows in the next look.
        Reading a sample waits for a GPU. Unless it `may_wait`, the last sample stands while nothing
        else shows a write.
        """
        versions = [tensor.inplace_version for tensor in tensors]
        addresses, writes = self.cover(tensors), self.writes
        samples, holders = fingerprint(tensors, whole=False)
        signs: Any = addresses, writes, versions
        would_wait = not (may_wait or samples.place.is_cpu_place())
        stands = would_wait and self._signs is not None and signs == self._signs[:-1]
        signs = self._signs if stands else (*signs, download(samples).tobytes())
        if signs != self._signs:
            self._sums, self._signs = {}, signs
        exposed = {*self._lent, *itertools.compress(addresses, (holders > own_holders).tolist())}
        for start in exposed:
            self.doubt(start)
        sums = dict(self._sums)
        if unread := {at: t for at, t in zip(addresses, tensors, strict=True) if at not in sums}:
            rows, _ = fingerprint(list(unread.values()), whole=True)
            sums.update(zip(unread, map(bytes, download(rows)), strict=True))
            self._sums.update({at: sums[at] for at in unread if at not in exposed})
        return signs, sums
