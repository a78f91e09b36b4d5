"""One pass of a stack, and fingerprints, through the C interface."""

import numpy as np
import pytest

from paddle_fast.models._description import serialise

from .. import reference
from . import models

STATE = reference.random_state(0, vocabulary=5, width=24, inner=50, layers=2)
EXACT = reference.Transformer(STATE, 3)


def in_place(side):
    description, weights = serialise(models.stack_records(STATE, 3, side), join_qkv=False)
    return description, [STATE[weight.names[0]] for weight in weights]


def test_encoder_pass_with_a_padding_mask(core):
    x = np.random.default_rng(0).normal(size=(2, 7, 24)).astype(np.float32)
    mask = np.where(np.arange(7) < [[7], [4]], 0, -1e9).astype(np.float32).reshape(2, 1, 1, 7)
    (y,) = core.call("pf_forward", *in_place("encoder"), "forward hidden=0 self_mask=1", [x, mask])
    np.testing.assert_allclose(y.read()[0], EXACT.stack(x[0]), atol=2e-5)
    np.testing.assert_allclose(y.read()[1, :4], EXACT.stack(x[1, :4]), atol=2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float16, 1e-2)])
def test_decoder_passes_of_several_tokens_then_one_equal_an_uncached_pass(core, dtype, tolerance):
    rng = np.random.default_rng(0)
    x, memory = (rng.normal(size=(2, n, 24)).astype(dtype) for n in (6, 5))
    lengths = np.array([5, 2], np.int32)
    own, others = core.empty((2, 2, 2, 3, 8, 8), dtype), core.empty((2, 2, 2, 5, 24), dtype)
    caches = "".join(
        f"\ncache keys={n} values={n} keys.layout={layout} values.layout={layout} "
        f"keys.plane={2 * layer} values.plane={2 * layer + 1}"
        for layer in range(2)
        for n, layout in [(3, "bhtd"), (4, "btw")]
    )
    parts = []
    for first, last in [(0, 3), (3, 4), (4, 6)]:
        request = f"forward hidden=0 memory=1 memory_lengths=2 causal=1 step={first}{caches}"
        inputs = [x[:, first:last], memory, lengths, own, others]
        parts.append(core.call("pf_forward", *in_place("decoder"), request, inputs)[0].read())
    for row, y in enumerate(np.concatenate(parts, axis=1)):
        expected = EXACT.stack(x[row].astype(float), memory[row, : lengths[row]].astype(float))
        np.testing.assert_allclose(y, expected, atol=tolerance)


def test_fingerprint_takes_evenly_spaced_elements(core):
    weights = [np.arange(127, dtype=np.float32), np.arange(64, dtype=np.float16).reshape(8, 8)]
    (taken,) = core.call("pf_fingerprint", "", weights, "fingerprint", [])
    expected = [weights[0][::2].view(np.int32), weights[1].ravel().view(np.uint16)]
    np.testing.assert_array_equal(taken.read(), expected)
