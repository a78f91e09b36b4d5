"""What drafts for a lone sequence: a smaller model, or a quantised copy of the decoder."""

from __future__ import annotations

import math
import operator
import os
import threading
from dataclasses import replace

from paddle import Tensor

from ..base._devices import is_cpu
from ..base._dtypes import STORED_DTYPES
from ..base._tensors import dtype_name
from ..engine import _core
from ..engine._calls import copy_decoder
from ..engine._interruption import from_handler
from ..engine._requests import DraftModel, GenerateRequest, Slice
from ._loaded import Loaded

# Smaller weights stay in the processor's cache, where a step is not bound by reading them.
_FEWEST_BYTES = 32 << 20
# Making the copy takes up to 50 steps, and it saves a third of each later one. A process that makes
# one short reply would lose by it, so a model's first generation waits for this many tokens, and
# pauses this often to count them.
_FIRST_TOKENS, _SLICE_MS = 128, 250
_FEWEST_TOKENS = 16  # A later generation makes the copy if it may have this many.
# A model and its draft model may differ in this share of their tokens, such as those of a chat.
_DIFFERENT_TOKENS = 0.01


def _is_lone(request: GenerateRequest) -> bool:
    return request.options.num_beams == 1 and request.sources.first.shape[0] == 1


class _SmallerModel:
    def __init__(self, model: Loaded) -> None:
        self._model = replace(model, drafter=None)

    def add_to(self, model: Loaded, request: GenerateRequest, made: int) -> GenerateRequest:
        if not _is_lone(request):
            return request
        return request._replace(draft=DraftModel(self._model.description, self._model.weights))


class _DecoderCopy:
    """Makes the copy once it is likely to pay. The weights of a loaded model never change."""

    def __init__(self) -> None:
        self._copy: Tensor | None = None
        self._tried = False
        self._generations = 0
        self._making = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return _DecoderCopy, ()

    def add_to(self, model: Loaded, request: GenerateRequest, made: int) -> GenerateRequest:
        if not _is_lone(request) or os.environ.get("PADDLE_FAST_TOKENS_PER_STEP") == "1":
            return request
        self._generations += made == 0
        options, until = request.options, request.slice or Slice()
        limit = math.inf if options.relative_length else options.max_new_tokens[0]
        whole = until.milliseconds is None
        if self._tried:
            due = False
        elif self._generations > 1:
            due = limit >= _FEWEST_TOKENS and (whole or made > 0)  # It delays no first token.
        elif not (due := made >= _FIRST_TOKENS) and whole and limit > _FIRST_TOKENS:
            return request._replace(slice=until._replace(milliseconds=_SLICE_MS))
        # While one thread makes the copy, the others go on without it.
        if due and self._making.acquire(blocking=False):
            try:
                self._make(model, request)
            finally:
                self._making.release()
        return request if self._copy is None else request._replace(decoder_copy=self._copy)

    def _make(self, model: Loaded, request: GenerateRequest) -> None:
        try:
            if not self._tried:
                self._copy = copy_decoder(model.description, model.weights, request)
        except MemoryError as error:
            if from_handler(error):
                raise
        self._tried = True


def _matrix_sizes(model: Loaded) -> tuple[int, int]:
    """The elements and the bytes of the matrices. A quantised one has a byte for each element."""
    sizes = [(math.prod(w.shape), dtype_name(w)) for w in model.weights if len(w.shape) == 3]
    return sum(n for n, _ in sizes), sum(n * STORED_DTYPES[name].itemsize for n, name in sizes)


def _wants_copy(model: Loaded) -> bool:
    """Whether the matrices are large and have about 16 bits. With a copy of them, they still take
    less memory than in float32."""
    elements, size = _matrix_sizes(model)
    fits = 2 * size <= _core.limit("MEGABYTES") * 10**6
    return size >= _FEWEST_BYTES and 2 * elements <= size <= 2.5 * elements and fits


def _kind(model: Loaded) -> str:
    if width := model.facts.memory_width:
        return f"a decoder for a memory of width {width}"
    return "a decoder-only model" if model.profile.decoder_only else "an encoder-decoder model"


def _require_match(model: Loaded, draft: Loaded) -> None:
    if draft.profile.split or not is_cpu(draft.place):
        raise ValueError("draft is on a GPU, or split across ranks; it must be whole, on the CPU")
    if _kind(draft) != _kind(model):
        raise ValueError(f"draft is {_kind(draft)}; like the model, it must be {_kind(model)}")
    for name in ("vocabulary", "source_vocabulary"):
        if (theirs := getattr(draft.profile, name)) != (own := getattr(model.profile, name)):
            raise ValueError(
                f"draft has a {name.replace('_', ' ')} of {theirs} tokens; it must have the "
                f"model's {own}"
            )
    if model.tokenizer and draft.tokenizer:
        size = model.profile.vocabulary
        texts = model.tokenizer.token_bytes(size), draft.tokenizer.token_bytes(size)
        if (different := sum(map(operator.ne, *texts))) > _DIFFERENT_TOKENS * size:
            raise ValueError(
                f"draft has another text for {different} of the {size} tokens; it must have the "
                "model's vocabulary"
            )


def with_drafts(model: Loaded, draft: Loaded | bool | None) -> Loaded:
    """`draft` is `load`'s argument: True and False decide about the copy, and None lets us."""
    able = is_cpu(model.place) and not (model.profile.split or model.facts.has_experts)
    if draft is False or (draft is None and not (able and _wants_copy(model))):
        return model
    if not able:
        raise ValueError(
            "draft would have no effect: only a model without experts verifies drafts, and only "
            "whole and on the CPU"
        )
    if isinstance(draft, Loaded):
        _require_match(model, draft)
        return replace(model, drafter=_SmallerModel(draft))
    if operator.eq(*_matrix_sizes(model)):
        raise ValueError(
            f"draft=True would have no effect: at the precision {model.precision!r} the decoder "
            "is quantised already"
        )
    return replace(model, drafter=_DecoderCopy())
