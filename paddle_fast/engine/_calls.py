"""Calls the custom ops, in eager mode and in both kinds of static graph."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper

from ..base._devices import as_current, download, has_gpus, is_cpu, place_of
from ..base._tensors import to_tensor
from . import _collectives
from ._core import ERRORS
from ._facts import read_facts
from ._interruption import run_op
from ._library import load_ops, opened_ops
from ._records import record, split_request
from ._requests import (
    Fields,
    ForwardRequest,
    GenerateRequest,
    Plane,
    ScoreRequest,
    cache_records,
)
from ._session import Request, Session

_MARKED_ERROR = re.compile(r"\[paddle_fast (\d)\] (.*)")


def _dense(tensor: Tensor) -> Tensor:
    """Paddle would copy a strided view itself, but on the current GPU, whichever the view is on."""
    if tensor.is_contiguous() or is_cpu(place := place_of(tensor)):
        return tensor
    with as_current(place):
        return tensor.contiguous()


def _run(
    op: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any], outputs: Mapping[str, Any]
) -> list[Tensor]:
    """Runs an op, or adds it to the graph being built, and returns its outputs as one flat list.

    `outputs` maps each name to a dtype or, for an output written in place, to its input's name.
    """
    load_ops()  # A layer that was unpickled has run no constructor in this process.
    if paddle.in_dynamic_mode():
        if has_gpus():
            inputs = {
                name: list(map(_dense, given)) if isinstance(given, list) else _dense(given)
                for name, given in inputs.items()
            }
        try:
            run = paddle.base.core.eager._run_custom_op
            return run_op(run, op, *inputs.values(), *attributes.values())
        except Exception as error:
            marked = _MARKED_ERROR.search(str(error))
            if marked is None:
                raise
            raise ERRORS[int(marked[1])](marked[2]) from None
    if paddle.framework.in_pir_mode():
        # Paddle's oneDNN passes change the type of what they fuse, which breaks a list that holds
        # it: a transpose after a Conv1D, for one. No pass rewrites a copy.
        if listed := inputs.get("Inputs@VECTOR"):
            inputs = {**inputs, "Inputs@VECTOR": list(map(paddle.assign, listed))}
        return paddle._C_ops._run_custom_op(op, *inputs.values(), *attributes.values())  # type: ignore[attr-defined]
    helper = LayerHelper(op)
    made = {
        name: inputs[kind] if kind in inputs else helper.create_variable(dtype=kind)
        for name, kind in outputs.items()
    }
    helper.append_op(type=op, inputs=dict(inputs), outputs=made, attrs=dict(attributes))
    return paddle.utils.flatten(list(made.values()))  # type: ignore[return-value]


def _write(kind: str, fields: Fields, weight: Tensor) -> tuple[str, list[Tensor]]:
    text, inputs = split_request(kind, fields)
    return text, [
        to_tensor(x, place_of(weight)) if isinstance(x, np.ndarray) else x for x in inputs
    ]


def in_step(
    description: str, weight: Tensor, fields: Fields
) -> contextlib.AbstractContextManager[None]:
    """Checks that all ranks of a split model are making this same call."""
    if not read_facts(description).split:
        return contextlib.nullcontext()
    return _collectives.together({**fields, "threads": None}, weight)  # Theirs may differ.


class Decoded(NamedTuple):
    ids: Tensor  # int32 [B, K, T], best first
    lengths: Tensor  # int32 [B, K]
    scores: Tensor  # float32 [B, K]
    log_probabilities: Tensor  # float32 [B, K, T]


_DECODED = {
    "Ids": "int32",
    "Lengths": "int32",
    "Scores": "float32",
    "Running": "int32",
    "State": "uint8",
    "LogProbabilities": "float32",
}


def _generate(description: str, weights: Sequence[Tensor], fields: Fields) -> Decoded:
    text, tensors = _write("generate", fields, weights[0])
    inputs = {"Weights@VECTOR": list(weights), "Inputs@VECTOR": tensors}
    with in_step(description, weights[0], fields):
        outputs = _run("fusion_decoding", inputs, {"model": description, "request": text}, _DECODED)
    ids, lengths, scores, *_, log_probabilities = outputs
    return Decoded(ids, lengths, scores, log_probabilities)


def fusion_decoding(
    description: str, weights: Sequence[Tensor], request: GenerateRequest
) -> Decoded:
    """A whole generation that shares nothing, as a layer or a graph runs it."""
    return _generate(description, weights, request.fields())


def check_request(
    description: str, weights: Sequence[Tensor], request: GenerateRequest
) -> np.ndarray:
    """Raises what the core would refuse in the request, and returns each row's length limit.

    The core reserves and computes nothing. Eager mode only.
    """
    fields = {**request.fields(), "check_only": True}
    return download(_generate(description, weights, fields).lengths)


def open_session(
    description: str,
    weights: Sequence[Tensor],
    threads: int | None,
    copies_decoder: bool,
    draft: tuple[str, Sequence[Tensor]] | None,
) -> Session:
    """`draft` is a smaller model's description and weights.

    Eager mode only and, for a split model, within `in_step`, which installs the collectives.
    """
    text = record("session", {"threads": threads, "copy_decoder": copies_decoder})
    smaller, more = draft or ("", ())
    attributes = {
        "model": description,
        "request": f"{text}\n{smaller}",
        "own_weights": len(weights),
    }
    (handles,) = _run("fusion_session", {"Weights@VECTOR": [*weights, *more]}, attributes, {})
    (handle, address), library = handles.numpy().tolist(), opened_ops()
    owner = ctypes.c_void_p(address)
    wait = functools.partial(run_op, library.pf_ops_session_wait, owner)
    return Session(library, handle, wait, functools.partial(library.pf_ops_session_close, owner))


def add_request(session: Session, fields: Fields) -> Request:
    """`fields` are those of a GenerateRequest, whose inputs are arrays, and of a Delivery."""
    return Request(session, *split_request("generate", fields))


def fusion_score(
    description: str, weights: Sequence[Tensor], request: ScoreRequest
) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities [B, K, T], and the attentions [layers, B, K, H, T, S]."""
    text, tensors = _write("score", fields := request.fields(), weights[0])
    with in_step(description, weights[0], fields):
        log_probabilities, attentions = _run(
            "fusion_score",
            {"Weights@VECTOR": list(weights), "Inputs@VECTOR": tensors},
            {"model": description, "request": text},
            {"LogProbabilities": "float32", "Attentions": "float32"},
        )
    if request.attentions and (facts := read_facts(description)).split:
        attentions = _collectives.join_attentions(attentions, facts.tensor_ranks)
    return log_probabilities, attentions


