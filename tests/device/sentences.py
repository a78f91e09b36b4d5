"""Three short sentences with PaddleNLP's answers, since an emulated step is slow."""

from tests.support import tiny

_CHOSEN = sorted(range(len(tiny.ROWS)), key=lambda row: len(tiny.ROWS[row]))[:3]
ROWS = [tiny.ROWS[row] for row in _CHOSEN]
SOURCES = tiny.SOURCES[_CHOSEN, : len(ROWS[-1])]
GREEDY, BEAM = (
    [tiny.CASES["beam"][case]["hypotheses"][row][0] for row in _CHOSEN]
    for case in ("v1_beam1", "v1_beam4")
)


def best(ids):
    """Returns each row's best hypothesis from ids of the shape [B, K, T]."""
    return [tiny.until_eos(row[0]) for row in ids]
