"""A prompt's layout: its tokens' positions, types and roles, and which of them see each other."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..base import _checks
from ..formats._checkpoint import Profile
from ._inputs import Padded
from ._options import Keywords

# PaddleNLP hides a key by adding -1e4 to its score, or less. In bfloat16 that is -9984.
_HIDDEN = -9984


def split_mask(mask: object) -> tuple[object, np.ndarray | None]:
    """Reads a mask [B, 1, T, T] or [B, 1, 1, T], which is additive if it is of floats.

    Returns the mask [B, T] of real tokens, and how many of each row's first tokens see each other.
    A mask with fewer axes comes back as it is.
    """
    probe = mask
    for _ in range(3):
        probe = probe[0] if isinstance(probe, list | tuple) and probe else probe
    if not isinstance(probe, list | tuple) and len(getattr(probe, "shape", ())) < 3:
        return mask, None
    given = _checks.array("attention_mask", mask)
    if given.ndim != 4 or given.shape[1] != 1 or given.shape[2] not in (1, given.shape[3]):
        raise ValueError(
            f"attention_mask has the shape {list(given.shape)}; it must be [batch, length] or "
            "[batch, 1, length, length]"
        )
    is_additive = given.dtype.kind not in "biu"
    sees = given[:, 0] == (0 if is_additive else 1)
    if (
        odd := given[:, 0][~sees & ~(given[:, 0] <= _HIDDEN if is_additive else given[:, 0] == 0)]
    ).size:
        rule = "0, or -1e4 or less to hide a token" if is_additive else "0 and 1"
        raise ValueError(f"attention_mask holds {odd[0]}; with 4 axes it must hold only {rule}")
    keep, wholes = sees[:, -1], []
    for row, real in enumerate(keep):
        queries = np.broadcast_to(sees[row], (len(real), len(real)))[real]
        wholes.append(whole := int(queries[:1].sum()))
        visible = np.maximum(np.arange(len(queries)) + 1, whole)
        if not np.array_equal(queries, real & (real.cumsum() <= visible[:, None])):
            raise ValueError(
                f"attention_mask[{row}] has a pattern of its own; a row's first tokens must see "
                "each other, and each later one must see itself and all before it"
            )
    return keep, np.array(wholes, np.int64)


def _integers(name: str, value: object, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    array = _checks.array(name, value)
    if array.shape not in shapes or (array.size and array.dtype.kind not in "iu"):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"{name} is {array.dtype} {list(array.shape)}; it must be integers {wanted}"
        )
    return array.astype(np.int64, order="C")


def _classes(name: str, value: object, sources: Padded, count: int) -> np.ndarray:
    if not count:
        raise ValueError(f"{name} would have no effect: this model has no embedding for it")
    given = _integers(name, value, [sources.mask.shape]) * sources.mask
    if (odd := given[(given < 0) | (given >= count)]).size:
        raise ValueError(f"{name} holds {odd[0]}; it must hold 0 to {count - 1}")
    return given


def with_places(sources: Padded, profile: Profile, keywords: Keywords) -> Padded:
    """Adds the caller's position_ids, token_type_ids and role_ids."""
    shape, types = sources.mask.shape, sources.types
    if (value := keywords.get("position_ids")) is not None:
        if not profile.decoder_only:
            raise ValueError("position_ids goes with a prompt, and this model has an encoder")
        positions = _integers("position_ids", value, [shape, (3, *shape)])
        if (last := (positions * sources.mask).max(initial=0)) >= (profile.max_positions or 2**31):
            raise ValueError(
                f"position_ids holds {last}; the model has positions for {profile.max_positions}"
            )
        sources = sources._replace(positions=np.moveaxis(positions, -2, 0))
    if (value := keywords.get("token_type_ids")) is not None:
        types = _classes("token_type_ids", value, sources, profile.token_types)
    if (value := keywords.get("role_ids")) is not None:
        # The table has every type without a role, and then every type with each role.
        offsets = profile.token_types * (_classes("role_ids", value, sources, profile.roles) + 1)
        types = offsets if types is None else types + offsets
    return sources._replace(types=types)
