"""The engine's own caches: their 16-bit types."""

import numpy as np
import pytest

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

    # Two layers have keys and values, of 2 heads and the padding of a position.
    elements = 2 * 2 * (2 * varied.SIZE + 64)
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
