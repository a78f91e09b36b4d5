"""What `accelerate` puts in place of a model's own `generate`."""

from __future__ import annotations

import inspect
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from ...base._devices import place_of
from ...base._tensors import to_tensor
from ...engine._interruption import from_handler
from ...engine._library import load_ops
from ...engine._split import WHOLE
from ...generation import _model_object
from ...generation._batch import make_batch
from ...generation._loaded import Loaded
from ...generation._prepare import prepare
from ...generation._results import Generation, collect
from ...generation._scheduler import decode_batch
from ...weights._structure import Structure
from ...weights._writes import Snapshot, WriteTracker, packing
from ._arguments import Call, read_call
from ._prompts import padding_ids, read_sources


def _has_active_dropout(model: Any) -> bool:
    """Some of these models call dropout as a function, so only their settings show it."""
    rates = (rate for key, rate in vars(model.config).items() if "dropout" in key)
    return any(isinstance(rate, float) and rate > 0 for rate in rates) and model.training


class FusedGenerate:
    """Runs in one op from packed copies, which are made again when the parameters are written."""

    def __init__(self, model: nn.Layer, precision: str | None) -> None:
        self._model: Any = model
        self._precision = precision
        self._tracker = WriteTracker()
        self._structure: Structure | None = None
        self._parameters: list[Tensor] = []
        self._packed: tuple[Snapshot, Loaded] | None = None
        self._warned: set[str] = set()
        load_ops()

    def __reduce__(self) -> tuple[object, ...]:
        return FusedGenerate, (self._model, self._precision)

    def loaded(self) -> Loaded:
        """Returns the model with its parameters' present values."""
        model = self._model
        with packing:
            if self._structure is None or not self._structure.matches(model):
                _model_object.require_as_shipped(model)
                tensors = _model_object.parameters(model).values()
                self._parameters = list({id(tensor): tensor for tensor in tensors}.values())
                self._structure = Structure(model)
            snapshot = self._tracker.snapshot(self._parameters)
            if self._packed is None or self._packed[0] != snapshot:
                self._packed = None  # The old copies are freed before the new ones are made.
                place, precision = place_of(self._parameters[0]), self._precision or "lossless"
                self._packed = (
                    snapshot,
                    prepare(_model_object.read_object(model), precision, place, None, WHOLE),
                )
            return self._packed[1]

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        own = type(self._model).generate
        try:
            given = inspect.signature(own).bind(self._model, *arguments, **keywords).arguments
            return self._generate(given)
        except (TypeError, ValueError) as error:
            if from_handler(error):
                raise
            reason = str(error)
        # The numbers in a reason may differ from call to call.
        if (kind := "".join(filter(str.isalpha, reason))) not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"generate runs without the fused op: {reason}", stacklevel=2)
        return own(self._model, *arguments, **keywords)

    def _generate(self, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if not paddle.in_dynamic_mode():
            raise TypeError("it is being traced; export what paddle_fast.load makes of the model")
        if _has_active_dropout(self._model):
            raise ValueError("the model is in training mode, with dropout; call its eval() first")
        call, model = read_call(self._model, given), self.loaded()
        sources = read_sources(self._model, model, call)
        profile = replace(
            model.profile, defaults=call.options, lacking={}, last_id=call.forced_eos_token_id
        )
        batch = make_batch(model, profile, sources, {})
        if profile.decoder_only and call.options["repetition_penalty"] != 1:
            search = replace(batch.options.search, penalised_id=padding_ids(sources))
            batch = replace(batch, options=replace(batch.options, search=search))
        ids, scores = _as_arrays(collect(batch, decode_batch(batch)), call)
        if not call.trunc_input:
            before = sources.source if profile.decoder_only else sources.start_ids
            assert before is not None
            before = before.reshape(len(batch), -1)
            ids = np.hstack([before.repeat(len(ids) // len(batch), axis=0), ids])
        return to_tensor(ids, model.place), to_tensor(scores, model.place)


def _as_arrays(made: Generation, call: Call) -> tuple[np.ndarray, np.ndarray]:
    """Returns int64 ids [hypotheses, length], padded on the right, and scores [hypotheses, 1]."""
    rows = [ids for row in made.sequences for ids in row]
    reasons = (reason for row in made.finish_reasons for reason in row)
    for ids, reason in zip(rows, reasons, strict=True):
        if reason == "length" and len(ids) < call.options["max_new_tokens"]:
            raise ValueError(
                f"an output needs more than the {len(ids)} tokens that there is room for"
            )
    padded = np.full((len(rows), max(map(len, rows))), call.pad_token_id or 0, np.int64)
    for row, ids in zip(padded, rows, strict=True):
        row[: len(ids)] = ids
    return padded, np.array(made.scores, np.float32).reshape(-1, 1)
