"""Runs one request in the core, slice by slice, and reads its hypotheses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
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
        status = download(decoded.status)
        shape = len(status) // copies, copies * status.shape[1]
        self.running_copies = np.count_nonzero(status[:, 0] == 0)
        self._status = status.reshape(shape)
        self._lengths = download(decoded.lengths).reshape(shape)
        self._scores = download(decoded.scores).reshape(shape)
        ids, values = download(decoded.ids), download(decoded.log_probabilities)
        self._ids, self._values = (a.reshape(*shape, a.shape[2]) for a in (ids, values))

    def running(self) -> list[bool]:
        return (self._status == 0).any(1).tolist()

    def hypotheses(self, row: int, start: int = 0) -> list[Hypothesis]:
        """The row's hypotheses, best first, without their first `start` tokens."""
        ids, values = self._ids[row], self._values[row]
        columns = (array[row].tolist() for array in (self._lengths, self._scores, self._status))
        return [
            Hypothesis(
                ids[k, start:end].tolist(), values[k, start:end].tolist(), score, FINISH_REASONS[i]
            )
            for k, (end, score, i) in enumerate(zip(*columns, strict=True))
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

    def advance(self, until: Slice) -> Outputs:
        model, request = self._model, self.request._replace(slice=until._replace(state=self._state))
        with naming_the_length(self._options):
            decoded = fusion_decoding(
                model.description, model.weights, request, self._caches, self._planes
            )
        if self._state is None:
            self._state = decoded.state
        return Outputs(decoded, self._options.copies)

    def slices(self, milliseconds: int) -> Iterator[Outputs]:
        while True:
            yield (outputs := self.advance(Slice(milliseconds)))
            if not outputs.running_copies:
                return
