"""Fills the core's table of collectives from paddle.distributed, and keeps the ranks in step."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.communication.group import Group

from ..base._devices import Place, download, is_cpu
from . import _core, _interruption, _prefix_store
from ._barrier import MonitoredBarrier

# The launcher shows the log of the first rank that it finds ended. A rank that has only lost a peer
# waits this many seconds before it raises, so that the log shown is that of the peer.
_GRACE = 5

_groups: dict[tuple[range, str], Group] = {}  # by members and back end

# Only one thread may run collectives at a time, since two threads' would interleave.
_lock = threading.RLock()


def _group(members: range, backend: str) -> Group:
    """Makes a group on its first use. Every rank must make every group, in the same order."""
    if (members, backend) not in _groups:
        prefix = f"paddle_fast/groups/{len(_groups)}"
        with _prefix_store.under(prefix) if backend == "gloo" else contextlib.nullcontext():
            _groups[members, backend] = dist.new_group(list(members), backend)  # type: ignore[arg-type]
    return _groups[members, backend]


@contextlib.contextmanager
def _explaining_a_lost_peer() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Paddle passes on whatever the transport throws.
        time.sleep(_GRACE)
        raise RuntimeError(
            f"rank {dist.get_rank()} cannot reach the others; one has probably ended, and its log "
            f"says why ({error})"
        ) from error


@functools.cache
def _barrier() -> MonitoredBarrier:
    store = paddle.base.core.create_or_get_global_tcp_store()
    return MonitoredBarrier(store, dist.get_rank(), dist.get_world_size())


def connect_barrier() -> None:
    """Once this is done, an exchange or `require_all_ranks` raises if a rank has gone."""
    with _lock, _explaining_a_lost_peer():
        _barrier()


def require_all_ranks() -> None:
    """Raises if a rank has gone. Long work between two exchanges should call this."""
    with _lock, _explaining_a_lost_peer():
        _barrier().check()


def _gather_equal(own: np.ndarray) -> np.ndarray:
    """Gathers an array of the same size from every rank, on the CPU whatever the model's device."""
    every = np.empty((dist.get_world_size(), own.size), own.dtype)
    gathered, sent = [
        paddle.base.core.eager.Tensor(value=a.ravel(), place=paddle.CPUPlace(), zero_copy=True)
        for a in (every, own)
    ]
    with _explaining_a_lost_peer():
        _barrier().wait()
        dist.stream.all_gather(gathered, sent, group=_group(range(len(every)), "gloo"))
    return every


def gather(own: np.ndarray) -> list[np.ndarray]:
    """Returns every rank's array, flattened. Their sizes may differ."""
    with _lock:
        sizes = _gather_equal(np.array([own.size], np.int64))[:, 0]
        every = _gather_equal(np.resize(own, max(sizes.max(), 1)))
    return [values[:size] for values, size in zip(every, sizes, strict=True)]


def join_attentions(own: Tensor, tensor_ranks: int) -> Tensor:
    """Joins each rank's layers and heads into the cross attentions [layers, B, K, heads, T, S]."""
    layers = gather(np.array(own.shape[:1]))
    shares = zip(gather(download(own)), layers, strict=True)
    parts = [share.reshape(count[0], *own.shape[1:]) for share, count in shares]
    firsts = range(0, len(parts), tensor_ranks)
    stages = [np.concatenate(parts[i : i + tensor_ranks], 3) for i in firsts]
    return paddle.to_tensor(np.concatenate(stages), place=own.place)


def _summary(value: object) -> str:
    if isinstance(value, paddle.Tensor | np.ndarray):
        array = value if isinstance(value, np.ndarray) else download(value)
        return f"{list(array.shape)} with the checksum {_checksum(array.tobytes()):x}"
    text = repr(value)
    return (
        text if len(text) < 60 else f"{text[:40]}... with the checksum {_checksum(text.encode()):x}"
    )


def _checksum(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "little")


def agree(facts: Mapping[str, object], proposal: int = 0) -> int:
    """Raises on every rank unless all have the same facts. Returns the first rank's `proposal`."""
    text = json.dumps({k: _summary(v) for k, v in facts.items() if v is not None}, sort_keys=True)
    with _lock:
        every = _gather_equal(np.array([_checksum(text.encode()), proposal], np.int64))
        (odd,) = np.nonzero(every[:, 0] != every[0, 0])
        if not odd.size:
            return int(every[0, 1])
        texts = gather(np.frombuffer(text.encode(), np.uint8))
    first, other = (json.loads(texts[rank].tobytes()) for rank in (0, odd[0]))
    key = next(key for key in [*facts, *first, *other] if first.get(key) != other.get(key))
    raise ValueError(
        f"the ranks disagree: {key} is {first.get(key)} on rank 0 and {other.get(key)} on rank "
        f"{odd[0]}; every rank must make the same calls with the same arguments"
    )


