"""Which of the caller's ids are padding, when no attention_mask says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..formats._checkpoint import Profile
from ..text._tokenizer import Tokenizer

_ASK_FOR_MASK = "give attention_mask, with 1 for a token and 0 for padding"


class _Pads(NamedTuple):
    sure: int | None  # a pad id that is neither a start token nor an end token
    named: set[int]  # ids that the folder names as padding, but that may also be tokens
    usual: set[int]  # end tokens, which people often pad with


def _end_ids(profile: Profile) -> list[int]:
    ids = profile.defaults.get("eos_token_id", [])
    return ids if isinstance(ids, list) else [ids]


def _pads(profile: Profile, tokenizer: Tokenizer | None) -> _Pads:
    if profile.hides_pad:
        return _Pads(None, set(), set())
    ends = set(_end_ids(profile))
    named = [i for i in (profile.pad_id, tokenizer.pad_id if tokenizer else None) if i is not None]
    sure = named[0] if named and named[0] not in {*ends, profile.bos_id} else None
    usual = ends if profile.decoder_only or sure is None else set()
    return _Pads(sure, {i for i in named if i != sure}, usual)


def sure_pad(profile: Profile, tokenizer: Tokenizer | None) -> int | None:
    """The id that is padding at either end of a row, if the model has one that is nothing else."""
    return _pads(profile, tokenizer).sure


def _run(row: np.ndarray, token: int | None) -> int:
    """How many times the row repeats the token at its start."""
    if not len(row) or row[0] != token:
        return 0
    others = np.flatnonzero(row != token)
    return int(others[0]) if others.size else len(row)


def _refuse_unclear(rows: Mapping[int, np.ndarray], token: int, side: str, one_fits: bool) -> None:
    """`one_fits` says that a single such token is natural at this side of a row."""
    runs = {i: _run(row if side == "starts" else row[::-1], token) for i, row in rows.items()}
    # If only some rows have the token, it may be padding that gave all rows the same length.
    evens_out = len(set(map(len, rows.values()))) == 1 and 0 in runs.values()
    for i, run in runs.items():
        if run > 1 or (run and (evens_out or not one_fits)):
            raise ValueError(
                f"inputs[{i}] {side} with the id {token}, which may be padding or a token; "
                f"{_ASK_FOR_MASK}"
            )


def real_spans(
    rows: Mapping[int, np.ndarray], profile: Profile, tokenizer: Tokenizer | None
) -> dict[int, slice]:
    """Each row's span without the pad ids at its padded end. A pad id further in is a token."""
    pads = _pads(profile, tokenizer)
    for token in pads.named | pads.usual:
        only_usual = token not in pads.named
        _refuse_unclear(rows, token, "starts", one_fits=only_usual or token == profile.bos_id)
        _refuse_unclear(rows, token, "ends", one_fits=only_usual or not profile.decoder_only)
    starts = {i: _run(row, pads.sure) for i, row in rows.items()}
    tails = {i: _run(row[starts[i] :][::-1], pads.sure) for i, row in rows.items()}
    left, right = ([i for i in rows if 0 < runs[i] < len(rows[i])] for runs in (starts, tails))
    if left and right:
        raise ValueError(
            f"inputs[{left[0]}] starts with the pad id {pads.sure} and inputs[{right[0]}] ends "
            f"with it, so the padded end is unclear; {_ASK_FOR_MASK}"
        )
    return {i: slice(starts[i], len(row) - tails[i]) for i, row in rows.items()}


def real_targets(
    rows: Mapping[int, list[int]], profile: Profile, tokenizer: Tokenizer | None
) -> dict[int, list[int]]:
    """Drops the pad ids after each target's end token. Before it, a pad id is a model's token."""
    pads, ends = _pads(profile, tokenizer), _end_ids(profile)
    pad = profile.pad_id if profile.hides_pad else pads.sure
    real = {}
    for i, ids in rows.items():
        bare = ids[: len(ids) - _run(np.array(ids[::-1]), pad)]
        real[i] = bare if bare and bare[-1] in ends else ids
    # A decoder-only model's tokenizer adds no end token, so nothing shows where its padding starts.
    if profile.decoder_only and len(rows) > 1 and len(set(map(len, rows.values()))) == 1:
        endings = [[pad], *([token, token] for token in pads.named | pads.usual)]
        for i, ids in real.items():
            if ids[-1:] in endings or ids[-2:] in endings:
                raise ValueError(
                    f"targets[{i}] ends with the id {ids[-1]}, which may be padding or a token; "
                    "give the targets as strings, unpadded, or one to a call"
                )
    return real
