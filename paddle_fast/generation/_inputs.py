"""generate's inputs, in each of their forms, as padded arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks
from ..models._checkpoint import Profile
from ..models._packing import DTYPES
from ..models._tokenizers import Tokenizer
from ..ops import _core
from . import _options

_FORMS = "strings, lists of ids, or an integer tensor [batch, length]"


def padded(rows: Sequence[Sequence[int]], pad_id: int) -> np.ndarray:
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


def _grid(inputs: Any, mask: Any, pad_id: int | None) -> tuple[np.ndarray, np.ndarray]:
    ids = _checks.array("inputs", inputs)
    if ids.ndim != 2 or ids.dtype.kind not in "iu":
        raise ValueError(f"inputs is {ids.dtype} {list(ids.shape)}; it must be {_FORMS}")
    keep = _mask(ids != pad_id if mask is None else mask, ids.shape)
    return ids.astype(np.int64, order="C"), keep


def _padding(profile: Profile) -> int | None:
    """As in transformers, a pad id that also ends a turn is part of the prompt."""
    ends = _options.listed(profile.defaults.get("eos_token_id"))
    return None if profile.decoder_only and profile.pad_id in ends else profile.pad_id


def _rows(name: str, value: Any) -> list[Any]:
    """One string, one flat list of ids or one list of messages is a batch of one."""
    rows = [value] if isinstance(value, str) else _checks.sequence(name, value)
    return [rows] if rows and isinstance(rows[0], int | np.integer | Mapping) else rows


def require_tokenizer(tokenizer: Tokenizer | None, consequence: str) -> Tokenizer:
    if tokenizer is None:
        raise ValueError(
            f"this model's folder has no tokenizer, so {consequence}; for a PaddleNLP model, name "
            "the vocabulary as vocab_file, or with --vocab-file"
        )
    return tokenizer


def read_messages(name: str, messages: Any) -> list[dict[str, Any]]:
    rows = _checks.sequence(name, messages)
    for i, message in enumerate(rows):
        if not (isinstance(message, Mapping) and "role" in message and "content" in message):
            raise TypeError(f"{name}[{i}] is {message!r}; a message has a 'role' and a 'content'")
    return [dict(message) for message in rows]


def read_row(name: str, row: Any, profile: Profile, tokenizer: Tokenizer | None) -> list[int]:
    """The ids of a string, of a list of messages, or of a list of ids."""
    if isinstance(row, str):
        reader = require_tokenizer(tokenizer, "inputs must be ids, not text")
        return reader.encode(_checks.text(name, row))
    if isinstance(row, list | tuple) and row and isinstance(row[0], Mapping):
        reader = require_tokenizer(tokenizer, "inputs must be ids, not messages")
        if reader.chat is None:
            raise ValueError("this model's folder has no chat template, so it cannot read messages")
        prompt = reader.chat.render(read_messages(name, row))
        return reader.encode_output(_checks.text(name, prompt), continues=True)
    return _checks.token_ids(name, row, profile.source_vocabulary)


def ragged(rows: Sequence[Sequence[int]], profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    ids = padded(rows, -1)
    # PaddleNLP's models never attend to the pad id; Hugging Face's do unless a mask says otherwise.
    hidden = -1 if profile.rule == "hugging_face" else profile.pad_id
    return ids, ((ids != -1) & (ids != hidden)).astype(np.int32)


def read_sources(
    inputs: Any, mask: Any, profile: Profile, tokenizer: Tokenizer | None
) -> tuple[np.ndarray, np.ndarray]:
    """ids and mask, both [batch, length]."""
    if hasattr(inputs, "shape") and _checks.array("inputs", inputs).dtype.kind not in "OU":
        return _grid(inputs, mask, _padding(profile))
    rows = _rows("inputs", inputs)
    if mask is not None:
        if any(isinstance(row, str) or np.shape(row) != np.shape(rows[0]) for row in rows):
            raise ValueError(
                "attention_mask goes with padded ids, not with strings or ragged lists"
            )
        return _grid(rows, mask, None)
    read = [read_row(f"inputs[{i}]", row, profile, tokenizer) for i, row in enumerate(rows)]
    _core.check_lengths("SOURCE", {f"inputs[{i}]": len(ids) for i, ids in enumerate(read)})
    return ragged(read, profile)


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
    name: str, rows: Sequence[Any], batch: int, read: Callable[[str, Any], list[int]]
) -> np.ndarray:
    _checks.one_for_each(name, rows, batch)
    ids = [read(f"{name}[{i}]", row) for i, row in enumerate(rows)]
    _core.check_lengths("OUTPUT", {f"{name}[{i}]": len(row) for i, row in enumerate(ids)})
    return padded(ids, -1)


def read_prefixes(prefix_ids: Any, batch: int, vocabulary: int) -> np.ndarray:
    """[batch, length], padded with -1, from one list of ids for all rows or one for each."""
    rows = _checks.sequence("prefix_ids", prefix_ids)
    if not rows or isinstance(rows[0], int | np.integer):
        rows = [rows] * batch
    return _outputs(
        "prefix_ids", rows, batch, lambda name, row: _checks.token_ids(name, row, vocabulary)
    )


def read_targets(
    targets: Any, batch: int, profile: Profile, tokenizer: Tokenizer | None
) -> np.ndarray:
    """[batch, length], padded with -1, from a string or a list of ids for each row."""

    def read(name: str, row: Any) -> list[int]:
        if not isinstance(row, str):
            return _checks.token_ids(name, row, profile.vocabulary)
        reader = require_tokenizer(tokenizer, "targets must be ids, not text")
        return reader.encode_output(_checks.text(name, row), continues=profile.decoder_only)

    return _outputs("targets", _rows("targets", targets), batch, read)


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
