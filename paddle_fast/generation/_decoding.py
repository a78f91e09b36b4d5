"""Runs one request in the core, slice by slice, and reads its hypotheses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from paddle import Tensor

from ..base._devices import download
from ..engine._calls import FINISH_REASONS, Decoded, fusion_decoding
from ..engine._interruption import from_handler
from ..engine._requests import GenerateRequest, Slice
from ._caches import Caches
from ._loaded import Loaded
from ._options import Resolved


class Hypothesis(NamedTuple):
    ids: list[int]
    log_probabilities: list[float]
    score: float
    finish_reason: str | None  # None while its row is still running


class Outputs:
    """A slice's results, on the host. Its rows are the caller's, each with all its copies."""

    def __init__(self, decoded: Decoded, copies: int) -> None:
        # A NumPy call takes about 10 microseconds once the op has emptied the processor's caches,
        # so what is small becomes a list at once.
        self._status = download(decoded.status).tolist()
        self._lengths = download(decoded.lengths).tolist()
        self._scores = download(decoded.scores).tolist()
        self._ids, self._values = download(decoded.ids), download(decoded.log_probabilities)
        self._copies = copies

    @property
    def running_copies(self) -> int:
        return sum(not reasons[0] for reasons in self._status)

    @property
    def first_length(self) -> int:
        return self._lengths[0][0] if self._lengths else 0

    def running(self) -> list[bool]:
        rows = range(len(self._status) // self._copies)
        return [any(0 in self._status[copy] for copy in self._copies_of(row)) for row in rows]

    def _copies_of(self, row: int) -> range:
        return range(row * self._copies, (row + 1) * self._copies)

    def hypotheses(self, row: int, start: int = 0) -> list[Hypothesis]:
        """The row's hypotheses, best first, without their first `start` tokens."""
        return [
            Hypothesis(
                self._ids[copy, k, start:end].tolist(),
                self._values[copy, k, start:end].tolist(),
                self._scores[copy][k],
                FINISH_REASONS[self._status[copy][k]],
            )
            for copy in self._copies_of(row)
            for k, end in enumerate(self._lengths[copy])
        ]


@contextlib.contextmanager
def naming_the_length(options: Resolved) -> Iterator[None]:
    """Tells a caller who gave no length limit that the checkpoint's is what takes the memory."""
    try:
        yield
    except MemoryError as error:
        if options.length_from is None or from_handler(error):
            raise
        raise MemoryError(
            f"{error}; the length comes from the model's {options.length_from}, and max_new_tokens "
            "overrides it"
        ) from None


class Run:
    """A generation in progress. Nothing is computed between its slices."""

    def __init__(
        self,
        model: Loaded,
        options: Resolved,
        request: GenerateRequest,
        caches: Caches | None = None,
    ) -> None:
        self._model, self._options, self.request = model, options, request
        self._caches, self._planes = (caches.tensors, caches.planes) if caches else ([], [])
        self._state: Tensor | None = None
        self._made = 0  # the tokens of the first row so far

    def advance(self, until: Slice) -> Outputs:
        model = self._model
        while True:
            request = self.request._replace(slice=(asked := until._replace(state=self._state)))
            if model.drafter:
                request = model.drafter.add_to(model, request, self._made)
            with naming_the_length(self._options):
                decoded = fusion_decoding(
                    model.description, model.weights, request, self._caches, self._planes
                )
            if self._state is None:
                self._state = decoded.state
            outputs = Outputs(decoded, self._options.copies)
            self._made = outputs.first_length
            if request.slice is asked or not outputs.running_copies:
                return outputs

    def slices(self, milliseconds: int) -> Iterator[Outputs]:
        while True:
            yield (outputs := self.advance(Slice(milliseconds)))
            if not outputs.running_copies:
                return
