"""The weights of the trained toy model, and its double-precision reference."""

from paddle_fast.formats._pdparams import read_pdparams
from tests.support import reference, tiny

STATE = read_pdparams(tiny.CHECKPOINT)
REFERENCE = reference.Transformer(STATE, 4)