class _InterruptionVote:
    """Makes all ranks leave a call at the same collective when any of them is interrupted.

    A rank that left alone would leave the others waiting. The ranks have no common clock, so they
    vote after a count of the sums that they all join, and agree on the next count as they do.
    """

    _SECONDS = 0.2  # The time between votes that the count aims at.
    _FIRST_FLOATS = 1 << 14  # The first vote comes once about this many floats have been summed.

    def __init__(self, raised: list[BaseException]) -> None:
        self._raised, self._since = raised, time.monotonic()
        self._sums = self._due = 0

    def before_sum(self, floats: int) -> None:
        self._sums += 1
        self._due = self._due or max(1, self._FIRST_FLOATS // floats)
        if self._sums < self._due:
            return
        growth = min(4, self._SECONDS / (time.monotonic() - self._since))
        votes = _gather_equal(np.array([len(self._raised), max(1, self._due * growth)], np.int64))
        if (interrupted := np.flatnonzero(votes[:, 0])).size:
            raise RuntimeError(f"rank {interrupted[0]} was interrupted, so all ranks left the call")
        self._sums, self._due, self._since = 0, int(votes[:, 1].min()), time.monotonic()


class _Exchange:
    """Implements paddle_fast.h's pf_collectives for one op call. Each method returns its result."""

    def __init__(self, place: paddle.base.libpaddle.Place, vote: _InterruptionVote) -> None:
        self._vote = vote
        self._place, self._on_gpu = place, place.is_gpu_place()
        self._tensors: dict[tuple[int, bool], Tensor] = {}
        self.failure: BaseException | None = None

    def _tensor(self, count: int, gathered: bool) -> Tensor:
        if (count, gathered) not in self._tensors:
            if len(self._tensors) > 8:  # Sizes change as rows finish.
                self._tensors.clear()
            self._tensors[count, gathered] = paddle._C_ops.empty(
                [count], paddle.float32, self._place
            )
        return self._tensors[count, gathered]

    def _run(
        self, collective: Callable[..., object], members: range, result: Tensor, *more: object
    ) -> Tensor:
        group = _groups[members, "nccl" if self._on_gpu else "gloo"]
        with _explaining_a_lost_peer():
            collective(result, *more, group=group, use_calc_stream=self._on_gpu)
        return result

    def buffer(self, count: int) -> Tensor:
        self._count, self._buffer = count, self._tensor(count, False)
        return self._buffer

    def sum(self, members: range) -> Tensor:
        if len(members) == dist.get_world_size():
            self._vote.before_sum(self._count)
        return self._run(dist.stream.all_reduce, members, self._buffer)

    def gather(self, members: range) -> Tensor:
        every = self._tensor(self._count * len(members), True)
        return self._run(dist.stream.all_gather, members, every, self._buffer)

    def broadcast(self, members: range) -> Tensor:
        return self._run(dist.stream.broadcast, members, self._buffer, members[-1])

    def send(self, members: range) -> Tensor:
        """Uses a group of two, since gloo matches a send by each side's count of group calls."""
        pair = members[members.index(dist.get_rank()) :][:2]
        return self._run(dist.stream.send, pair, self._buffer, pair[1])

    def receive(self, members: range) -> Tensor:
        pair = members[members.index(dist.get_rank()) - 1 :][:2]
        return self._run(dist.stream.recv, pair, self._buffer, pair[0])


_current: _Exchange  # It belongs to the thread that holds `_lock`.


def _callback(name: str, argument: int | range) -> int | None:
    try:
        return getattr(_current, name)(argument).data_ptr()
    except BaseException as error:  # Nothing can be raised through the core.
        _current.failure = error
        return None


@functools.cache
def _installed_table() -> _core.Collectives:
    table = _core.Collectives(_callback)
    # Several copies of the core may be loaded. Its bare name finds the one that the ops found.
    table.install(ctypes.CDLL(_core.LIBRARY.name))
    return table


def connect(groups: Iterable[range], place: Place) -> None:
    """Makes the groups that a model's calls will name."""
    for members in groups:
        _group(members, "gloo" if is_cpu(place) else "nccl")


@contextlib.contextmanager
def together(facts: Mapping[str, object], weight: Tensor) -> Iterator[None]:
    """Wraps an op call of a split model, after checking that all ranks pass the same `facts`."""
    global _current
    if not paddle.in_dynamic_mode():
        raise ValueError(
            "a model that is split across ranks runs only in eager mode; to export it or make a "
            "static graph, load it in one process"
        )
    with _lock:
        _installed_table()
        agree(facts)
        with _interruption.postponed() as raised:
            _current = _Exchange(weight.place, _InterruptionVote(raised))
            try:
                yield
            except RuntimeError as error:
                raise _current.failure or error from None
            finally:
                del _current
