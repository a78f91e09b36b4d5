"""generate's inputs, in each of their forms, as padded arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..base import _checks
from ..base._dtypes import DTYPES
from ..engine import _core
from ..formats._checkpoint import Profile
from ..text._tokenizer import Tokenizer
from ._padding import real_spans, real_targets
from ._texts import is_chat, read_target, read_text

_FORMS = "strings, lists of ids, or an integer tensor [batch, length]"


def padded(rows: Sequence[Any], pad_id: int) -> np.ndarray:
    width = max(map(len, rows), default=0)
    # The ids, their mask, and a tensor of each.
    _core.check_memory(f"{len(rows)} rows, padded to {width} tokens,", 24 * len(rows) * width)
    grid = np.full((len(rows), width), pad_id, np.int64)
    for row, ids in zip(grid, rows, strict=True):
        row[: len(ids)] = ids
    return grid


def _mask(mask: Any, shape: Sequence[int]) -> np.ndarray:
    keep = _checks.array("attention_mask", mask)
    if list(keep.shape) != list(shape):
        raise ValueError(
            f"attention_mask has the shape {list(keep.shape)}; it must have that of the inputs, "
            f"{list(shape)}"
        )
    if (odd := keep[(keep != 0) & (keep != 1)]).size:
        raise ValueError(f"attention_mask holds {odd[0]}; it must hold only 0 and 1")
    return keep.astype(np.int32, order="C")


def _id_array(name: str, value: Any, axes: int) -> np.ndarray:
    ids = _checks.array(name, value)
    if ids.ndim != axes or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"{name} is {ids.dtype} {list(ids.shape)}; inputs must be {_FORMS}")
    return ids.astype(np.int64, order="C")


def _rows(name: str, value: Any) -> list[Any]:
    """One string, one flat list of ids or one list of messages is a batch of one."""
    rows = [value] if isinstance(value, str) else _checks.sequence(name, value)
    return [rows] if rows and isinstance(rows[0], int | np.integer | Mapping) else rows


def _mask_of(ids: np.ndarray, spans: Iterable[slice], profile: Profile) -> np.ndarray:
    """1 within each row's span. PaddleNLP's models never attend to the pad id, wherever it is."""
    keep = np.zeros(ids.shape, np.int32)
    for row, span in zip(keep, spans, strict=True):
        row[span] = 1
    if profile.rule != "hugging_face":
        keep[ids == profile.pad_id] = 0
    return keep


def ragged(rows: Sequence[Sequence[int]], profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """For a tokenizer's ids, which have no padding."""
    ids = padded(rows, -1)
    return ids, _mask_of(ids, (slice(len(row)) for row in rows), profile)


def _masked_rows(rows: list[Any], mask: Any) -> tuple[np.ndarray, np.ndarray]:
    if any(isinstance(row, str) or is_chat(row) for row in rows):
        raise ValueError("attention_mask goes with ids, not with strings or messages")
    marks = _rows("attention_mask", mask)
    _checks.one_for_each("attention_mask", marks, len(rows))
    ids = [_id_array(f"inputs[{i}]", row, 1) for i, row in enumerate(rows)]
    keep = [_mask(mark, row.shape) for mark, row in zip(marks, ids, strict=True)]
    return padded(ids, -1), padded(keep, 0).astype(np.int32)


