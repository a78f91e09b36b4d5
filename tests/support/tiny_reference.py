"""The weights of the trained toy model, and its outputs in double precision."""

import functools

from paddle_fast.formats._pdparams import read_pdparams
from tests.support import reference, tiny

STATE = read_pdparams(tiny.CHECKPOINT)
REFERENCE = reference.Transformer(STATE, 4)


@functools.cache
def reference_v2(name, steps=None):
    """Returns (tokens, score) pairs for each row of a recorded case, searched alone."""
    case = tiny.CASES["beam"][name]
    options = case["kwargs"]
    limit = options["max_out_len"] + options.get("rel_len", False) * tiny.SOURCES.shape[1]
    prefixes = [[t for t in row if t] for row in case.get("trg_word", [[]] * len(tiny.ROWS))]
    settings = options["beam_size"], limit, options.get("alpha", 0.6)
    return [
        reference.search_v2(REFERENCE, row, *settings, prefix, steps)
        for row, prefix in zip(tiny.ROWS, prefixes, strict=True)
    ]
