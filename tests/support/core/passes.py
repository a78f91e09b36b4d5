"""A small random Transformer whose stacks run one pass at a time, on unpacked weights."""

import numpy as np

from paddle_fast.engine._description import serialise
from paddle_fast.engine._records import number_inputs, record
from tests.support import reference
from tests.support.core import models

STATE = reference.random_state(0, vocabulary=5, width=24, inner=50, layers=2)
EXACT = reference.Transformer(STATE, 3)


def in_place(side):
    description, weights = serialise(models.stack_records(STATE, 3, side), join_qkv=False)
    return description, [STATE[weight.names[0]] for weight in weights]


class Decoder:
    """Runs the decoder on column ranges of `x` [3, 6, 24], with caches kept between calls."""

    def __init__(self, core, dtype=np.float32):
        rng = np.random.default_rng(0)
        self.x, self.memory = (rng.normal(size=(3, n, 24)).astype(dtype) for n in (6, 5))
        self._core, self._model = core, in_place("decoder")
        self._caches = [core.empty((2, 2, 3, 3, 8, 8), dtype), core.empty((2, 2, 3, 5, 24), dtype)]

    def run(self, first, last, **lengths):
        names, tensors = number_inputs(
            {"hidden": self.x[:, first:last], "memory": self.memory, **lengths}
        )
        request = record("forward", {**names, "causal": True, "step": first}) + "".join(
            f"\ncache keys={n} values={n} keys.layout={layout} values.layout={layout} "
            f"keys.plane={2 * layer} values.plane={2 * layer + 1}"
            for layer in range(2)
            for n, layout in enumerate(["bhtd", "btw"], len(tensors))
        )
        (y,) = self._core.call("pf_forward", *self._model, request, [*tensors, *self._caches])
        return y.read()

    def exact(self, row, memory_length):
        x, memory = self.x[row], self.memory[row, :memory_length]
        return EXACT.stack(x.astype(float), memory.astype(float))
