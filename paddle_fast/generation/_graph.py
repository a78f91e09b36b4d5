"""A search from tensors to tensors, in one op that a static graph can hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import paddle
from paddle import Tensor

from ..base import _checks
from ..base._tensors import constant, is_tensor, shape_of, without_gradient, zeros
from ..base._tracing import eagerly
from ..engine._calls import check_request, fusion_decoding
from ..engine._requests import GenerateRequest, Input, Seeds, Sources, TokenTable
from . import _options
from ._loaded import Loaded
from ._options import Keywords, Resolved


def draw_seeds(sources: Sources) -> Seeds:
    """Seeds that an op draws, so that they follow paddle.seed in a graph too.

    Each row gets its own, since a predictor would fold a draw without inputs into a constant.
    """
    rows = paddle.shape(cast(Tensor, sources.first))[:1]
    return Seeds(paddle.randint(0, 2**31 - 1, rows), per_row=True)


def token_table(model: Loaded, options: Resolved) -> list[Tensor]:
    """The tensors that the search reads besides the weights."""
    return model.token_tensors if any(options.search.stop_texts) else []


def _request(
    options: Resolved,
    sources: Sources,
    seed: Input | None,
    table: Sequence[Tensor],
    prefix: Input | None = None,
) -> GenerateRequest:
    # A graph stops a long prompt's row at the model's last position, and does not refuse it.
    search = replace(options.search, whole_limit=False)
    seeds = None if seed is None else Seeds(seed, per_row=False)
    if seeds is None and search.method == "sampling":
        seeds = draw_seeds(sources)
    return GenerateRequest(
        sources, search, seeds, prefix, token_table=TokenTable(*table) if table else None
    )


def check(model: Loaded, options: Resolved) -> None:
    """Has the core check a graph's request now, so that no error waits until it is deployed."""
    width = model.facts.memory_width
    no_rows = np.zeros((0, 1, width), np.float32) if width else np.zeros((0, 1), np.int64)
    seed = np.zeros(1, np.int64) if options.search.method == "sampling" else None
    with eagerly():
        request = _request(options, model.sources(no_rows), seed, token_table(model, options))
        check_request(model.description, model.weights, request)


def search(
    model: Loaded,
    options: Resolved,
    inputs: tuple[Tensor | None, ...],
    seed: Tensor | None = None,
    prefix: Tensor | None = None,
    table: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns ids [B, K, T], lengths [B, K] and scores [B, K]. `inputs` go to `Loaded.sources`."""
    copies = options.copies
    source, *others, prefix = (
        tensor if tensor is None or copies == 1 else paddle.repeat_interleave(tensor, copies, 0)
        for tensor in (*inputs, prefix)
    )
    request = _request(options, model.sources(cast(Tensor, source), *others), seed, table, prefix)
    ids, lengths, scores, *_ = fusion_decoding(model.description, model.weights, request)
    if copies > 1:
        shape = [shape_of(cast(Tensor, inputs[0]))[0], copies]
        ids = ids.reshape([*shape, shape_of(ids)[2]])
        lengths, scores = lengths.reshape(shape), scores.reshape(shape)
    return ids, lengths, scores


def search_with_keywords(
    model: Loaded, source: Tensor, kept: Tensor | None, keywords: Keywords
) -> tuple[Tensor, Tensor, Tensor]:
    """This is `search` with generate's keywords. `seed` and `prefix_ids` may be tensors."""
    seed, prefix = keywords.get("seed"), keywords.get("prefix_ids")
    fixed = {name: value for name, value in keywords.items() if name not in ("seed", "prefix_ids")}
    options = _options.require_fixed(model.profile, fixed, "be part of a graph")
    _options.refuse_idle_seed(options, seed)
    if not paddle.in_dynamic_mode():
        check(model, options)
    if seed is not None and not is_tensor(seed):
        number = _checks.integer("seed", seed, high=2**64 - 1)
        seed = constant(np.array([number], np.uint64).view(np.int64), source)
    if prefix is not None and not is_tensor(prefix):
        forced = _checks.token_ids("prefix_ids", prefix, model.profile.vocabulary)
        # A trailing pad keeps an empty list from becoming a tensor without elements.
        row = constant(np.array([[*forced, -1]]), source)
        prefix = row + zeros([shape_of(source)[0], 1], row)
    tensors = cast("tuple[Tensor | None, Tensor | None]", (seed, prefix))
    # The op takes neither of these types, which `generate` converts too.
    source = source.astype("float32") if source.dtype == paddle.float64 else source
    kept = kept.astype("int32") if kept is not None and kept.dtype == paddle.bool else kept
    found = search(model, options, (source, kept), *tensors, token_table(model, options))
    ids, lengths, scores = map(without_gradient, found)
    return ids, lengths, scores
