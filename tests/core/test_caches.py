"""The engine's own caches: their 16-bit types, and the windows of sliding layers."""

import numpy as np
import pytest

from tests.core import varied
from tests.core.varied import FIELDS, PROMPTS
from tests.support.core import models, sessions
from tests.support.ids import padded

NARROW = ["float16", "bfloat16"]


def peak_bytes(core, model, **fields):
    session = sessions.open_session(core, model)
    sessions.run(session, {"source": np.array([[4]])}, FIELDS | fields)
    return session.memory.peak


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
        outputs = cpu_core.generate(
            varied.model(cpu_core, cache, varied.DENSE), inputs, FIELDS | fields
        )
        return outputs[0].read()[0, 0].tolist(), outputs[5].read()[0, 0].tolist()

    made, decoded = run(PROMPTS[1], 2, 40)
    assert run(PROMPTS[1], 1, 40) == (made, decoded)
    assert run(PROMPTS[1] + made[:25], 2, 15) == (made[25:], decoded[25:])


@pytest.mark.parametrize("cache", NARROW)
def test_a_narrow_cache_takes_half_the_memory(core, cache):
    def per_token(model):
        small, large = (peak_bytes(core, model, max_new_tokens=n) for n in (16, 48))
        return (large - small) / 32

    # Two layers have keys and values, of 2 heads.
    elements = 2 * 2 * 2 * varied.SIZE
    wide, narrow = (varied.model(core, each, varied.UNWINDOWED) for each in ("float32", cache))
    assert per_token(wide) - per_token(narrow) == 2 * elements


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


def assert_right(prompts, outputs):
    for b, row in enumerate(models.hypotheses(outputs)[0]):
        for k, made in enumerate(row):
            expected = varied.log_probabilities(prompts[b], made)
            np.testing.assert_allclose(outputs[5].read()[b, k], expected, atol=1e-3)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_sliding_layers_memory_is_bounded(cpu_core, beams):
    def growth(window):
        """What a layer adds to the peak when 400 more tokens are made."""
        stack, embedding, (kind, fields), *_, head = varied.RECORDS
        layers = [[(kind, fields | {"window": window})] * count for count in (1, 2)]
        (a, b), (c, d) = (
            [peak_bytes(cpu_core, model, beams=beams, max_new_tokens=n) for n in (200, 600)]
            for model in (
                varied.model(cpu_core, records=[stack, embedding, *each, head]) for each in layers
            )
        )
        return ((d - c) - (b - a)) / (2 * 2 * varied.SIZE * 4)  # in tokens

    assert growth(50) < 100 < 350 < growth(None)


@pytest.mark.parametrize("beams", [1, 2])
def test_generation_far_past_the_window(core, beams):
    prompts, count = [PROMPTS[1], tokens(60)], 70 if core.is_cuda else 150
    fields = {"beams": beams, "max_new_tokens": count, "no_repeat_ngram_size": 3 * (beams > 1)}
    assert_right(
        prompts, core.generate(varied.model(core), {"source": padded(prompts)}, FIELDS | fields)
    )


@pytest.mark.parametrize("beams", [1, 2])
def test_prompts_far_past_the_window(cpu_core, beams):
    prompts = [tokens(1537)[::-1], tokens(800), tokens(226)]  # Five passes. The last two share.
    fields = FIELDS | {"beams": beams}
    assert_right(
        prompts, cpu_core.generate(varied.model(cpu_core), {"source": padded(prompts)}, fields)
    )


def test_tokens_that_see_each_other_among_other_long_prompts(cpu_core):
    """Passes end elsewhere than for the row alone."""
    model, prompts, whole = (
        varied.model(cpu_core),
        [tokens(700), tokens(800), tokens(226)],
        [0, 600, 226],
    )

    def values(rows):
        inputs = {"source": padded(prompts[rows]), "bidirectional_lengths": np.array(whole[rows])}
        return cpu_core.generate(model, inputs, FIELDS)[5].read().tolist()

    assert values(slice(3)) == [values(slice(b, b + 1))[0] for b in range(3)]


def test_the_most_drafts_find_their_windows(cpu_core, monkeypatch):
    # The forced text repeats itself for long, and then departs from the drafts.
    text = tokens(300)
    inputs = {"source": np.array([[4]]), "prefix": np.array([text + text[:150] + text[:20]])}
    model, found = varied.model(cpu_core, records=varied.DENSE), []
    for per_step in ("64", "1"):
        monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", per_step)
        outputs = cpu_core.generate(
            model, inputs, FIELDS | {"prefix_pad_id": 0, "max_new_tokens": 560}
        )
        found.append([outputs[i].read().tobytes() for i in (0, 1, 2, 5)])
    assert found[0] == found[1]


def test_score_of_short_targets_around_one_that_goes_round_the_ring(cpu_core, one_core):
    targets = [tokens(n) for n in (200, 150, 900, 300)]
    inputs = {"source": np.array([[4]]), "target": padded(targets, -1)[None]}
    found, _ = cpu_core.score(varied.model(cpu_core), inputs, {})
    for row, target in zip(found[0], targets, strict=True):
        np.testing.assert_allclose(
            row[: len(target)], varied.log_probabilities([4], target), atol=1e-3
        )
