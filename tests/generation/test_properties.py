"""What holds for any model, shape and options, on examples that are drawn alike in every run."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import paddle_fast as pf
from tests.support import decoders
from tests.support.ft_reference import T5
from tests.support.graphs import predictor_of
from tests.support.hugging_face import teacher_forced
from tests.support.ids import padded, trimmed
from tests.support.reference import log_softmax

VOCABULARY = 23


def for_examples(quick, *strategies):
    """Makes a test of so many examples, and a stress test of twenty times as many."""

    def make(check):
        @pytest.mark.parametrize(
            "count", [quick, pytest.param(20 * quick, marks=pytest.mark.stress)]
        )
        def test(count):
            fixed = {"derandomize": True, "database": None, "deadline": None}

            @settings(max_examples=count, suppress_health_check=list(HealthCheck), **fixed)
            @given(st.tuples(*strategies))
            def run(example):
                with tempfile.TemporaryDirectory() as folder:
                    check(Path(folder), *example)

            run()

        return test

    return make


def one_of(*values):
    return st.sampled_from(values)


@st.composite
def t5_models(draw):
    head_size, with_bias = draw(one_of(1, 6, 16, 48, 80)), draw(st.booleans())
    experts = draw(one_of(0, 0, 2, 5))
    absolute = bool(experts) or draw(st.booleans())
    chosen = {
        "width": draw(one_of(8, 50, 64, 65)),
        "heads": draw(st.integers(1, 3)),
        "head_size": head_size,
        "inner": draw(one_of(3, 64, 130)),
        "layers": draw(st.integers(1, 2)),
        "with_bias": with_bias,
        "q_scaling": 1 if with_bias else head_size**-0.5,
        "absolute": absolute,
        "buckets": 64 if absolute else 8,
        "max_distance": 12,
        "dtype": draw(one_of(np.float32, np.float16)),
        "seed": draw(st.integers(0, 9)),
    }
    if experts:
        chosen |= {"experts": experts, "moe_k": draw(st.integers(1, 2)), "moe_layers": (0,)}
    else:
        chosen["activation"] = draw(one_of("relu", "gelu", "silu", "geglu", "SiGLU"))
        chosen |= {"adapter": draw(one_of(0, 5)), "adapter_position": draw(one_of("pre", "post"))}
        chosen["tied"] = draw(st.booleans())
    return T5, chosen


@st.composite
def language_models(draw):
    cache_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    chosen = {
        "family": draw(one_of(*decoders.FAMILIES)),
        "hidden_size": 6 * draw(one_of(2, 22)),
        "num_attention_heads": cache_heads * group,
        "num_key_value_heads": cache_heads,
        "head_dim": draw(one_of(2, 10, 48)),
    }
    return decoders, chosen


def build(folder, drawn):
    """Ours, and an independent function from a source and an output to each token's logits."""
    kind, chosen = drawn
    if kind is T5:
        t5 = T5(vocabulary=VOCABULARY, **chosen)
        t5.write_folder(folder, deepspeed=bool(t5.experts))
        return pf.load(folder), lambda source, made: t5.decode(t5.encode(source), made)[0]
    theirs = decoders.save(folder=folder, vocab_size=VOCABULARY, **chosen)
    return pf.load(folder), functools.partial(teacher_forced, theirs, normalised=False)


MODELS = t5_models() | language_models()
TOKEN = st.integers(3, VOCABULARY - 1)
SOURCES = st.lists(
    st.integers(1, 40).flatmap(lambda n: st.lists(TOKEN, min_size=n, max_size=n)),
    min_size=1,
    max_size=5,
)
WORDS = st.lists(st.lists(TOKEN, min_size=1, max_size=3), min_size=1, max_size=3)


def options(*methods, **optional):
    shared = st.fixed_dictionaries({"max_new_tokens": st.integers(4, 20)}, optional=optional)
    return st.builds(lambda a, b: a | b, st.one_of(*methods), shared)


GREEDY = st.just({})
BEAMS = st.integers(2, 5).flatmap(
    lambda beams: st.fixed_dictionaries(
        {"num_beams": st.just(beams), "num_return_sequences": st.integers(1, beams)},
        optional={"length_penalty": one_of(-1, 0, 0.6, 2), "early_stopping": one_of(True, "never")},
    )
)
SAMPLING = st.fixed_dictionaries(
    {"do_sample": st.just(True)},
    optional={"temperature": one_of(0.5, 2), "top_k": one_of(0, 1, 5), "top_p": one_of(0.3, 0.9)},
)
ENDINGS = {"eos_token_id": st.lists(TOKEN, max_size=3), "stop_words_ids": WORDS}
EDITS = {
    "min_new_tokens": st.integers(0, 4),
    "repetition_penalty": one_of(0.7, 1.5),
    "presence_penalty": one_of(-0.5, 2),
    "no_repeat_ngram_size": st.integers(2, 3),
    "bad_words_ids": WORDS,
}


def seeds(chosen, rows):
    return {"seed": list(rows)} if chosen.get("do_sample") else {}


@for_examples(40, MODELS, SOURCES, options(GREEDY, BEAMS, SAMPLING, **ENDINGS))
def test_scores_follow_from_tokens_cached_or_not(folder, drawn, sources, chosen):
    model, logits_of = build(folder, drawn)
    result = model.generate(sources, **chosen, **seeds(chosen, range(len(sources))))
    # A random model writes ids that would pass for padding if all targets had one length.
    uncached = model.score([*sources, [3]], [*(row[0] for row in result.sequences), []])
    for row, source in enumerate(sources):
        for k, made in enumerate(result.sequences[row]):
            logits, places = logits_of(source, made), (range(len(made)), made)
            steps = log_softmax(logits / chosen.get("temperature", 1))[places]
            np.testing.assert_allclose(result.log_probabilities[row][k], steps, 1e-3, 1e-3)
            power = chosen.get("length_penalty", 1) if "num_beams" in chosen else 0
            expected = steps.sum() / len(made) ** power
            assert result.scores[row][k] == pytest.approx(expected, rel=1e-3, abs=5e-3)
            if k == 0:
                np.testing.assert_allclose(uncached[row], log_softmax(logits)[places], 1e-3, 1e-3)


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="only the CPU promises the same bits")
@for_examples(
    40,
    MODELS,
    SOURCES,
    options(GREEDY, BEAMS, SAMPLING, **ENDINGS, **EDITS),
    one_of("auto", "bfloat16", "int8"),
)
def test_batched_equals_alone(folder, drawn, sources, chosen, precision):
    build(folder, drawn)
    model, serial = pf.load(folder, precision), pf.load(folder, precision, threads=1)
    together = model.generate(sources, **chosen, **seeds(chosen, range(len(sources))))
    for row, source in enumerate(sources):
        alone = serial.generate([source], **chosen, **seeds(chosen, [row]))
        assert alone.sequences[0] == together.sequences[row]
        assert alone.scores[0] == together.scores[row]


@for_examples(8, MODELS, SOURCES, options(GREEDY, BEAMS, **ENDINGS, **EDITS), st.booleans())
def test_exported_equals_eager(folder, drawn, sources, chosen, optimise):
    model, _ = build(folder / "original", drawn)
    expected = model.generate(sources, **chosen)
    pf.export(model, folder / "exported", **chosen)
    assert pf.load(folder / "exported").generate(sources) == expected

    ids = paddle.to_tensor(padded(sources, left=True))
    run = predictor_of(folder / "exported" / "model", optimise)
    made, lengths, scores, *_ = run(ids, (ids != 0).astype("int64"))
    assert trimmed(made, lengths) == expected.sequences
    assert scores.tolist() == expected.scores
