"""What drafts for a lone sequence: a smaller model, or a quantised copy of the decoder."""

from __future__ import annotations

import math
import operator
from dataclasses import replace

from ..base._devices import is_cpu
from ..base._dtypes import STORED_DTYPES
from ..base._tensors import dtype_name
from ..engine import _core
from ._loaded import Loaded

# Smaller weights stay in the processor's cache, where a step is not bound by reading them.
_FEWEST_BYTES = 32 << 20
# A model and its draft model may differ in this share of their tokens, such as those of a chat.
_DIFFERENT_TOKENS = 0.01


def _matrix_sizes(model: Loaded) -> tuple[int, int]:
    """The elements and the bytes of the matrices. A quantised one has a byte for each element."""
    sizes = [(math.prod(w.shape), dtype_name(w)) for w in model.weights if len(w.shape) == 3]
    return sum(n for n, _ in sizes), sum(n * STORED_DTYPES[name].itemsize for n, name in sizes)


def wants_copy(model: Loaded) -> bool:
    """Whether the matrices are large and have about 16 bits. With a copy of them, they still take
    less memory than in float32."""
    elements, size = _matrix_sizes(model)
    fits = 2 * size <= _core.limit("MEGABYTES") * 10**6
    has_16_bits = 2 * elements <= size <= 2.5 * elements
    return size >= _FEWEST_BYTES and has_16_bits and fits and not model.facts.has_experts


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
    if draft is False or (draft is None and not (able and wants_copy(model))):
        return model
    if not able:
        raise ValueError(
            "draft would have no effect: only a model without experts verifies drafts, and only "
            "whole and on the CPU"
        )
    if isinstance(draft, Loaded):
        _require_match(model, draft)
        return replace(model, draft=replace(draft, draft=False))
    if operator.eq(*_matrix_sizes(model)):
        raise ValueError(
            f"draft=True would have no effect: at the precision {model.precision!r} the decoder "
            "is quantised already"
        )
    return replace(model, draft=True)
