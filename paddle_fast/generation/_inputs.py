"""generate's inputs, in each of their forms, as padded arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..base import _checks
from ..base._dtypes import DTYPES
from ..engine import _core
from ..engine._requests import Sources
from ..formats._checkpoint import Profile
from ..text._tokenizer import Tokenizer
from . import _languages
from ._loaded import Loaded
from ._options import Keywords, per_row
from ._padding import real_spans, real_targets
from ._texts import is_chat, read_target, read_text

_FORMS = "strings, lists of ids, or an integer tensor [batch, length]"


class Padded(NamedTuple):
    source: np.ndarray  # int64 ids [batch, length]; float32 embeddings or memory, with a width
    mask: np.ndarray  # int32 [batch, length]: 1 for a token and 0 for padding
    # These are None where the model's usual values apply.
    positions: np.ndarray | None = None  # [batch, length], or [batch, 3, length]
    types: np.ndarray | None = None  # [batch, length]: rows of the embedding's table of types
    bidirectional: np.ndarray | None = None  # [batch]: so many of a prompt's tokens see each other
    start_ids: np.ndarray | None = None  # [batch]

    def rows(
        self, model: Loaded, rows: slice | Sequence[int] | np.ndarray = slice(None)
    ) -> Sources:
        """These rows as the core takes them. A memory is padded on the right, and has lengths."""
        source, mask, positions, types, whole, starts = (a if a is None else a[rows] for a in self)
        assert source is not None and mask is not None
        if positions is not None:
            positions = np.ascontiguousarray(np.moveaxis(positions, 0, -2))
        # A tensor fewer is a measurable gain for a small model.
        kept = mask.sum(1) if model.facts.memory_width else None if mask.all() else mask
        made = model.sources(source, kept, types, positions, whole)
        return made if starts is None else made._replace(start_id=tuple(starts.tolist()))

    def prompts(self, profile: Profile) -> list[list[int]]:
        """For each row, the ids that its output continues. An encoder or embeddings leave none."""
        if not profile.decoder_only or self.source.ndim == 3:
            return [[] for _ in range(len(self.mask))]
        return [ids[keep != 0].tolist() for ids, keep in zip(self.source, self.mask, strict=True)]


def padded(rows: Sequence[Sequence[int] | np.ndarray], pad_id: int) -> np.ndarray:
    width = max(map(len, rows), default=0)
    # The size counts the ids, their mask, and a tensor of each.
    _core.check_memory(f"{len(rows)} rows, padded to {width} tokens,", 24 * len(rows) * width)
    grid = np.full((len(rows), width), pad_id, np.int64)
    for row, ids in zip(grid, rows, strict=True):
        row[: len(ids)] = ids
    return grid


def _mask(mask: object, shape: Sequence[int]) -> np.ndarray:
    keep = _checks.array("attention_mask", mask)
    if list(keep.shape) != list(shape):
        raise ValueError(
            f"attention_mask has the shape {list(keep.shape)}; it must have that of the inputs, "
            f"{list(shape)}"
        )
    if (odd := keep[(keep != 0) & (keep != 1)]).size:
        raise ValueError(f"attention_mask holds {odd[0]}; it must hold only 0 and 1")
    return keep.astype(np.int32, order="C")


def _id_array(name: str, value: object, axes: int) -> np.ndarray:
    ids = _checks.array(name, value)
    if ids.ndim != axes or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"{name} is {ids.dtype} {list(ids.shape)}; inputs must be {_FORMS}")
    return ids.astype(np.int64, order="C")


def _rows(name: str, value: object) -> list[Any]:
    """One string, one flat list of ids or one list of messages is a batch of one."""
    rows = [value] if isinstance(value, str) else _checks.sequence(name, value)
    return [rows] if rows and isinstance(rows[0], int | np.integer | Mapping) else rows


def _mask_of(ids: np.ndarray, spans: Iterable[slice], profile: Profile) -> np.ndarray:
    """Marks each row's span."""
    keep = np.zeros(ids.shape, np.int32)
    for row, span in zip(keep, spans, strict=True):
        row[span] = 1
    if profile.hides_pad:
        keep[ids == profile.pad_id] = 0
    return keep


