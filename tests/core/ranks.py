"""Runs a split model's ranks as processes, with collectives made of queues. Needs no Paddle."""

import multiprocessing
import traceback

import numpy as np

from benchmarks.driver import Core
from paddle_fast.engine._core import Collectives
from paddle_fast.engine._description import serialise
from paddle_fast.engine._split import Split
from paddle_fast.weights._formats import format_rule
from paddle_fast.weights._packing import pack
from paddle_fast.weights._sharding import SlicedArrays, share


class Rank:
    def __init__(self, core, split, queues):
        self.core, self.split, self._queues = core, split, queues
        self.log = []  # each collective's name and its buffer's size
        self._table = Collectives(self._answer)
        self._table.install(core._library)

    def model(self, records, state, precision="float32"):
        own = share(records, self.split)
        description, weights = serialise(own, format_rule=format_rule(precision))
        return description, [
            self.core.put(a) for a in pack(weights, SlicedArrays(state), precision)
        ]

    def _answer(self, name, argument):
        if name == "buffer":
            self._buffer = self.core.empty([argument], np.float32)
            return self._buffer.pointer
        assert argument in self.split.groups()
        self._buffer.check_guards()
        own, me = self._buffer.read(), self.split.rank
        self.log.append((name, own.size))
        targets, sources = {
            "send": ([me + argument.step], []),
            "receive": ([], [me - argument.step]),
            "broadcast": (argument if me == argument[-1] else [], argument[-1:]),
        }.get(name, (argument, argument))
        for target in targets:
            self._queues[me][target].put(own)
        parts = [self._queues[source][me].get(timeout=60) for source in sources] or [own]
        self._result = self.core.put(np.concatenate(parts) if name == "gather" else sum(parts))
        return self._result.pointer


def _run(paths, split, queues, work, results):
    try:
        results.put((split.rank, work(Rank(Core(*paths), split, queues))))
    except Exception:
        results.put((None, traceback.format_exc()))


def on_every_rank(core, tensor, stages, work):
    """Returns `work(rank)` of each rank. `work` is pickled, so it must be a top-level function."""
    context, world = multiprocessing.get_context("spawn"), range(tensor * stages)
    queues, results = [[context.Queue() for _ in world] for _ in world], context.Queue()
    processes = [
        context.Process(
            target=_run, args=(core.paths, Split(tensor, stages, rank, 2), queues, work, results)
        )
        for rank in world
    ]
    found = {}
    try:
        for process in processes:
            process.start()
        for _ in world:
            rank, result = results.get(timeout=300)
            assert rank is not None, result
            found[rank] = result
    finally:
        for process in processes:
            process.kill()
    return [found[rank] for rank in world]