def read_sources(
    inputs: Any, mask: Any, profile: Profile, tokenizer: Tokenizer | None, split: Any
) -> tuple[np.ndarray, np.ndarray]:
    """ids and mask, both [batch, length]. `split` is the option split_special_tokens."""
    if hasattr(inputs, "shape") and _checks.array("inputs", inputs).dtype.kind not in "OU":
        ids = _id_array("inputs", inputs, 2)
        if mask is not None:
            return ids, _mask(mask, ids.shape)
        spans = real_spans(dict(enumerate(ids)), profile, tokenizer)
        return ids, _mask_of(ids, spans.values(), profile)
    rows = _rows("inputs", inputs)
    if mask is not None:
        return _masked_rows(rows, mask)
    given, spans, check_length = {}, {}, _core.length_check("SOURCE")
    for i, row in enumerate(rows):
        name = f"inputs[{i}]"
        if isinstance(row, str) or is_chat(row):
            rows[i] = read_text(name, row, tokenizer, split)
            check_length(name, len(rows[i]))  # Before the other texts are tokenised.
        else:
            rows[i] = _checks.token_ids(name, row, profile.source_vocabulary, profile.pad_id)
            given[i] = np.array(rows[i], np.int64)
        spans[i] = slice(len(rows[i]))
    for i, span in real_spans(given, profile, tokenizer).items():
        check_length(f"inputs[{i}]", len(given[i][span]))
        spans[i] = span
    ids = padded(rows, -1)
    return ids, _mask_of(ids, spans.values(), profile)


def read_embeddings(embeds: Any, mask: Any, profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """float32 [batch, length, width], and the mask."""
    if profile.decoder_only:
        raise ValueError(
            "inputs_embeds feeds an encoder, and this model has none; give ids or text"
        )
    array = _checks.array("inputs_embeds", embeds)
    if array.ndim != 3 or array.dtype not in (*DTYPES.values(), np.float64):
        raise ValueError(
            f"inputs_embeds is {array.dtype} {list(array.shape)}; it must be a float tensor "
            "[batch, length, width]"
        )
    shape = array.shape[:2]
    keep = _mask(np.ones(shape) if mask is None else mask, shape)
    return array.astype(np.float32, order="C"), keep


def _outputs(
    name: str, rows: Sequence[Any], batch: int, read: Callable[[int, str, Any], list[int]]
) -> np.ndarray:
    _checks.one_for_each(name, rows, batch)
    ids = [read(i, f"{name}[{i}]", row) for i, row in enumerate(rows)]
    check_length = _core.length_check("OUTPUT")
    for i, row in enumerate(ids):
        check_length(f"{name}[{i}]", len(row))
    return padded(ids, -1)


def read_prefixes(prefix_ids: Any, batch: int, vocabulary: int) -> np.ndarray:
    """[batch, length], padded with -1, from one list of ids for all rows or one for each."""
    rows = _checks.sequence("prefix_ids", prefix_ids)
    if not rows or isinstance(rows[0], int | np.integer):
        rows = [rows] * batch
    return _outputs(
        "prefix_ids", rows, batch, lambda _, name, row: _checks.token_ids(name, row, vocabulary)
    )


def read_targets(
    targets: Any,
    prompts: list[list[int]],
    profile: Profile,
    tokenizer: Tokenizer | None,
    split: Any,
) -> np.ndarray:
    """[batch, length], padded with -1, from a string or a list of ids for each prompt."""
    rows = _rows("targets", targets)
    given = {
        i: _checks.token_ids(f"targets[{i}]", row, profile.vocabulary, profile.pad_id)
        for i, row in enumerate(rows)
        if not isinstance(row, str)
    }
    real = real_targets(given, profile, tokenizer)

    def read(index: int, name: str, row: Any) -> list[int]:
        if index in real:
            return _checks.token_ids(name, real[index], profile.vocabulary)
        prompt = prompts[index] if profile.decoder_only else None
        return read_target(name, row, prompt, tokenizer, split)

    return _outputs("targets", rows, len(prompts), read)


def read_seeds(seed: Any, batch: int, copies: int) -> np.ndarray:
    """int64 [1] from one seed, or [batch * copies] from a list."""
    if not hasattr(seed, "__len__"):
        return np.array([_checks.integer("seed", seed, 0, 2**64 - 1)], np.uint64).view(np.int64)
    listed = enumerate(_checks.sequence("seed", seed))
    seeds = [_checks.integer(f"seed[{i}]", one, 0, 2**64 - 1) for i, one in listed]
    _checks.one_for_each("seed", seeds, batch)
    # An input's copies get seeds far from any that a person would give the next input.
    spread = [(one + copy * 0xD1342543DE82EF95) % 2**64 for one in seeds for copy in range(copies)]
    return np.array(spread, np.uint64).view(np.int64)
