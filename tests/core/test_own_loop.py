"""Gemma and Llama, one pass at a time, through the C interface and against transformers."""

import numpy as np
import pytest

from paddle_fast.engine._facts import read_facts
from paddle_fast.engine._records import number_inputs, record
from paddle_fast.families._registry import read_checkpoint
from paddle_fast.generation import _own_loop_inputs
from tests.support.core import models

pytest.importorskip("transformers")
from tests.support import decoders


class Loop:
    """What a loaded model does with Paddle's tensors, on the core's own buffers."""

    def __init__(self, core, folder, precision="float32"):
        checkpoint = read_checkpoint(folder)
        self.core, self.profile, self.caches = core, checkpoint.profile, []
        self.model = models.packed(core, checkpoint.records, checkpoint.tensors, precision)

    def setup_caches(self, batch, max_seq_len):
        shapes = read_facts(self.model[0]).cache_shapes(batch, max_seq_len)
        self.caches = [self.core.put(np.zeros(shape, np.float32)) for shape in shapes]
        self.written = np.zeros((batch, max_seq_len), bool)

    def reset_caches(self):
        self.setup_caches(*self.written.shape)

    def __call__(self, tokens, mask=None, input_pos=None):
        given = tokens, mask, input_pos
        if self.caches:
            request, self.written = _own_loop_inputs.with_caches(self.profile, self.written, *given)
        else:
            request = _own_loop_inputs.without_caches(self.profile, *given)
        names, arrays = number_inputs(request._replace(causal=None)._asdict())
        lines = [record("forward", {**names, "causal": request.causal})] + [
            f"cache keys={n} keys.layout=bhtd values={n} values.layout=bhtd values.plane=1"
            for n in range(len(arrays), len(arrays) + len(self.caches))
        ]
        outputs = self.core.call("pf_forward", *self.model, "\n".join(lines), arrays + self.caches)
        return outputs[0].read()


@pytest.fixture(scope="module", params=decoders.FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, decoders.save(request.param, folder, dtype="bfloat16")


@pytest.mark.parametrize("batch", [1, 3])
def test_cached_and_packed_passes_equal_an_uncached_one(core, saved, batch):
    folder, theirs = saved
    decoders.check_own_loop(Loop(core, folder), theirs, batch)


def test_late_positions_with_16_bit_weights(core, saved):
    """bfloat16 would merge each pair of positions, and float16 the last two pairs."""
    folder, theirs = saved
    ids, positions = decoders.tokens(1, 7), np.array([0, 256, 257, 2048, 2049, 8190, 8191])
    expected = decoders.logits(theirs, ids, positions)
    merged = decoders.logits(theirs, ids, np.minimum(positions, 8190))
    assert np.abs(merged - expected).max() > 0.02
    decoders.assert_close(Loop(core, folder, "bfloat16")(ids, input_pos=positions), expected, 1e-3)
