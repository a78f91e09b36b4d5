"""Makes a model's own `generate` run in the op, for `accelerate`."""

from __future__ import annotations

import functools
import inspect
import warnings
from dataclasses import replace
from typing import Any, cast

import numpy as np
import paddle
from paddle import Tensor, nn

from ...base._devices import place_of
from ...base._tensors import to_tensor
from ...engine._interruption import from_handler
from ...engine._library import load_ops
from ...engine._split import WHOLE
from ...families._registry import PADDLE_FAMILIES
from ...generation import _model_object, _shipped
from ...generation._batch import make_batch
from ...generation._decoding import decode_batch
from ...generation._loaded import Loaded
from ...generation._prepare import prepare
from ...generation._results import Generation, collect
from ...weights._structure import Structure
from ...weights._writes import WriteTracker, packing
from .._plain import has_active_dropout
from ._arguments import Call, read_call
from ._prompts import padding_ids, read_inputs, refuse_ngrams_of_padding

_ATTRIBUTE = "_fused_generate"


def _has_active_dropout(model: Any) -> bool:
    """Some of these models call dropout as a function, so only their settings show it."""
    rates = (rate for key, rate in vars(model.config).items() if "dropout" in key)
    by_settings = any(isinstance(rate, float) and rate > 0 for rate in rates)
    return model.training and (by_settings or has_active_dropout(model))


class _FusedGenerate:
    """Keeps a model's packed copies, which are made again when its parameters are written.

    The model owns this object, so it is passed in each time: a reference to it would be a cycle.
    """

    def __init__(self, kind: type, precision: str | None) -> None:
        self._kind, self._precision = kind, precision
        self._tracker = WriteTracker()
        self._structure: Structure | None = None
        self._parameters: list[Tensor] = []
        self._lora_scales: dict[str, float] = {}
        self._packed: tuple[object, Loaded] | None = None
        self._warned: set[str] = set()
        load_ops()
        _divert(kind)

    def __reduce__(self) -> tuple[object, ...]:
        return _FusedGenerate, (self._kind, self._precision)

    def warn_once(self, reason: str) -> None:
        # The numbers in a reason may differ from call to call.
        if (kind := "".join(filter(str.isalpha, reason))) not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"generate runs without the fused op: {reason}", stacklevel=3)

    def _loaded(self, layer: nn.Layer) -> Loaded:
        """Returns the model with its parameters' present values."""
        _shipped.require_own_methods(layer)
        with packing:
            if self._structure is None or not self._structure.matches(layer):
                _shipped.require_as_shipped(layer)
                tensors = _model_object.parameters(layer).values()
                self._parameters = list({id(tensor): tensor for tensor in tensors}.values())
                self._lora_scales = _model_object.lora_scales(layer)
                self._structure = Structure(layer)
            state = self._tracker.snapshot(self._parameters), self._lora_scales
            if self._packed is None or self._packed[0] != state:
                self._packed = None  # The old copies are freed before the new ones are made.
                place, precision = place_of(self._parameters[0]), self._precision or "lossless"
                checkpoint = _model_object.read_object(layer)
                self._packed = state, prepare(checkpoint, precision, place, None, WHOLE)
            return self._packed[1]

    def run(self, layer: nn.Layer, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Raises a TypeError or a ValueError for a call that the op cannot serve."""
        if not paddle.in_dynamic_mode():
            raise TypeError("it is being traced; export what paddle_fast.load makes of the model")
        if _has_active_dropout(layer):
            raise ValueError("the model is in training mode, with dropout; call its eval() first")
        model, call = self._loaded(layer), read_call(layer, given)
        sources, options = read_inputs(layer, model, call), dict(call.options)
        # The libraries force this token only after a history of one.
        if not model.profile.decoder_only or sources.mask.shape[1] == 1:
            options["forced_bos_token_id"] = call.forced_bos_token_id
        profile = replace(
            model.profile, defaults=options, lacking={}, last_id=call.forced_eos_token_id
        )
        batch = make_batch(model, profile, sources, {})
        if profile.decoder_only and options["repetition_penalty"] != 1:
            search = replace(batch.options.search, penalised_id=padding_ids(sources))
            batch = replace(batch, options=replace(batch.options, search=search))
        made = collect(batch, decode_batch(batch))
        if profile.decoder_only and options["no_repeat_ngram_size"]:
            refuse_ngrams_of_padding(sources, made, options)
        ids, scores = _as_arrays(made, call)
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
        if not ids:
            raise ValueError("the forced tokens leave fewer hypotheses than num_return_sequences")
        if reason == "length" and len(ids) < call.options["max_new_tokens"]:
            raise ValueError(
                f"an output needs more than the {len(ids)} tokens that there is room for"
            )
    padded = np.full((len(rows), max(map(len, rows))), call.pad_token_id or 0, np.int64)
    for row, ids in zip(padded, rows, strict=True):
        row[: len(ids)] = ids
    return padded, np.array(made.scores, np.float32).reshape(-1, 1)


@functools.cache
def _divert(kind: Any) -> None:
    """Wraps the class's `generate`, which stays as it is for a model that is not accelerated.

    The wrapper is not on the model, so a user's override of `generate` still runs, and reaches it.
    """
    own, signature = kind.generate, inspect.signature(kind.generate)

    @functools.wraps(own)
    def generate(model: nn.Layer, *arguments: object, **keywords: object) -> object:
        if fused := vars(model).get(_ATTRIBUTE):
            try:
                return fused.run(model, signature.bind(model, *arguments, **keywords).arguments)
            except (TypeError, ValueError) as error:
                if from_handler(error):
                    raise
                reason = str(error)
            fused.warn_once(reason)
        return own(model, *arguments, **keywords)

    kind.generate = generate


def can_fuse_generate(layer: Any) -> bool:
    return bool(_shipped.library_class(layer)) and layer.config.model_type in PADDLE_FAMILIES


def fuse_generate(model: nn.Layer, precision: str | None) -> None:
    vars(model)[_ATTRIBUTE] = _FusedGenerate(cast(type, _shipped.library_class(model)), precision)


def restore_generate(layer: nn.Layer) -> None:
    vars(layer).pop(_ATTRIBUTE, None)
