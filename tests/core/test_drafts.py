"""A lone sequence checks draft tokens. A batch does not, so the two must agree bit for bit."""

import functools
import itertools
import time

import numpy as np
import pytest

from paddle_fast.engine import _description as d
from tests.core import varied
from tests.support.core import models
from tests.support.core.sessions import add, open_session, run

PROMPT = [9, 2, 2, 17, 5, 9, 2, 2, 17, 11, 9, 2]
FIELDS = {"rule": "v1", "fill_id": 0, "max_new_tokens": 40}


@pytest.fixture(autouse=True)
def six_tokens_per_step(monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "6")


def only(*tokens):
    """Few tokens make many matches."""
    return {"bad_words": [n for t in range(varied.VOCABULARY) if t not in tokens for n in (1, t)]}


def without_experts(core):
    return varied.model(core, records=varied.DENSE)


def with_copy(core, model, inputs, fields):
    """Returns a session that makes its copy once the next request has its first token."""
    session = open_session(core, model, copy_decoder=True)
    run(session, inputs, fields)
    return session


def step_sizes(session, inputs, fields):
    """Yields the number of tokens that each step makes."""
    stream, ended = add(session, inputs, fields, "tokens"), False
    while not ended:
        ((_, made),) = stream.read(0)
        ended = made.finish_reason
        yield len(made.ids)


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
    session = open_session(cpu_core, model, varied.model(cpu_core) if source == "model" else None)
    if source == "copy":
        session = with_copy(cpu_core, model, inputs(1), fields)
    assert run(session, inputs(1), fields) == run(session, inputs(2), fields)[:1]
    assert session.describe()["has_copy"] == (source == "copy")


@pytest.mark.parametrize(("setting", "most"), [("", {4, 6}), ("1", {1}), ("7", {7})])
def test_right_drafts_save_steps(cpu_core, monkeypatch, setting, most):
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", setting)
    model, inputs = without_experts(cpu_core), {"source": np.array([PROMPT])}
    sizes = list(step_sizes(open_session(cpu_core, model), inputs, FIELDS | only(2)))
    assert max(sizes) in most
    assert setting == "1" or len(sizes) < 20
    assert sum(sizes) == 40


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


def third_steps(session):
    """The first step ends the prompt, the second is timed, and the third drafts in any case."""
    steps = (step_sizes(session, {"source": prompt}, FIELDS) for prompt in PROMPTS)
    first, second, third = zip(*(list(itertools.islice(sizes, 3)) for sizes in steps), strict=True)
    assert {*first, *second} == {1}
    return third


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_a_copy_guesses_its_decoders_tokens(cpu_core, precision):
    model = wide_model(cpu_core, precision)
    assert set(third_steps(open_session(cpu_core, model))) == {1}
    assert np.mean(third_steps(with_copy(cpu_core, model, {"source": PROMPTS[0]}, FIELDS))) > 2


def test_a_model_that_drafts_for_itself_is_always_right(cpu_core, monkeypatch):
    model = wide_model(cpu_core)
    assert np.median(sizes := third_steps(open_session(cpu_core, model, model))) == 6
    assert min(sizes) > 1
    # So its caches stay right through steps and pauses, and it sees what the search sees.
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "2")
    sampling = {"sample": True, "temperature": 400.0, "repetition_penalty": 1.5}
    inputs = {"source": PROMPTS[0], "seeds": np.array([3])}
    sizes = list(step_sizes(open_session(cpu_core, model, model), inputs, FIELDS | sampling))
    assert sizes[:3] == [1, 1, 2]
    assert 2 in sizes[5:]
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "1")
    assert set(third_steps(open_session(cpu_core, model, model))) == {1}


@pytest.mark.parametrize("positions", [3, 6, 7, 20])
def test_a_draft_model_stops_at_the_end_of_its_positions(cpu_core, positions):
    model, inputs = wide_model(cpu_core), {"source": PROMPTS[0]}
    draft = wide_model(cpu_core, positions=positions)
    sizes = list(step_sizes(open_session(cpu_core, model, draft), inputs, FIELDS))
    assert sizes[2] == np.clip(positions - 4, 1, 6)
    assert sum(sizes) == 40


def test_drafts_that_do_not_pay_are_given_up(cpu_core):
    def seconds(model, tokens, draft=None):
        fields = FIELDS | {"max_new_tokens": tokens}
        session = open_session(cpu_core, model, draft, counted=False, threads=1)
        started = time.thread_time()
        run(session, {"source": PROMPTS[0]}, fields)
        return time.thread_time() - started

    model = wide_model(cpu_core, positions=400)
    useless = wide_model(cpu_core, seed=1, inner=30000, positions=400)
    # The draft model is sure of itself, so it would otherwise make five tokens in each step.
    assert seconds(model, 300, useless) < 8 * seconds(useless, 20)


def test_a_draft_model_must_fit_the_model(cpu_core):
    with pytest.raises(ValueError, match="has 23 tokens; it must have the model's 4250"):
        open_session(cpu_core, wide_model(cpu_core), varied.model(cpu_core))
