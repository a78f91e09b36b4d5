"""A lone sequence checks draft tokens. A batch does not, so the two must agree bit for bit."""

import functools
import itertools
import time

import numpy as np
import pytest

from paddle_fast.engine import _description as d
from paddle_fast.engine._records import number_inputs, record
from tests.core import varied
from tests.support.core import models

PROMPT = [9, 2, 2, 17, 5, 9, 2, 2, 17, 11, 9, 2]
FIELDS = {"rule": "v1", "fill_id": 0, "max_new_tokens": 40}


@pytest.fixture(autouse=True)
def six_tokens_per_step(monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "6")


def only(*tokens):
    """Few tokens make many matches."""
    return {"bad_words": [n for t in range(varied.VOCABULARY) if t not in tokens for n in (1, t)]}


def without_experts(core):
    records = [each for each in varied.RECORDS if each[0] != "experts"]
    return models.packed(core, records, varied.STATE)


def with_copy(core, model, inputs, fields):
    """Returns the inputs with the copy of the model's decoder."""
    asking = fields | {"check_only": True, "copy_decoder": True}
    return inputs | {"decoder_copy": core.generate(model, inputs, asking)[4]}


def generate(core, model, inputs, fields, draft=None):
    names, tensors = number_inputs(inputs)
    request = record("generate", {**names, **fields})
    if draft:
        request += f"\ndraft first_weight={len(tensors)}\n{draft[0]}"
        tensors += draft[1]
    return core.call("pf_generate", *model, request, tensors)


def step_sizes(core, model, inputs, fields, draft=None):
    """Yields the number of tokens that each step makes."""
    inputs, made = dict(inputs), 0
    while made < fields["max_new_tokens"]:
        outputs = generate(core, model, inputs, fields | {"slice_ms": 0}, draft)
        inputs.setdefault("state", outputs[4])
        yield outputs[1].read().item() - made
        made = outputs[1].read().item()


def first_row(outputs):
    return [outputs[i].read()[0].tobytes() for i in (0, 1, 2, 5)]


@pytest.mark.parametrize("source", ["look back", "copy", "model"])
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
def test_drafts_change_nothing(cpu_core, options, source):
    def inputs(rows):
        seeds = np.full(rows, 7) if "sample" in options else None
        return {"source": np.array([PROMPT] * rows), "seeds": seeds}

    model, fields = without_experts(cpu_core), FIELDS | options
    lone = with_copy(cpu_core, model, inputs(1), fields) if source == "copy" else inputs(1)
    draft = varied.model(cpu_core) if source == "model" else None
    expected = first_row(generate(cpu_core, model, inputs(2), fields))
    assert first_row(generate(cpu_core, model, lone, fields, draft)) == expected


@pytest.mark.parametrize(("setting", "most"), [("", {4, 6}), ("1", {1}), ("7", {7})])
def test_right_drafts_save_steps(cpu_core, monkeypatch, setting, most):
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", setting)
    model, inputs = without_experts(cpu_core), {"source": np.array([PROMPT])}
    sizes = list(step_sizes(cpu_core, model, inputs, FIELDS | only(2)))
    assert max(sizes) in most
    assert setting == "1" or len(sizes) < 20
    assert sum(sizes) == 40


@pytest.mark.parametrize("limit", range(20, 24))
def test_drafts_stay_inside_the_callers_cache(cpu_core, limit):
    cache, records = varied.new_caches(cpu_core, 1, len(PROMPT) + limit - 1, 1)
    fields = FIELDS | {"source": 0, "max_new_tokens": limit, **only(2)}
    request = record("generate", fields) + records
    inputs = [np.array([PROMPT]), cache]
    outputs = cpu_core.call("pf_generate", *without_experts(cpu_core), request, inputs)
    assert outputs[1].read().item() == limit
    assert cache.read().all()  # It is full, and the call has checked the guards around it.


# Two strips of a sketch and a part of a third, which ends inside a span's first panel.
WIDE = 4250
PROMPTS = np.random.default_rng(1).permutation(WIDE)[:48].reshape(12, 1, 4)


