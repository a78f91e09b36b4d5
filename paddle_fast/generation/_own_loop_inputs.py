"""A call of a hand-written loop, checked and turned into a forward request. Needs no Paddle."""

from __future__ import annotations

import numpy as np

from ..base import _checks
from ..engine._requests import ForwardRequest
from ..formats._checkpoint import Profile


def _indices(name: str, array: np.ndarray, count: int, owner: str) -> np.ndarray:
    if array.dtype.kind not in "iu":
        raise ValueError(f"{name} is {array.dtype}; it must hold integers")
    if (outside := array[(array < 0) | (array >= count)]).size:
        raise ValueError(f"{name} holds {outside[0]}; {owner} has room for 0 to {count - 1}")
    return np.ascontiguousarray(array, np.int32)


def _read_tokens(tokens: object, profile: Profile) -> np.ndarray:
    ids = _checks.array("tokens", tokens)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(
            f"tokens has the shape {list(ids.shape)}; it must be [batch, length], and not empty"
        )
    if profile.max_positions and ids.shape[1] > profile.max_positions:
        raise ValueError(
            f"tokens has {ids.shape[1]} columns; the model takes at most {profile.max_positions}"
        )
    return _indices("tokens", ids, profile.vocabulary, "the vocabulary")


def _read_positions(
    input_pos: object, shape: tuple[int, ...], count: int, owner: str
) -> np.ndarray:
    positions = _checks.array("input_pos", input_pos)
    if positions.shape not in (shape, shape[1:]):
        raise ValueError(
            f"input_pos has the shape {list(positions.shape)}; for these tokens it must be "
            f"{list(shape[1:])} or {list(shape)}"
        )
    return _indices("input_pos", np.broadcast_to(positions, shape), count, owner)


def _read_mask(mask: object, shape: tuple[int, ...], keys: str) -> np.ndarray:
    seen = _checks.array("mask", mask)
    if seen.shape != shape:
        raise ValueError(
            f"mask has the shape {list(seen.shape)}; it must be [batch, length, {keys}], which is "
            f"{list(shape)}"
        )
    if seen.dtype != np.bool_:
        raise ValueError(f"mask is {seen.dtype}; it must be boolean, True where a token may look")
    return seen


def _additive(seen: np.ndarray) -> np.ndarray:
    """The core's form of a boolean mask."""
    # A token that sees nothing usually means that the mask is the wrong way round.
    if (blind := np.argwhere(~seen.any(axis=2))).size:
        raise ValueError(
            f"mask{blind[0].tolist()} lets its token see no token at all; let padding see itself"
        )
    added = np.where(seen[:, None], np.float32(0), np.float32(-np.inf))
    return np.ascontiguousarray(added)


def without_caches(
    profile: Profile, tokens: object, mask: object, input_pos: object
) -> ForwardRequest:
    ids, positions = _read_tokens(tokens, profile), None
    if input_pos is not None:
        limit = profile.max_positions or 2**31
        positions = _read_positions(input_pos, ids.shape, limit, "the model")
    if mask is None:
        return ForwardRequest(tokens=ids, positions=positions, causal=True)
    seen = _read_mask(mask, (*ids.shape, ids.shape[1]), "length")
    return ForwardRequest(tokens=ids, positions=positions, self_mask=_additive(seen))


def with_caches(
    profile: Profile, written: np.ndarray, tokens: object, mask: object, input_pos: object
) -> tuple[ForwardRequest, np.ndarray]:
    """Returns the request, and what `written` will be after it.

    `written` is boolean [batch, capacity], and marks the slots that are in use.
    """
    ids = _read_tokens(tokens, profile)
    batch, capacity = written.shape
    if len(ids) != batch:
        raise ValueError(
            f"tokens has the shape {list(ids.shape)}, but the caches were set up for a batch of "
            f"{batch}; it must be {[batch, ids.shape[1]]}"
        )
    if input_pos is None:
        raise ValueError(
            f"input_pos is needed once caches are set up; it must be {list(ids.shape[1:])} or "
            f"{list(ids.shape)}"
        )
    places = _read_positions(input_pos, ids.shape, capacity, "the cache")
    ordered = np.sort(places, axis=1)
    if (twice := ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]]).size:
        raise ValueError(
            f"a row of input_pos holds {twice[0]} twice; with caches each token needs its own slot"
        )
    after = written.copy()
    np.put_along_axis(after, places, True, axis=1)

    if mask is None:
        slots = np.arange(places.max() + 1)
        filled = after[:, : len(slots)]
        if (filled | (slots > ordered[:, -1:])).all():
            return ForwardRequest(tokens=ids, places=places, causal=True), after
        seen = (slots <= places[:, :, None]) & filled[:, None]
    else:
        end = np.flatnonzero(after.any(axis=0))[-1] + 1
        given = _read_mask(mask, (*ids.shape, capacity), "max_seq_len")
        seen = given[:, :, :end] & after[:, None, :end]
    return ForwardRequest(tokens=ids, places=places, self_mask=_additive(seen)), after
