"""Why a hypothesis ended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ._loaded import Loaded
from ._options import Search, listed


def _of_row(values: Sequence[Any], row: int) -> Any:
    return values[row % len(values)]


def finish_reason(model: Loaded, search: Search, row: int, prompt: int, ids: list[int]) -> str:
    """ "end", "stop" or "length", for the new ids after a prompt of that many tokens."""
    fields = search.fields
    if ids and ids[-1] == fields["last_id"]:
        room = (fields.get("max_positions") or 2**31) - prompt
        if len(ids) >= min(_of_row(listed(fields["max_new_tokens"]), row), room):
            return "length"  # The model had no choice.
    if ids and ids[-1] in (fields["end_ids"] or ()):
        return "end"
    if any(ids[-len(word) :] == word for word in _of_row(search.stop_words, row)):
        return "stop"
    if ids and (stops := _of_row(search.stop_texts, row)):
        text, last = b"".join(model.spellings[i] for i in ids), len(model.spellings[ids[-1]])
        if any(stop in text[max(len(text) - last - len(stop) + 1, 0) :] for stop in stops):
            return "stop"
    return "length"
