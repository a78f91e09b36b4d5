"""Tries an embedding's own `forward` on some ids, to see that it only scales or shifts a lookup."""

from __future__ import annotations

from typing import cast

import numpy as np
import paddle
from paddle import Tensor, nn

from ..base._devices import as_current, place_of
from ..base._tensors import has_values, is_tensor, to_array, to_tensor
from ..base._tracing import eagerly
from ..engine._interruption import from_handler
from ._plain import method_of, plain_copy
from ._tables import Part

_FEW = 16  # So many ids are tried at every call.
_CHUNK = 1024  # All ids are tried so many at a time, which needs a few megabytes.

# A scale is rounded to the output's type, and so is the product.
_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}


def _equal(found: object, expected: np.ndarray) -> bool:
    if not is_tensor(found) or tuple(found.shape) != expected.shape:
        return False
    values = to_array(found)
    tolerance = _TOLERANCES.get(values.dtype.name, 1e-6)
    floor = 1e-7 if values.dtype.name == "float16" else 1e-30  # Below it, float16 loses digits.
    return np.allclose(values.astype(np.float32), expected, tolerance, floor, equal_nan=True)


def _id_batches(count: int, every_id: bool) -> list[np.ndarray]:
    """The first ids are low, so an unknown offset shows before it can read past a GPU's table.

    The ids run downward in two rows, so a `forward` that looks at their places does not pass.
    """
    runs = [np.arange(min(_FEW, (count + 1) // 2))]
    if every_id:
        runs += [np.arange(first, min(first + _CHUNK, count)) for first in range(0, count, _CHUNK)]
    return [np.resize(ids[::-1], (2, (len(ids) + 1) // 2)) for ids in runs]


def require_lookup(
    part: Part, rule: str, every_id: bool, scale: float = 1.0, offset: int = 0
) -> bool:
    """Raises unless the part's `forward` is a plain lookup, or scale * weight[ids + offset].

    With a plain lookup, the caller's own loop applies the scale or the offset. `rule` says, for the
    message, what the arguments allow. Returns False if the table has no values to try yet.
    """
    name, layer = part
    if not isinstance(layer, nn.Embedding):
        return True
    if (forward := method_of(layer, "forward")) is nn.Embedding.forward:
        return True
    subject = f"{name} is a {type(layer).__name__} whose own forward"
    advice = "if the model reads only its table, pass its weight in its place"
    copy = cast(nn.Embedding, plain_copy(layer))
    for held in copy.sublayers(include_self=True):
        for key, value in held._parameters.items():
            if value is not None and value is not part.weight:
                raise TypeError(f"{subject} may read a parameter {key!r} besides weight; {advice}")
    if not has_values(part.weight):
        return False
    place = place_of(part.weight)

    def rows(ids: np.ndarray) -> np.ndarray:
        return to_array(nn.Embedding.forward(copy, to_tensor(ids, place))).astype(np.float32)

    def own(ids: np.ndarray) -> Tensor:
        try:
            return forward(copy, to_tensor(ids.copy(), place))
        except Exception as error:
            if from_handler(error):
                raise
            raise TypeError(f"{subject} fails on a tensor of ids ({error}); {advice}") from error

    batches, forms = _id_batches(part.rows - offset, every_id), {(scale, offset), (1.0, 0)}
    with eagerly(), as_current(place), paddle.no_grad():
        # A table of zeros, as some start out, looks the same under any scale and offset.
        if not any(rows(ids).any() for ids in batches):
            return False
        for ids in batches:
            found = own(ids)
            forms = {(s, o) for s, o in forms if _equal(found, s * rows(ids + o))}
            if not forms:
                raise TypeError(f"{subject} does something else than {rule}; {advice}")
    return True
