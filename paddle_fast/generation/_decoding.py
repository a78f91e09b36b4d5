"""Adds a batch to its model's running batch, and reads the rows' hypotheses as they come."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Literal

import paddle

from ..base._devices import is_cpu
from ..engine import _core
from ..engine._calls import add_request, in_step
from ..engine._collectives import agree
from ..engine._interruption import from_handler
from ..engine._requests import Delivery
from ..engine._session import FOREVER, Hypothesis, Session
from ._batch import Batch
from ._sessions import session_for_call

# The most live beams of one call on the CPU. Beyond about 128 a step is bound by arithmetic, and
# only memory grows; this leaves room for many cores, and runs ordinary batches in one piece.
_LIVE_BEAMS = 512
# Rows that take turns have at most this many source tokens live for each of those beams.
_TOKENS_PER_BEAM = 32

_ROW = re.compile(r"^row (\d+)")

Finished = dict[int, list[Hypothesis]]  # the hypotheses of some rows, by row


def _beams_that_fit(batch: Batch) -> int:
    """How many beams fit in half of the memory, if each reaches its limit and shares nothing.

    A split model's ranks must start the same rows, so they cannot go by the memory that is in use.
    """
    model, search, width = batch.model, batch.options.search, batch.sources.mask.shape[1]
    memory = _core.limit("MEGABYTES") * 10**6
    if isinstance(place := model.place, paddle.CUDAPlace):
        cuda = paddle.device.cuda
        free = cuda.get_device_properties(place).total_memory - cuda.memory_allocated(place)
        memory = min(memory, free)
    tokens = width + max(search.max_new_tokens, default=0) + width * search.relative_length
    tokens = min(tokens, search.max_positions or tokens)
    # The search keeps about 40 bytes for each token, and each beam has its logits.
    size = tokens * (model.facts.token_bytes + 40) + 4 * model.profile.vocabulary
    return agree({}, proposal=min(max(memory // 2 // size, 1), 2**28))


class Run:
    """A batch in progress. It stops when it is closed, or when this object goes."""

    def __init__(
        self,
        batch: Batch,
        deliver: Literal["rows", "tokens", "whole"],
        *,
        session: Session | None = None,
        live_beams: int | None = None,
        hold: bool = False,
        timeout_ms: int | None = None,
        name: Callable[[int], str] = "row {}".format,
    ) -> None:
        """`name` makes what an error calls a row."""
        self.batch, self._name = batch, name
        model, copies = batch.model, batch.options.copies
        if copies > 1:
            batch.check()  # The request numbers its rows otherwise than the caller does.
        beams = len(batch) * copies * batch.options.search.num_beams
        takes_turns = is_cpu(model.place) and deliver != "tokens" and beams > _LIVE_BEAMS
        live_beams = live_beams or (_LIVE_BEAMS if takes_turns else None)
        live_tokens = live_beams and live_beams * _TOKENS_PER_BEAM
        if model.profile.split:
            live_beams = min(live_beams or 2**28, _beams_that_fit(batch))
        delivery = Delivery(deliver, live_beams, live_tokens, hold or None, timeout_ms)
        fields = batch.request().fields() | delivery._asdict()
        try:
            with in_step(model.description, model.weights[0], fields):
                self.request = add_request(session or session_for_call(model), fields)
        except MemoryError as error:
            raise self._explained(error) from None

    def _explained(self, error: MemoryError | FloatingPointError) -> Exception:
        if from_handler(error) or type(error) not in (MemoryError, FloatingPointError):
            return error
        options = self.batch.options
        message = _ROW.sub(lambda row: self._name(int(row[1]) // options.copies), str(error))
        if isinstance(error, MemoryError) and (file := options.length_from):
            message += (
                f"; the length comes from the model's {file}, and max_new_tokens overrides it"
            )
        return type(error)(message)

    def read(self, milliseconds: int) -> list[tuple[int, Hypothesis]]:
        """What the request's rows have gained. Each of the caller's rows is `copies` of them."""
        model = self.batch.model
        try:
            with in_step(model.description, model.weights[0], {"wait": milliseconds}):
                return self.request.read(milliseconds)
        except (MemoryError, FloatingPointError) as error:
            raise self._explained(error) from None

    def rows(self, milliseconds: int = FOREVER) -> Iterator[Finished]:
        """Yields the caller's rows that have finished, about this often."""
        options, left = self.batch.options, len(self.batch)
        copies, count = options.copies, options.copies * options.search.returned
        begun: dict[int, list[tuple[int, Hypothesis]]] = {}
        while left:
            finished = {}
            for copy, hypothesis in self.read(milliseconds):
                (found := begun.setdefault(row := copy // copies, [])).append((copy, hypothesis))
                if len(found) == count:
                    finished[row] = [h for _, h in sorted(begun.pop(row), key=lambda each: each[0])]
            left -= len(finished)
            yield finished

    def all_rows(self) -> Finished:
        return {row: found for finished in self.rows() for row, found in finished.items()}

    def close(self) -> None:
        self.request.release()


def decode_batch(batch: Batch) -> Finished:
    run = Run(batch, "rows")
    try:
        return run.all_rows()
    finally:
        run.close()
