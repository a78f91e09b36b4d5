"""The model as one step of the user's own loop: tokens in, logits out, with or without caches."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..base import _checks
from ..base._dtypes import DTYPES
from ..base._tensors import require_eager_mode
from ..engine._calls import fusion_forward
from ..engine._interruption import from_handler
from ..engine._requests import ForwardRequest
from . import _own_loop_inputs
from ._caches import Caches
from ._loaded import Loaded


def _dtype_name(dtype: object) -> str:
    """The name of a dtype that is given by its name, or as Paddle's or NumPy's object."""
    for name, own in DTYPES.items():
        forms = (name, own, own.type, getattr(paddle, name))
        if any(type(dtype) is type(form) and dtype == form for form in forms):
            return name
    raise ValueError(f"dtype is {dtype!r}; it must be one of {', '.join(DTYPES)}")


class OwnLoop:
    def __init__(self, model: Loaded) -> None:
        if not model.profile.decoder_only:
            raise TypeError(
                "this model has an encoder, and only a decoder-only model can be called or keep "
                "caches; use generate"
            )
        if model.facts.bidirectional_prompts:
            raise TypeError(
                "this model's prompt has token types and sees itself whole, so it cannot be called "
                "or keep caches; use generate"
            )
        self._model, self._profile = model, model.profile
        self._caches: Caches | None = None
        self._written = np.zeros((0, 0), bool)

    def setup_caches(self, batch_size: int, dtype: object, max_seq_len: int | None) -> None:
        batch, limit = _checks.integer("batch_size", batch_size, 1), self._profile.max_positions
        length = limit if max_seq_len is None else max_seq_len
        capacity = _checks.integer("max_seq_len", length, 1, limit)
        name = None if dtype is None else _dtype_name(dtype)
        caches = Caches(self._model, batch, capacity, name)
        self._caches, self._written = caches, np.zeros((batch, capacity), bool)

    def reset_caches(self) -> None:
        if self._caches is None:
            raise RuntimeError("there are no caches to reset; call setup_caches first")
        self.setup_caches(self._caches.batch, self._caches.dtype, self._caches.capacity)

    def forward(self, tokens: object, mask: object, input_pos: object) -> Tensor:
        require_eager_mode("a model can be called", "for a graph, use export")
        if self._caches is None:
            return self._run(
                _own_loop_inputs.without_caches(self._profile, tokens, mask, input_pos)
            )
        written = self._written  # A signal handler may reset the caches during the pass.
        request, after = _own_loop_inputs.with_caches(
            self._profile, written, tokens, mask, input_pos
        )
        slots = np.asarray(request.places)
        self._caches.used = max(self._caches.used, int(slots.max()) + 1)
        try:
            logits = self._run(request, self._caches)
            written[:] = after
        except BaseException as error:
            # Bad input is refused before anything is written. Any other error, also a lack of
            # memory, may come when only some of the layers have been.
            if from_handler(error) or not isinstance(error, ValueError):
                np.put_along_axis(written, slots, False, axis=1)
            raise
        return logits

    def _run(self, request: ForwardRequest, caches: Caches | None = None) -> Tensor:
        model, request = self._model, request._replace(threads=self._model.threads)
        tensors, planes = (caches.tensors, caches.planes) if caches else ([], [])
        return fusion_forward(model.description, model.weights, request, tensors, planes)[0]
