"""A lone sequence checks draft tokens. A batch does not, so the two must agree bit for bit."""

import numpy as np
import pytest

from paddle_fast.engine._records import record
from tests.core import varied
from tests.support.core import models

PROMPT = [9, 2, 2, 17, 5, 9, 2, 2, 17, 11, 9, 2]
FIELDS = {"rule": "v1", "fill_id": 0, "max_new_tokens": 40}


def only(*tokens):
    """Few tokens make many matches."""
    return {"bad_words": [n for t in range(varied.VOCABULARY) if t not in tokens for n in (1, t)]}


def without_experts(core):
    records = [each for each in varied.RECORDS if each[0] != "experts"]
    return models.packed(core, records, varied.STATE)


@pytest.mark.parametrize(
    "options",
    [
        {},
        only(2, 9, 17),
        {"rule": "hugging_face", **only(2, 9)},
        {"stop_words": [6, 2, 2, 2, 2, 2, 2], **only(2)},
        {"repetition_penalty": 1.05, "no_repeat_ngram_size": 5},
        {"sample": True, "seed_per_row": True, **only(2, 9)},
        *({"max_new_tokens": limit, **only(2)} for limit in range(20, 24)),
    ],
    ids=str,
)
def test_drafts_change_nothing(cpu_core, options):
    def first_row(rows):
        inputs = {"source": np.array([PROMPT] * rows)}
        inputs["seeds"] = np.full(rows, 7) if "sample" in options else None
        outputs = cpu_core.generate(without_experts(cpu_core), inputs, FIELDS | options)
        return [outputs[i].read()[0].tobytes() for i in (0, 1, 2, 5)]

    assert first_row(1) == first_row(2)


@pytest.mark.parametrize(("setting", "most"), [("", 4), ("1", 1), ("7", 7)])
def test_right_drafts_save_steps(cpu_core, monkeypatch, setting, most):
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", setting)
    model, inputs, lengths = without_experts(cpu_core), {"source": np.array([PROMPT])}, [0]
    while lengths[-1] < 40:
        outputs = cpu_core.generate(model, inputs, FIELDS | {"slice_ms": 0, **only(2)})
        inputs.setdefault("state", outputs[4])
        lengths.append(outputs[1].read().item())
    assert np.diff(lengths).max() == most
    assert most == 1 or len(lengths) < 20
    assert lengths[-1] == 40


@pytest.mark.parametrize("limit", range(20, 24))
def test_drafts_stay_inside_the_callers_cache(cpu_core, limit):
    cache, records = varied.new_caches(cpu_core, 1, len(PROMPT) + limit - 1, 1)
    fields = FIELDS | {"source": 0, "max_new_tokens": limit, **only(2)}
    request = record("generate", fields) + records
    inputs = [np.array([PROMPT]), cache]
    outputs = cpu_core.call("pf_generate", *without_experts(cpu_core), request, inputs)
    assert outputs[1].read().item() == limit
    assert cache.read().all()  # It is full, and the call has checked the guards around it.
