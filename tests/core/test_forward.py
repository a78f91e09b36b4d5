"""One pass of a stack, and fingerprints, through the C interface."""

import numpy as np
import pytest

from paddle_fast.models._description import serialise

from .. import reference
from . import models, varied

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


TOKENS = np.random.default_rng(0).integers(0, varied.VOCABULARY, (2, 21))


def logits_of(core, request, *inputs):
    return core.call("pf_forward", *varied.model(core), f"forward {request}", inputs)[0].read()


def test_every_kind_of_sublayer_from_tokens_or_vectors(core):
    expected = [varied.logits(row) for row in TOKENS]
    np.testing.assert_allclose(logits_of(core, "tokens=0 causal=1", TOKENS), expected, atol=1e-4)
    vectors = 3 * varied.STATE["table"].T[TOKENS]
    np.testing.assert_allclose(logits_of(core, "hidden=0 causal=1", vectors), expected, atol=1e-4)


def test_rows_write_places_of_their_own_and_turn_by_other_positions(core):
    cache, records = varied.new_caches(core, 2, 24, 3)
    expected = np.array([varied.logits(row, 3 * np.arange(21)) for row in TOKENS])
    request = f"tokens=0 places=1 positions=2 causal=1{records}"
    # Row 1 goes back over what it has written.
    for places in [np.arange(18), np.array([[18], [7]]), np.array([[19, 20], [18, 19]])]:
        rows = np.arange(2)[:, None], places
        found = logits_of(core, request, TOKENS[rows], places, 3 * places, cache)
        np.testing.assert_allclose(found, expected[rows], atol=1e-4)


def test_lengths_hide_a_rows_padding(core):
    x = np.random.default_rng(0).normal(size=(2, 9, 24)).astype(np.float32)
    inputs = [x, np.array([9, 4])]
    (y,) = core.call("pf_forward", *in_place("encoder"), "forward hidden=0 lengths=1", inputs)
    np.testing.assert_allclose(y.read()[1, :4], EXACT.stack(x[1, :4]), atol=2e-5)


@pytest.mark.parametrize(
    ("tokens", "places", "message"),
    [
        ([[1, 23]], [0, 1], "token id 23 at row 0, column 1"),
        ([[1, 2]], [3, 4], "places holds 4; they go from 0 to 3"),
        ([[1, 2]], [1, 1], "row 0 writes cache position 1 twice"),
        ([[1, 2]], [0], r"places is int64 \[1\]; its shape must be \[1, 2\]"),
    ],
)
def test_bad_tokens_and_places_are_named(core, tokens, places, message):
    cache, records = varied.new_caches(core, 1, 4, 2)
    with pytest.raises(ValueError, match=message):
        logits_of(core, f"tokens=0 places=1{records}", np.array(tokens), np.array(places), cache)


def test_fingerprint_takes_evenly_spaced_elements(core):
    weights = [np.arange(127, dtype=np.float32), np.arange(64, dtype=np.float16).reshape(8, 8)]
    (taken,) = core.call("pf_fingerprint", "", weights, "fingerprint", [])
    expected = [weights[0][::2].view(np.int32), weights[1].ravel().view(np.uint16)]
    np.testing.assert_array_equal(taken.read(), expected)