def _with_layouts(
    sources: Padded, texts: Mapping[int, Sequence[int]], tokenizer: Tokenizer | None
) -> Padded:
    """Gives the rows that are texts the types and positions that their tokenizer wants."""
    layouts = {
        i: found for i, ids in texts.items() if tokenizer and (found := tokenizer.layout(ids))
    }
    if not layouts:
        return sources
    types, positions = np.zeros_like(sources.source), sources.mask.cumsum(1) - 1
    whole = sources.mask.sum(1)
    for i, layout in layouts.items():
        length = len(texts[i])
        types[i, :length], positions[i, :length], whole[i] = layout
    return sources._replace(positions=positions, types=types, bidirectional=whole)


def pad_texts(rows: Sequence[Sequence[int]], model: Loaded) -> Padded:
    """Pads the ids of tokenised texts, which hold no padding of their own."""
    ids = padded(rows, -1)
    sources = Padded(ids, _mask_of(ids, (slice(len(row)) for row in rows), model.profile))
    return _with_layouts(sources, dict(enumerate(rows)), model.tokenizer)


def has_text(inputs: object) -> bool:
    if hasattr(inputs, "shape") and _checks.array("inputs", inputs).dtype.kind not in "OU":
        return False
    return any(isinstance(row, str) or is_chat(row) for row in _rows("inputs", inputs))


def chat_rows(inputs: object) -> list[bool]:
    """Whether each row is a list of messages. It is empty for an array of ids."""
    is_ids = hasattr(inputs, "shape") and getattr(inputs, "dtype", None) != np.dtype(object)
    return [] if is_ids else list(map(is_chat, _rows("inputs", inputs)))


def _masked_rows(rows: Sequence[object], mask: object) -> Padded:
    if has_text(rows):
        raise ValueError("attention_mask goes with ids, not with strings or messages")
    marks = _rows("attention_mask", mask)
    _checks.one_for_each("attention_mask", marks, len(rows))
    ids = [_id_array(f"inputs[{i}]", row, 1) for i, row in enumerate(rows)]
    keep = [_mask(mark, row.shape) for mark, row in zip(marks, ids, strict=True)]
    return Padded(padded(ids, -1), padded(keep, 0).astype(np.int32))


def read_ids(inputs: object, mask: object, model: Loaded, keywords: Keywords) -> Padded:
    """Reads ids, strings or messages."""
    profile, tokenizer, split = model.profile, model.tokenizer, keywords.get("split_special_tokens")
    if hasattr(inputs, "shape"):
        inputs = _checks.array("inputs", inputs)
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind not in "OU":
        ids = _id_array("inputs", inputs, 2)
        if mask is not None:
            return Padded(ids, _mask(mask, ids.shape))
        spans = real_spans(dict(enumerate(ids)), profile, tokenizer)
        return Padded(ids, _mask_of(ids, spans.values(), profile))
    rows = _rows("inputs", inputs)
    if mask is not None:
        return _masked_rows(rows, mask)
    given, spans, check_length = {}, {}, _core.length_check("SOURCE")
    readers = _languages.readers(tokenizer, keywords, len(rows))
    for i, row in enumerate(rows):
        name = f"inputs[{i}]"
        if isinstance(row, str) or is_chat(row):
            rows[i] = read_text(name, row, readers[i], split)
            check_length(name, len(rows[i]))  # This spares tokenising the other texts.
        else:
            rows[i] = _checks.token_ids(name, row, profile.source_vocabulary, profile.pad_id)
            given[i] = np.array(rows[i], np.int64)
        spans[i] = slice(len(rows[i]))
    for i, span in real_spans(given, profile, tokenizer).items() if given else ():
        check_length(f"inputs[{i}]", len(given[i][span]))
        spans[i] = span
    ids, texts = padded(rows, -1), {i: row for i, row in enumerate(rows) if i not in given}
    return _with_layouts(Padded(ids, _mask_of(ids, spans.values(), profile)), texts, tokenizer)


