"""generate's inputs, in each of their forms, as padded arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _checks
from .models._checkpoint import Profile
from .models._tokenizers import Tokenizer

_FORMS = "strings, lists of ids, or an integer tensor [batch, length]"


def padded(rows: Sequence[Sequence[int]], pad_id: int) -> np.ndarray:
    grid = np.full((len(rows), max(map(len, rows), default=0)), pad_id, np.int64)
    for row, ids in zip(grid, rows, strict=True):
        row[: len(ids)] = ids
    return grid


def _array(value: Any) -> np.ndarray:
    return value.numpy() if hasattr(value, "numpy") else np.asarray(value)


def _grid(inputs: Any, mask: Any, pad_id: int | None) -> tuple[np.ndarray, np.ndarray]:
    ids = _array(inputs)
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise ValueError(f"inputs is {ids.dtype} {list(ids.shape)}; it must be {_FORMS}")
    keep = ids != pad_id if mask is None else _array(mask)
    if keep.shape != ids.shape:
        raise ValueError(
            f"attention_mask has the shape {list(keep.shape)}; it must have that of the inputs, "
            f"{list(ids.shape)}"
        )
    if (odd := keep[(keep != 0) & (keep != 1)]).size:
        raise ValueError(f"attention_mask holds {odd[0]}; it must hold only 0 and 1")
    return ids.astype(np.int64), keep.astype(np.int32)


def read_sources(
    inputs: Any, mask: Any, profile: Profile, tokenizer: Tokenizer | None
) -> tuple[np.ndarray, np.ndarray]:
    """ids and mask, both [batch, length]. One string or one flat list of ids is a batch of one."""
    if hasattr(inputs, "shape") and _array(inputs).dtype.kind not in "OU":
        return _grid(inputs, mask, profile.pad_id)
    rows = [inputs] if isinstance(inputs, str) else _checks.sequence("inputs", inputs)
    if rows and isinstance(rows[0], int | np.integer):
        rows = [rows]
    if mask is not None:
        if any(isinstance(row, str) or np.shape(row) != np.shape(rows[0]) for row in rows):
            raise ValueError(
                "attention_mask goes with padded ids, not with strings or ragged lists"
            )
        return _grid(rows, mask, None)

    def ids_of(index: int, row: Any) -> list[int]:
        if not isinstance(row, str):
            return _checks.token_ids(f"inputs[{index}]", row, profile.source_vocabulary)
        if tokenizer is None:
            raise ValueError(
                "this model's folder has no tokenizer, so inputs must be ids, not text"
            )
        return tokenizer.encode(row)

    ids = padded([ids_of(index, row) for index, row in enumerate(rows)], -1)
    # PaddleNLP's models never attend to the pad id; Hugging Face's do unless a mask says otherwise.
    hidden = -1 if profile.rule == "hugging_face" else profile.pad_id
    return ids, ((ids != -1) & (ids != hidden)).astype(np.int32)


def read_prefixes(prefix_ids: Any, batch: int, vocabulary: int) -> np.ndarray:
    """[batch, length], padded with -1, from one list of ids for all rows or one for each."""
    rows = _checks.sequence("prefix_ids", prefix_ids)
    if not rows or isinstance(rows[0], int | np.integer):
        rows = [rows] * batch
    if len(rows) != batch:
        raise ValueError(
            f"prefix_ids has {len(rows)} rows; it needs one for each of {batch} inputs"
        )
    checked = [_checks.token_ids(f"prefix_ids[{i}]", r, vocabulary) for i, r in enumerate(rows)]
    return padded(checked, -1)


def read_seeds(seed: Any, batch: int, copies: int) -> np.ndarray:
    """int64 [1] from one seed, or [batch * copies] from a list."""
    if not hasattr(seed, "__len__"):
        return np.array([_checks.integer("seed", seed, 0, 2**64 - 1)], np.uint64).view(np.int64)
    listed = enumerate(_checks.sequence("seed", seed))
    seeds = [_checks.integer(f"seed[{i}]", one, 0, 2**64 - 1) for i, one in listed]
    if len(seeds) != batch:
        raise ValueError(f"seed has {len(seeds)} entries; it needs one for each of {batch} inputs")
    # An input's copies get seeds far from any that a person would give the next input.
    spread = [(one + copy * 0xD1342543DE82EF95) % 2**64 for one in seeds for copy in range(copies)]
    return np.array(spread, np.uint64).view(np.int64)