def fusion_forward(
    description: str,
    weights: Sequence[Tensor],
    request: ForwardRequest,
    caches: Sequence[Tensor] = (),
    planes: Sequence[tuple[Plane, Plane]] = (),
    read_only: Sequence[Tensor] = (),
) -> tuple[Tensor, list[Tensor]]:
    """One pass of a stack. `planes` has the keys and values of each attention.

    Returns the hidden states or logits, and the caches: in eager mode the same tensors, written in
    place, and in a graph new ones. The planes number the `read_only` caches after `caches`.
    """
    fields = {name: value for name, value in request._asdict().items() if value is not None}
    text, tensors = _write("forward", fields, weights[0])
    # The op takes the caches that it writes last.
    first, written = len(tensors), len(tensors) + len(read_only)
    tensors += [*read_only, *caches]
    text += cache_records(planes, [*range(written, len(tensors)), *range(first, written)])
    copied = 0 if paddle.in_dynamic_mode() else len(caches)
    dtype = tensors[0].dtype if request.tokens is None else "float32"
    with in_step(description, weights[0], fields):
        hidden, flat = _run(
            "fusion_forward",
            {"Weights@VECTOR": list(weights), "Inputs@VECTOR": tensors},
            {"model": description, "request": text, "copied": copied},
            {"Out": dtype, "Caches": tensors[-1].dtype},
        )
    if not copied:
        return hidden, list(caches)
    parts = {"Written": flat, "Originals@VECTOR": list(caches)}
    return hidden, [
        _run("fusion_cache", parts, {"index": i}, {"Out": flat.dtype})[0] for i in range(copied)
    ]


def fusion_decoder(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    caches: Sequence[Tensor],
    attributes: Mapping[str, Any],
) -> list[Tensor]:
    """One step of one layer. `inputs` are the hidden states, the memory and its lengths."""
    cache_names = ["SelfCacheKey", "SelfCacheValue", "MemCache"]
    return _run(
        "fusion_decoder",
        {
            **dict(zip(["Input", "Memory", "MemSeqLen"], inputs, strict=True)),
            "Weights@VECTOR": list(weights),
            **{f"Old{name}": cache for name, cache in zip(cache_names, caches, strict=True)},
        },
        attributes,
        {"DecoderOutput": inputs[0].dtype, **{f"New{n}": f"Old{n}" for n in cache_names}},
    )


def fingerprint(weights: Sequence[Tensor], whole: bool) -> tuple[Tensor, np.ndarray]:
    """A row for each weight, and the number of references to its memory. Eager mode only.

    The row differs when one of 64 sampled elements does or, if `whole`, when any does.
    """
    request = {"request": record("fingerprint", {"whole": whole})}
    rows, references = _run("fusion_fingerprint", {"Weights@VECTOR": list(weights)}, request, {})
    return rows, references.numpy()


def fusion_link(sources: Sequence[Tensor], size: int) -> Tensor:
    """Returns `size` zeros, whose gradient a hook must replace with the sources' gradients."""
    (zeros,) = _run("fusion_link", {"Sources@VECTOR": list(sources)}, {"size": size}, {})
    return zeros