def _vectors(name: str, value: object) -> np.ndarray:
    array = _checks.array(name, value)
    if array.ndim != 3 or array.dtype not in (*DTYPES.values(), np.float64):
        raise ValueError(
            f"{name} is {array.dtype} {list(array.shape)}; it must be a float tensor "
            "[batch, length, width]"
        )
    return array.astype(np.float32, order="C")


def read_embeddings(embeds: object, mask: object) -> Padded:
    array = _vectors("inputs_embeds", embeds)
    shape = array.shape[:2]
    return Padded(array, _mask(np.ones(shape) if mask is None else mask, shape))


def read_memory(memory: object, lengths: object, width: int) -> Padded:
    """Reads an encoder's output, and the length of each of its rows."""
    array = _vectors("memory", memory)
    batch, size, found = array.shape
    if found != width or (batch and not size):
        raise ValueError(
            f"memory has the shape {list(array.shape)}; it must be [batch, length, {width}], with "
            "a length of at least 1"
        )
    counts = np.full(batch, size) if lengths is None else _checks.array("memory_lengths", lengths)
    if counts.shape != (batch,) or (batch and counts.dtype.kind not in "iu"):
        raise ValueError(
            f"memory_lengths is {counts.dtype} {list(counts.shape)}; it must be integers "
            f"[{batch}], the length of each row of memory without its padding on the right"
        )
    for row in np.flatnonzero((counts < 1) | (counts > size))[:1]:
        _checks.integer(f"memory_lengths[{row}]", counts[row], 1, size)
    return Padded(array, (np.arange(size) < counts[:, None]).astype(np.int32))


def _outputs(
    name: str, rows: Sequence[object], batch: int, read: Callable[[int, str, object], list[int]]
) -> np.ndarray:
    """Pads prefixes or targets with -1. `read` takes a row's number, its name and its value."""
    _checks.one_for_each(name, rows, batch)
    ids = [read(i, f"{name}[{i}]", row) for i, row in enumerate(rows)]
    check_length = _core.length_check("OUTPUT")
    for i, row in enumerate(ids):
        check_length(f"{name}[{i}]", len(row))
    return padded(ids, -1)


def read_prefixes(prefix_ids: object, batch: int, vocabulary: int) -> np.ndarray:
    """[batch, length], padded with -1, from one list of ids for all rows or one for each."""
    rows = _checks.sequence("prefix_ids", prefix_ids)
    if not rows or isinstance(rows[0], int | np.integer):
        rows = [rows] * batch
    return _outputs(
        "prefix_ids", rows, batch, lambda _, name, row: _checks.token_ids(name, row, vocabulary)
    )


def read_targets(
    targets: object,
    prompts: list[list[int]],
    profile: Profile,
    tokenizer: Tokenizer | None,
    keywords: Keywords,
) -> np.ndarray:
    """[batch, length], padded with -1, from a string or a list of ids for each prompt."""
    rows = _rows("targets", targets)
    given = {
        i: _checks.token_ids(f"targets[{i}]", row, profile.vocabulary, profile.pad_id)
        for i, row in enumerate(rows)
        if not isinstance(row, str)
    }
    real = real_targets(given, profile, tokenizer)
    readers = _languages.readers(tokenizer, keywords, len(prompts))

    def read(index: int, name: str, row: object) -> list[int]:
        if index in real:
            return _checks.token_ids(name, real[index], profile.vocabulary)
        prompt = prompts[index] if profile.decoder_only else None
        return read_target(
            name, str(row), prompt, readers[index], keywords.get("split_special_tokens")
        )

    return _outputs("targets", rows, len(prompts), read)


def read_seeds(name: str, seed: object, batch: int | None) -> np.ndarray:
    """uint64 [1] from one seed, or [batch] from a list. `batch` is None if it is not known."""
    given = _checks.sequence(name, seed) if hasattr(seed, "__len__") else seed
    check = partial(_checks.integer, high=2**64 - 1)
    return np.array(per_row(name, given, check, batch), np.uint64)
