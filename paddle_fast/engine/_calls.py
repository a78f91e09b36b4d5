"""Calls the custom ops, in eager mode and in both kinds of static graph."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper

from ..base._devices import as_current, has_gpus, is_cpu, place_of
from . import _collectives
from ._core import ERRORS
from ._exit import unless_exiting
from ._library import load_ops
from ._records import number_inputs, record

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
    """`outputs` maps each name to a dtype or, if it is written in place, to its input's name.

    Returns the outputs as one flat list.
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
            return unless_exiting(run, op, *inputs.values(), *attributes.values())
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


def _is_split(description: str) -> bool:
    return " rank=" in description


def _in_step(
    description: str,
    weights: Sequence[Tensor],
    inputs: Mapping[str, Any],
    fields: Mapping[str, Any],
) -> contextlib.AbstractContextManager[None]:
    """A split model's ranks must all be making this call."""
    if not _is_split(description):
        return contextlib.nullcontext()
    own = {"state": "state" in inputs, "threads": None}  # These may differ.
    return _collectives.together({**inputs, **fields, **own}, weights[0])


class Plane(NamedTuple):
    """Where an attention's keys, or its values, are cached."""

    cache: int  # index among the caches
    layout: str  # its trailing axes: tbw, btw, bhtd or bhctx
    plane: int = 0  # index among its flattened leading axes


def _cache_records(planes: Sequence[tuple[Plane, Plane]], numbers: Sequence[int]) -> str:
    """`numbers` has each cache's index among the op's inputs."""
    return "".join(
        f"\ncache keys={numbers[keys.cache]} keys.layout={keys.layout} keys.plane={keys.plane} "
        f"values={numbers[values.cache]} values.layout={values.layout} values.plane={values.plane}"
        for keys, values in planes
    )


class Decoded(NamedTuple):
    ids: Tensor  # int32 [B, K, T], best first
    lengths: Tensor  # int32 [B, K]
    scores: Tensor  # float32 [B, K]
    running: Tensor  # int32 [B]: 1 for a row that a slice has left unfinished
    state: Tensor  # of a first slice
    log_probabilities: Tensor  # float32 [B, K, T]


_DECODED = {
    "Ids": "int32",
    "Lengths": "int32",
    "Scores": "float32",
    "Running": "int32",
    "State": "uint8",
    "LogProbabilities": "float32",
}


def fusion_decoding(
    description: str,
    weights: Sequence[Tensor],
    inputs: Mapping[str, Tensor | None],
    fields: Mapping[str, Any],
    caches: Sequence[Tensor] = (),
    planes: Sequence[tuple[Plane, Plane]] = (),
) -> Decoded:
    """A generation. The first input has the batch as its first axis.

    The caller's caches are written in place, so they are for eager mode only.
    """
    names, tensors = number_inputs(inputs)
    request = record("generate", {**names, **fields})
    request += _cache_records(planes, range(len(tensors), len(tensors) + len(caches)))
    with _in_step(description, weights, inputs, fields):
        return Decoded(
            *_run(
                "fusion_decoding",
                {"Weights@VECTOR": list(weights), "Inputs@VECTOR": [*tensors, *caches]},
                {"model": description, "request": request},
                _DECODED,
            )
        )


def fusion_score(
    description: str,
    weights: Sequence[Tensor],
    inputs: Mapping[str, Tensor | None],
    fields: Mapping[str, Any],
) -> tuple[Tensor, Tensor]:
    """The log-probabilities [B, K, T] of `target`, and the attentions [layers, B, K, H, T, S]."""
    names, tensors = number_inputs(inputs)
    with _in_step(description, weights, inputs, fields):
        log_probabilities, attentions = _run(
            "fusion_score",
            {"Weights@VECTOR": list(weights), "Inputs@VECTOR": tensors},
            {"model": description, "request": record("score", {**names, **fields})},
            {"LogProbabilities": "float32", "Attentions": "float32"},
        )
    if _is_split(description) and fields.get("attentions"):
        attentions = _collectives.join_attentions(attentions, description)
    return log_probabilities, attentions


def fusion_forward(
    description: str,
    weights: Sequence[Tensor],
    inputs: Mapping[str, Tensor | None],
    fields: Mapping[str, Any],
    caches: Sequence[Tensor] = (),
    planes: Sequence[tuple[Plane, Plane]] = (),
    read_only: Sequence[Tensor] = (),
) -> tuple[Tensor, list[Tensor]]:
    """One pass over the first input. `planes` has the keys and values of each attention.

    Returns the hidden states or logits, and the caches: in eager mode the same tensors, written in
    place, and in a graph new ones. The planes number the `read_only` caches after those.
    """
    names, tensors = number_inputs(inputs)
    tensors += read_only
    # The op takes the caches that it writes last.
    numbers = [*range(len(tensors), len(tensors) + len(caches)), *range(len(names), len(tensors))]
    tensors += caches
    request = record("forward", {**names, **fields}) + _cache_records(planes, numbers)
    copied = 0 if paddle.in_dynamic_mode() else len(caches)
    dtype = "float32" if "tokens" in names else tensors[0].dtype
    with _in_step(description, weights, inputs, fields):
        hidden, flat = _run(
            "fusion_forward",
            {"Weights@VECTOR": list(weights), "Inputs@VECTOR": tensors},
            {"model": description, "request": request, "copied": copied},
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
    """One layer, one step: the input, memory and lengths, 26 weights, and three caches."""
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
    """A row for each weight, and how many things hold its memory. Eager mode only.

    The row differs when one of 64 evenly spaced elements does or, if `whole`, when any does.
    """
    request = {"request": record("fingerprint", {"whole": whole})}
    rows, holders = _run("fusion_fingerprint", {"Weights@VECTOR": list(weights)}, request, {})
    return rows, holders.numpy()


def fusion_link(sources: Sequence[Tensor], size: int) -> Tensor:
    """`size` zeros whose gradient a hook must replace with the sources' own, end to end."""
    (zeros,) = _run("fusion_link", {"Sources@VECTOR": list(sources)}, {"size": size}, {})
    return zeros
