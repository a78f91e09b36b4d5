"""Which of the caller's ids are padding, when no attention_mask says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from ..models._checkpoint import Profile
from ._options import listed


def _ask_for_mask(finding: str) -> NoReturn:
    raise ValueError(f"{finding}; give attention_mask, with 1 for a token and 0 for padding")


def _run_at_start(row: np.ndarray, pad: int) -> int:
    others = np.flatnonzero(row != pad)
    return int(others[0]) if others.size else len(row)


def real_spans(rows: Mapping[int, np.ndarray], profile: Profile) -> dict[int, slice]:
    """Each row, by its number, without the pad ids at its padded end. Any further in are tokens."""
    whole = {i: slice(len(row)) for i, row in rows.items()}
    ends = listed(profile.defaults.get("eos_token_id", []))
    # Without a pad token, people pad with the end token.
    pad = next(iter(ends), None) if profile.pad_id is None else profile.pad_id
    if pad is None or profile.rule != "hugging_face":  # PaddleNLP's hide it wherever it is.
        return whole
    starts, tails = ({i: _run_at_start(r[::by], pad) for i, r in rows.items()} for by in (1, -1))
    if pad in (*ends, profile.bos_id):
        evened = len(set(map(len, rows.values()))) == 1
        for side, runs in [("starts", starts), ("ends", tails)]:
            # A single one is a token, unless it may be what gave the rows one length.
            most = 0 if evened and 0 in runs.values() else 1
            for i in (i for i, run in runs.items() if run > most):
                _ask_for_mask(
                    f"inputs[{i}] {side} with the id {pad}, which pads but is also a start or end "
                    "token"
                )
        return whole
    left, right = ([i for i in rows if 0 < runs[i] < len(rows[i])] for runs in (starts, tails))
    if left and right:
        _ask_for_mask(
            f"inputs[{left[0]}] starts with the pad id {pad} and inputs[{right[0]}] ends with it, "
            "so the padded end is unclear"
        )
    return {i: slice(starts[i], len(row) - tails[i]) for i, row in rows.items()}
