"""The engine's own caches: their 16-bit types, and the rings of sliding layers."""

import numpy as np
import pytest

from paddle_fast.engine._records import record
from tests.core import varied
from tests.core.varied import FIELDS, PROMPTS
from tests.support.core import models
from tests.support.ids import padded

NARROW = ["float16", "bfloat16"]
DENSE = [each for each in varied.RECORDS if each[0] != "experts"]  # Such a model gets drafts.


def state_bytes(core, model, **fields):
    fields = FIELDS | {"slice_ms": 0, **fields}
    return core.generate(model, {"source": np.array([[4]])}, fields)[4].read().size


@pytest.mark.parametrize("cache", NARROW)
@pytest.mark.parametrize("beams", [1, 3])
def test_every_query_reads_rounded_keys_and_values(core, cache, beams):
    model, inputs = varied.model(core, cache), {"source": padded(PROMPTS)}
    outputs = core.generate(model, inputs, FIELDS | {"beams": beams})
    made = outputs[0].read()[:, 0]
    scored, _ = core.score(model, inputs | {"target": made[:, None]}, {"pad_id": 0})
    rounded, exact = (
        np.array([varied.log_probabilities(*row, kind) for row in zip(PROMPTS, made, strict=True)])
        for kind in (cache, "float32")
    )
    for found in (outputs[5].read()[:, 0], scored[:, 0]):
        # A key that lies near a tie may round the other way, so the typical error counts.
        assert np.median(np.abs(found - rounded)) < 1e-5 < np.median(np.abs(found - exact))
        np.testing.assert_allclose(found, rounded, atol=np.abs(rounded - exact).max() / 2)


@pytest.mark.parametrize("cache", NARROW)
def test_prefilled_decoded_and_verified_tokens_have_the_same_bits(cpu_core, cache):
    def run(prompt, rows, count):
        inputs, fields = {"source": np.array([prompt] * rows)}, {"max_new_tokens": count}
        outputs = cpu_core.generate(varied.model(cpu_core, cache, DENSE), inputs, FIELDS | fields)
        return outputs[0].read()[0, 0].tolist(), outputs[5].read()[0, 0].tolist()

    made, decoded = run(PROMPTS[1], 2, 40)
    assert run(PROMPTS[1], 1, 40) == (made, decoded)
    assert run(PROMPTS[1] + made[:25], 2, 15) == (made[25:], decoded[25:])


@pytest.mark.parametrize("cache", NARROW)
def test_a_narrow_cache_takes_half_the_memory(core, cache):
    def per_token(model):
        small, large = (state_bytes(core, model, max_new_tokens=n) for n in (16, 48))
        return (large - small) / 32

    # Two layers have keys and values, of 2 heads.
    elements = 2 * 2 * 2 * varied.SIZE
    assert per_token(varied.model(core)) - per_token(varied.model(core, cache)) == 2 * elements


@pytest.mark.parametrize("name", ["a.k", "a.v"])  # The layer has a soft cap, which hides infinity.
@pytest.mark.parametrize("prompt", [[4], [4, 9, 2]])
def test_overflow_of_float16_is_an_error(core, monkeypatch, name, prompt):
    huge = varied.STATE[name].copy()
    huge[:, 0] *= 1e7
    monkeypatch.setitem(varied.STATE, name, huge)
    inputs, fields = {"source": np.array([prompt])}, FIELDS | {"max_new_tokens": 1}
    with pytest.raises(FloatingPointError, match="beyond 65504, and cache_precision"):
        core.generate(varied.model(core, "float16"), inputs, fields)
    with pytest.raises(FloatingPointError, match="beyond 65504, and cache_precision"):
        core.score(varied.model(core, "float16"), inputs | {"target": np.array([[[3]]])}, {})
    found, _ = models.hypotheses(core.generate(varied.model(core, "bfloat16"), inputs, fields))
    assert found == [[[varied.logits(prompt, cache="bfloat16")[-1].argmax()]]]


def test_an_unknown_precision_is_named(core):
    with pytest.raises(ValueError, match=r"cache_precision .*int8.*bfloat16"):
        core.generate(varied.model(core, "int8"), {"source": padded(PROMPTS)}, FIELDS)


def tokens(*shape):
    return np.random.default_rng(0).integers(1, varied.VOCABULARY, shape).tolist()