@functools.cache
def wide_model(core, precision="float32", seed=0, inner=90, sharpness=400.0, positions=64):
    """A random decoder that is sure of each token. Every weight has a say in which."""
    rng, state, width = np.random.default_rng(seed), {}, 72

    def linear(name, inputs, outputs, size=1.0):
        state[name] = rng.normal(0, size / inputs**0.5, (inputs, outputs)).astype(np.float32)
        return d.Linear(d.matrix(name, inputs, outputs))

    # The bias has half a say, and puts every logit below those of a panel's padding.
    state["bias"] = (sharpness * rng.normal(-9, 0.5, WIDE)).astype(np.float32)
    norm, table = d.Norm("rms", 1e-6, None), linear("table", width, WIDE).weight
    places = d.Array((), (), lambda: np.zeros((positions, width)))
    records = [
        d.stack(width, norm),
        d.embedding(table, positions=places),
        d.attention(
            "self", 3, 24, 0.2, [linear(n, width, width) for n in "qkvo"], norm_before=norm
        ),
        d.feed_forward(
            "silu", linear("up", width, inner), linear("down", inner, width), norm_before=norm
        ),
        d.head(d.Linear(linear("head", width, WIDE).weight, d.vector("bias", WIDE)), sharpness),
    ]
    return models.packed(core, records, state, precision)


def third_steps(core, model, fields, inputs=None, draft=None):
    """The first step ends the prompt, the second is timed, and the third drafts in any case."""
    each = ({"source": prompt, **(inputs or {})} for prompt in PROMPTS)
    steps = (step_sizes(core, model, own, FIELDS | fields, draft) for own in each)
    first, second, third = zip(*(itertools.islice(sizes, 3) for sizes in steps), strict=True)
    assert {*first, *second} == {1}
    return third


def copy_of(core, model):
    return with_copy(core, model, {"source": PROMPTS[0]}, FIELDS)["decoder_copy"]


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_a_copy_guesses_its_decoders_tokens(cpu_core, precision):
    model = wide_model(cpu_core, precision)
    assert set(third_steps(cpu_core, model, {})) == {1}
    sizes = third_steps(cpu_core, model, {}, {"decoder_copy": copy_of(cpu_core, model)})
    assert np.mean(sizes) > 2


@pytest.mark.parametrize("byte", [0, 0x3C, 0x7F, 0xFF])
def test_a_damaged_copy_changes_nothing(cpu_core, byte):
    model, inputs = wide_model(cpu_core), {"source": PROMPTS[0]}
    copy = np.full(copy_of(cpu_core, model).shape, byte, np.uint8)
    found = generate(cpu_core, model, inputs | {"decoder_copy": copy}, FIELDS)
    assert first_row(found) == first_row(generate(cpu_core, model, inputs, FIELDS))
    with pytest.raises(ValueError, match=r"decoder_copy is .*; this model's is"):
        generate(cpu_core, model, inputs | {"decoder_copy": copy[1:]}, FIELDS)


def test_a_model_that_drafts_for_itself_is_always_right(cpu_core, monkeypatch):
    model = wide_model(cpu_core)
    assert np.median(sizes := third_steps(cpu_core, model, {}, draft=model)) == 6
    assert min(sizes) > 1
    # So its caches stay right through steps and pauses, and it sees what the search sees.
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "2")
    sampling = {"sample": True, "temperature": 400.0, "repetition_penalty": 1.5}
    inputs = {"source": PROMPTS[0], "seeds": np.array([3])}
    sizes = list(step_sizes(cpu_core, model, inputs, FIELDS | sampling, model))
    assert sizes[:3] == [1, 1, 2]
    assert 2 in sizes[5:]
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "1")
    assert set(third_steps(cpu_core, model, {}, draft=model)) == {1}


@pytest.mark.parametrize("positions", [3, 6, 7, 20])
def test_a_draft_model_stops_at_the_end_of_its_positions(cpu_core, positions):
    model, inputs = wide_model(cpu_core), {"source": PROMPTS[0]}
    draft = wide_model(cpu_core, positions=positions)
    sizes = list(step_sizes(cpu_core, model, inputs, FIELDS, draft))
    assert sizes[2] == np.clip(positions - 4, 1, 6)
    assert sum(sizes) == 40


def test_drafts_that_do_not_pay_are_given_up(cpu_core):
    def seconds(model, tokens, draft=None):
        fields = FIELDS | {"max_new_tokens": tokens, "threads": 1}
        started = time.thread_time()
        generate(cpu_core, model, {"source": PROMPTS[0]}, fields, draft)
        return time.thread_time() - started

    model = wide_model(cpu_core, positions=400)
    useless = wide_model(cpu_core, seed=1, inner=30000, positions=400)
    # The draft model is sure of itself, so it would otherwise make five tokens in each step.
    assert seconds(model, 300, useless) < 8 * seconds(useless, 20)


def test_a_draft_model_must_fit_the_model(cpu_core):
    model, inputs = wide_model(cpu_core), {"source": PROMPTS[0]}
    with pytest.raises(ValueError, match="has 23 tokens; it must have the model's 4250"):
        generate(cpu_core, model, inputs, FIELDS, varied.model(cpu_core))
    with pytest.raises(ValueError, match="takes one row with one beam"):
        generate(cpu_core, model, inputs, FIELDS | {"beams": 2}, model)
