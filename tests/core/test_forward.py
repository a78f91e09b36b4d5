"""One pass of a stack, and fingerprints, through the C interface."""

import re

import numpy as np
import pytest

from tests.core import varied
from tests.support.core import models
from tests.support.core.passes import EXACT, Decoder, in_place


@pytest.mark.parametrize("field", ["self_mask", "lengths"])
def test_encoder_pass_hides_a_rows_padding(core, field):
    x, lengths = np.random.default_rng(0).normal(size=(2, 7, 24)).astype(np.float32), [7, 4]
    mask = np.where(np.arange(7) < [[7], [4]], 0, -1e9).astype(np.float32).reshape(2, 1, 1, 7)
    inputs = [x, mask if field == "self_mask" else np.array(lengths)]
    (y,) = core.call("pf_forward", *in_place("encoder"), f"forward hidden=0 {field}=1", inputs)
    for found, row, length in zip(y.read(), x, lengths, strict=True):
        np.testing.assert_allclose(found[:length], EXACT.stack(row[:length]), atol=2e-5)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "integer"), [(np.float32, 2e-5, np.int32), (np.float16, 1e-2, np.int64)]
)
def test_decoder_passes_of_several_tokens_then_one_equal_an_uncached_pass(
    core, dtype, tolerance, integer
):
    decoder, lengths = Decoder(core, dtype), np.array([5, 2, 1], integer)
    parts = [decoder.run(*span, memory_lengths=lengths) for span in [(0, 3), (3, 4), (4, 6)]]
    for row, y in enumerate(np.concatenate(parts, axis=1)):
        np.testing.assert_allclose(y, decoder.exact(row, lengths[row]), atol=tolerance)


# As an int32, the last would be a good length.
@pytest.mark.parametrize("bad", [np.int32(0), np.int32(-1), np.int32(6), np.int64(2**32 + 2)])
@pytest.mark.parametrize("key", ["memory_lengths", "lengths"])
def test_bad_length_is_an_error_or_in_a_gpus_later_step_nan(core, key, bad):
    decoder, lengths = Decoder(core), {key: np.array([5, bad, 5], bad.dtype)}
    message = f"length of row 1 is {bad}; it must be from 1 to the 5 positions"
    with pytest.raises(ValueError, match=message):
        decoder.run(0, 5, **lengths)
    decoder.run(0, 3)
    if not core.is_cuda:
        with pytest.raises(ValueError, match=message):
            decoder.run(3, 5, **lengths)
        return
    y = decoder.run(3, 5, **lengths)
    assert np.isnan(y[1]).all()
    for row in (0, 2):
        np.testing.assert_allclose(y[row], decoder.exact(row, 5)[3:5], atol=2e-5)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        (np.ones(2, np.int32), r"lengths is int32 \[2\]; its shape must be \[3\]"),
        (np.ones(3, np.uint8), r"lengths is uint8 \[3\]; it must be int32 or int64"),
    ],
)
def test_shape_and_dtype_of_lengths_are_checked_in_a_later_step(core, lengths, message):
    with pytest.raises(ValueError, match=message):
        Decoder(core).run(1, 2, memory_lengths=lengths)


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


def test_fingerprint_takes_evenly_spaced_runs(core):
    weights = [np.arange(78, dtype=np.float32), np.arange(60, dtype=np.float16).reshape(6, 10)]
    (taken,) = core.call("pf_fingerprint", "", weights, "fingerprint", [])
    runs = weights[0][np.arange(78) % 10 < 8]
    expected = [runs.view(np.int32), np.pad(weights[1].ravel().view(np.uint16), (0, 4))]
    np.testing.assert_array_equal(taken.read(), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_any_change_alters_the_checksums(core, dtype):
    values = np.random.default_rng(0).normal(size=64 * 70 + 3).astype(dtype)
    changed = np.tile(values, (144, 1))
    for row, at in enumerate([*range(70), *range(-70, 0)]):
        changed[row, at] = np.nextafter(values[at], dtype(np.inf))
    changed[140, [3, 35]] *= -1
    changed[141, [3, 4]] = values[[4, 3]]
    weights = [*changed, values[:5], values[:0]]
    (taken,) = core.call("pf_fingerprint", "", weights, "fingerprint whole=1", [])
    sums = list(map(bytes, taken.read()))
    assert sums[142] == sums[143]
    assert len(set(sums)) == len(sums) - 1


def test_byte_inputs_means_int8_dynamic_for_matrices_that_name_no_format(core):
    """That is how the first exports say it."""
    named, weights = models.packed(core, varied.RECORDS, varied.STATE, "int8_dynamic")
    unnamed, tokens = re.sub(r" \S+\.format=\w+", "", named), np.arange(12).reshape(2, 6)

    def logits(model):
        return core.call("pf_forward", model, weights, "forward tokens=0", [tokens])[0].read()

    flagged = unnamed.replace("version=1", "version=1 byte_inputs=1")
    np.testing.assert_array_equal(logits(flagged), logits(named))
    np.testing.assert_array_equal(logits(unnamed), logits(named.replace("_dynamic", "")))