def in_slices(core, model, inputs, fields):
    outputs = core.generate(model, inputs, fields | {"slice_ms": 0})
    inputs = inputs | {"state": outputs[4]}
    while outputs[3].read().any():
        outputs = core.generate(model, inputs, fields | {"slice_ms": 0})
    return outputs


def assert_same_as_in_whole_caches(core, model, inputs, fields, outputs):
    """A caller's caches hold every position."""
    batch, width = inputs["source"].shape
    capacity = width + fields["max_new_tokens"]
    cache, records = varied.new_caches(core, batch * fields.get("beams", 1), capacity, len(inputs))
    request = record("generate", fields | {name: i for i, name in enumerate(inputs)}) + records
    whole = core.call("pf_generate", *model, request, [*inputs.values(), cache])
    for output in (0, 1, 2, 5):
        assert outputs[output].read().tobytes() == whole[output].read().tobytes()


@pytest.mark.parametrize("beams", [1, 2])
def test_a_sliding_layers_memory_is_bounded(core, beams):
    def growth(window):
        """What a layer adds to the state when the limit rises by 1,000 tokens."""
        stack, embedding, (kind, fields), *_, head = varied.RECORDS
        layers = [[(kind, fields | {"window": window})] * count for count in (1, 2)]
        (a, b), (c, d) = (
            [state_bytes(core, model, beams=beams, max_new_tokens=n) for n in (1000, 2000)]
            for model in (
                varied.model(core, records=[stack, embedding, *each, head]) for each in layers
            )
        )
        return (d - c) - (b - a)

    assert growth(300) == 0
    assert growth(None) >= 1000 * beams * 2 * 2 * varied.SIZE * 4


@pytest.mark.parametrize(("beams", "sliced"), [(1, False), (2, False), (2, True)])
def test_generation_far_past_the_window(core, beams, sliced):
    # The rings have 68 slots. The CPU gives beams rings once all of them are shorter than a row.
    prompts, count = [PROMPTS[1], tokens(60)], 30 if core.is_cuda else 150
    model, inputs = varied.model(core), {"source": padded(prompts)}
    fields = FIELDS | {
        "beams": beams,
        "max_new_tokens": count,
        "no_repeat_ngram_size": 3 * (beams > 1),
    }
    outputs = (
        in_slices(core, model, inputs, fields) if sliced else core.generate(model, inputs, fields)
    )
    found, _ = models.hypotheses(outputs)
    for b, k in np.ndindex(2, beams):
        expected = varied.log_probabilities(prompts[b], found[b][k])
        np.testing.assert_allclose(outputs[5].read()[b, k], expected, atol=1e-3)
    if not core.is_cuda:
        assert_same_as_in_whole_caches(core, model, inputs, fields, outputs)


@pytest.mark.parametrize("bidirectional", [[0, 0, 0], [0, 500, 20]])
@pytest.mark.parametrize("beams", [1, 2])
def test_prompts_that_go_round_the_ring(cpu_core, beams, bidirectional):
    model, fields = varied.model(cpu_core), FIELDS | {"beams": beams}
    inputs = {"source": padded([tokens(1537), tokens(800), tokens(226)])}  # Five full passes.
    inputs["bidirectional_lengths"] = np.array(bidirectional)
    outputs = cpu_core.generate(model, inputs, fields)
    assert_same_as_in_whole_caches(cpu_core, model, inputs, fields, outputs)


def test_the_most_drafts_fit_in_the_ring(cpu_core, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "64")
    # The forced text repeats itself for long, and then departs from the drafts.
    text = tokens(300)
    inputs = {"source": np.array([[4]]), "prefix": np.array([text + text[:150] + text[:20]])}
    model = varied.model(cpu_core, records=DENSE)
    fields = FIELDS | {"prefix_pad_id": 0, "max_new_tokens": 560}
    outputs = cpu_core.generate(model, inputs, fields)
    assert_same_as_in_whole_caches(cpu_core, model, inputs, fields, outputs)


def test_score_of_short_targets_around_one_that_goes_round_the_ring(cpu_core, one_core):
    targets = [tokens(n) for n in (200, 150, 900, 300)]
    inputs = {"source": np.array([[4]]), "target": padded(targets, -1)[None]}
    found, _ = cpu_core.score(varied.model(cpu_core), inputs, {})
    for row, target in zip(found[0], targets, strict=True):
        np.testing.assert_allclose(
            row[: len(target)], varied.log_probabilities([4], target), atol=1e-3
        )
