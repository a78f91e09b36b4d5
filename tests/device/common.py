"""Places, and three short sentences with PaddleNLP's answers, since an emulated step is slow."""

import paddle

from paddle_fast.base._devices import find_place, name_of, place_of
from tests.support import tiny

# An op that falls back to the CPU writes a copy, so on the plug-in some writes never happen.
ON_PLUGIN = paddle.get_device().startswith("emulated")

_CHOSEN = sorted(range(len(tiny.ROWS)), key=lambda row: len(tiny.ROWS[row]))[:3]
ROWS = [tiny.ROWS[row] for row in _CHOSEN]
SOURCES = tiny.SOURCES[_CHOSEN, : len(ROWS[-1])]
GREEDY, BEAM = (
    [tiny.CASES["beam"][case]["hypotheses"][row][0] for row in _CHOSEN]
    for case in ("v1_beam1", "v1_beam4")
)


def on(device, values):
    """`device` may also be "pinned", which only a real GPU has."""
    if device == "pinned" and paddle.is_compiled_with_cuda():
        return paddle.to_tensor(values, place=paddle.CUDAPinnedPlace())
    return paddle.to_tensor(values, place=find_place("cpu" if device == "pinned" else device))


def device_of(tensor):
    return name_of(place_of(tensor))


def best(ids):
    """From [B, K, T]."""
    return [tiny.until_eos(row[0]) for row in ids]
