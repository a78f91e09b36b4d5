"""Whole generations through the C interface."""

import itertools

import numpy as np
import pytest

from tests.support import reference, tiny
from tests.support.core import models, sessions
from tests.support.tiny_reference import REFERENCE, STATE, reference_v2


def run_case(core, name, **more):
    case = tiny.CASES["beam"][name]
    options = case["kwargs"]
    rule = options["beam_search_version"]
    fields = {"rule": rule, "beams": options["beam_size"]}
    fields["length_penalty"] = options.get("alpha", 0.6)
    # PaddleNLP's v1 makes one token more than its limit.
    fields["max_new_tokens"] = options["max_out_len"] + (rule == "v1")
    fields["relative_length"] = options.get("rel_len", False)
    inputs = {}
    if "trg_word" in case:
        inputs["prefix"], fields["prefix_pad_id"] = np.array(case["trg_word"]), 0
    model = models.translator(core, STATE, 4)
    return case, *models.search(core, model, tiny.SOURCES, inputs, **fields, **more)


def names(rule):
    return [name for name in tiny.CASES["beam"] if name.startswith(rule)]


@pytest.mark.parametrize("name", names("v1"))
def test_v1_equals_paddlenlp(core, name):
    case, found, scores = run_case(core, name)
    assert found == case["hypotheses"]
    np.testing.assert_allclose(scores, case["scores"], atol=1e-3)


@pytest.mark.parametrize("returned", [1, 2])
@pytest.mark.parametrize("name", names("v1"))
def test_v1_drops_no_beam_that_paddlenlp_ranks_among_the_returned(core, name, returned):
    returned = min(returned, tiny.CASES["beam"][name]["kwargs"]["beam_size"])
    case, found, scores = run_case(core, name, returned=returned)
    assert found == [row[:returned] for row in case["hypotheses"]]
    np.testing.assert_allclose(scores, np.array(case["scores"])[:, :returned], atol=1e-3)


@pytest.mark.parametrize("name", names("v2"))
def test_v2_gives_paddlenlps_best_and_the_lower_beams_of_a_sentence_alone(core, name):
    case, found, scores = run_case(core, name)
    assert [row[0] for row in found] == [row[0] for row in case["hypotheses"]]
    np.testing.assert_allclose(scores[:, 0], np.array(case["scores"])[:, 0], atol=1e-3)
    alone = reference_v2(name)
    assert found == [[made for made, _ in row] for row in alone]
    np.testing.assert_allclose(scores, [[score for _, score in row] for row in alone], atol=1e-3)


@pytest.mark.parametrize("name", names("v2"))
def test_reference_v2_is_paddlenlps_when_it_runs_as_long_as_the_batch(name):
    case = tiny.CASES["beam"][name]
    in_batch = reference_v2(name, steps=case["shape"][1] - 1)
    assert [[made for made, _ in row] for row in in_batch] == case["hypotheses"]


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 0.02), ("bfloat16", 0.2)])
def test_16_bit_scores_follow_from_the_tokens(core, precision, tolerance):
    model = models.translator(core, STATE, 4, precision)
    found, scores = models.search(core, model, tiny.SOURCES[:3], beams=4, max_new_tokens=24)
    for source, row, row_scores in zip(tiny.ROWS, found, scores, strict=False):
        expected = [REFERENCE.score(REFERENCE.encode(source), made) for made in row]
        np.testing.assert_allclose(row_scores, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("rule", "penalty"), [("v1", 0), *(("hugging_face", p) for p in (-1, 0, 0.6, 2))]
)
def test_wide_beam_equals_exhaustive_search(core, rule, penalty):
    state = reference.random_state(3, vocabulary=4, width=12, inner=20)
    exact, source = reference.Transformer(state, 2), [3, 2, 1]
    memory = exact.encode(source)
    outputs = {tuple(tiny.until_eos(ids)) for ids in itertools.product(range(4), repeat=3)}
    ranked = sorted((exact.score(memory, list(m)) / len(m) ** penalty, m) for m in outputs)[::-1]
    fields = {"rule": rule, "beams": 65, "max_new_tokens": 3, "length_penalty": penalty}
    (found,), (scores,) = models.search(core, models.translator(core, state, 2), [source], **fields)
    assert found == [list(made) for _, made in ranked] + [[]] * (65 - len(ranked))
    expected = [score for score, _ in ranked] + [-np.inf] * (65 - len(ranked))
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_wide_beam_loses_no_candidate_to_its_floors(core):
    """Some beams here supply more of the best candidates than they list to set the floors."""
    model = models.translator(core, STATE, 4)
    fields = {"rule": "v2", "beams": 20, "max_new_tokens": 7, "length_penalty": 0.6}
    found, scores = models.search(core, model, tiny.SOURCES[:2], **fields)
    for row, hypotheses, row_scores in zip(tiny.ROWS[:2], found, scores, strict=True):
        expected = reference.search_v2(REFERENCE, row, 20, 7, 0.6)
        assert hypotheses == [ids for ids, _ in expected]
        np.testing.assert_allclose(row_scores, [score for _, score in expected], atol=1e-3)


@pytest.mark.parametrize("beams", [1, 3])
def test_bans_hold_and_scores_follow_from_the_tokens(core, beams):
    state = reference.random_state(4, vocabulary=9, width=50, inner=37)
    exact, source = reference.Transformer(state, 5), [5, 2, 7, 1]
    fields = {"beams": beams, "max_new_tokens": 12, "min_new_tokens": 9, "no_repeat_ngram_size": 2}
    fields |= {"bad_words": [1, 4, 2, 3, 6], "repetition_penalty": 1.3, "presence_penalty": 0.2}
    (found,), (scores,) = models.search(core, models.translator(core, state, 5), [source], **fields)

    memory = exact.encode(source)
    for made, score in zip(found, scores, strict=True):
        hidden = exact.stack(exact._embed([0, *made[:-1]]), memory)
        total = 0
        for step, token in enumerate(made):
            # Beam search edits log-probabilities; greedy search edits logits and normalises them.
            x = hidden[step] @ exact.table.T
            x = reference.log_softmax(x) if beams > 1 else x
            seen = [0, *made[:step]]
            x[seen] = np.where(x[seen] < 0, x[seen] * 1.3, x[seen] / 1.3) - 0.2
            x[[after for before, after in itertools.pairwise(seen) if before == seen[-1]]] = -np.inf
            x[[4, *[6] * (seen[-1] == 3), *[1] * (step < 9)]] = -np.inf
            assert beams > 1 or token == x.argmax()
            total += (x if beams > 1 else reference.log_softmax(x))[token]
        assert score == pytest.approx(total, abs=1e-3)


def test_stop_words_and_forced_tokens(core):
    model = models.translator(core, STATE, 4)
    greedy = tiny.GREEDY[0]
    stop = {"stop_words": [2, *greedy[1:3]], "max_new_tokens": 24}
    assert models.search(core, model, tiny.SOURCES[:1], **stop)[0] == [[greedy[:3]]]
    forced = {"first_id": greedy[0], "last_id": 9, "max_new_tokens": 3}
    found, scores = models.search(core, model, tiny.SOURCES[:1], **forced)
    assert found == [[[*greedy[:2], 9]]]
    assert scores[0, 0] == pytest.approx(tiny.CASES["greedy"]["step_log_probs"][0][1], abs=1e-4)


def test_sampling_repeats_by_seed_and_scores_its_tokens(core):
    model = models.translator(core, STATE, 4)

    def draw(seeds, rows):
        fields = {"sample": True, "seed_per_row": len(seeds) > 1, "max_new_tokens": 6}
        inputs = {"seeds": np.array(seeds)}
        return models.search(core, model, tiny.SOURCES[[2] * rows], inputs, **fields)

    found, scores = draw([5], 6)
    assert found == draw([5], 6)[0] != draw([6], 6)[0]
    assert len({tuple(made) for (made,) in found}) > 1
    assert draw([1, 2, 3], 3)[0][1:] == draw([2, 3], 2)[0]
    memory = REFERENCE.encode(tiny.ROWS[2])
    expected = [REFERENCE.score(memory, made) for (made,) in found]
    np.testing.assert_allclose(scores[:, 0], expected, atol=1e-3)


def test_beams_write_over_the_cache_entries_that_they_abandon(cpu_core):
    beams, steps, layers, width = 8, 24, 2, 64
    fields = {"rule": "v1", "beams": beams, "max_new_tokens": steps, "min_new_tokens": steps}
    session = sessions.open_session(cpu_core, models.translator(cpu_core, STATE, 4))
    sessions.run(session, {"source": tiny.SOURCES[:1]}, {**fields, "pad_id": 0, **models.IDS})
    all_entries = 2 * layers * (1 + beams * (steps - 1)) * width * 4
    assert 0 < session.describe()["bytes"] < all_entries * 3 / 4  # The pool keeps its few pages.


def test_decoder_alone_takes_the_callers_encoder_output(core):
    records = models.translation_records(STATE, 4)
    decoder = [index for index, (kind, _) in enumerate(records) if kind == "stack"][1]
    memory = np.full((3, 11, 64), np.nan, np.float32)
    for row, source in zip(memory, tiny.ROWS, strict=False):
        row[: len(source)] = REFERENCE.encode(source)
    inputs = {"memory": memory, "memory_lengths": np.array(tiny.CASES["src_lengths"][:3])}
    fields = {"rule": "v1", "beams": 4, "max_new_tokens": 24, **models.IDS}
    outputs = core.generate(models.packed(core, records[decoder:], STATE), inputs, fields)
    assert models.hypotheses(outputs)[0] == tiny.HYPOTHESES[:3]


@pytest.mark.parametrize("rule", ["v1", "v2", "hugging_face"])
def test_row_has_the_same_bits_in_any_batch_padding_and_thread_count(cpu_core, rule):
    # Wide and long enough that work is shared between threads.
    state = reference.random_state(5, vocabulary=300, width=192, inner=260, positions=600)
    model = models.translator(cpu_core, state, 3, "bfloat16")
    rng = np.random.default_rng(0)
    rows = [rng.integers(2, 300, length) for length in (1, 1, 4, 2, 600, 37)]

    def decode(order, threads, width):
        ids = rng.integers(-5, 900, (len(order), width))
        mask = np.zeros_like(ids)
        for i, index in enumerate(order):
            first = rng.integers(width - len(rows[index]) + 1)
            where = slice(first, first + len(rows[index]))
            ids[i, where], mask[i, where] = rows[index], 1
        fields = {"rule": rule, "beams": 3, "max_new_tokens": 9, "pad_id": None, "threads": threads}
        found, scores = models.search(cpu_core, model, ids, {"source_mask": mask}, **fields)
        return {index: (found[i], scores[i].tobytes()) for i, index in enumerate(order)}

    alone = {index: decode([index], 1, len(row))[index] for index, row in enumerate(rows)}
    for threads in (1, 2):
        assert decode(rng.permutation(len(rows)), threads, 611) == alone


@pytest.mark.parametrize(("rule", "beams"), [("v1", 1), ("v1", 2), ("v2", 2), ("hugging_face", 2)])
def test_banning_every_token_is_an_error(core, rule, beams):
    model = models.translator(core, reference.random_state(3, 4, 12, 20), 2)
    fields = {"rule": rule, "beams": beams, "max_new_tokens": 9, "end_ids": None}
    with pytest.raises(FloatingPointError, match="ban every token"):
        models.search(core, model, [[3, 1]], no_repeat_ngram_size=1, **fields)


def test_empty_batch(core):
    model, no_rows = models.translator(core, STATE, 4), np.zeros((0, 5), np.int64)
    found, scores = models.search(core, model, no_rows, beams=2, max_new_tokens=4)
    assert (found, scores.shape) == ([], (0, 2))


@pytest.mark.parametrize("name", ["encoder.layers.0.linear1.weight", "decoder.norm.bias"])
def test_nan_never_comes_back_as_tokens(core, name):
    state = {**STATE, f"transformer.{name}": STATE[f"transformer.{name}"].copy()}
    state[f"transformer.{name}"].flat[3] = np.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        models.search(core, models.translator(core, state, 4), tiny.SOURCES[:2], max_new_tokens=5)


@pytest.mark.parametrize(
    ("sources", "fields", "message"),
    [
        ([[5, 60]], {}, "id 60 at row 0, column 1 .* 0 to 59"),
        ([[5, 1], [-1, 1]], {}, "id -1 at row 1"),
        ([[5, 1], [0, 0]], {}, "row 1 is empty or all padding"),
        (np.zeros((2, 0), np.int64), {}, "row 0 is empty"),
        ([[5] * 66], {}, "66 tokens; the model has positions for 65"),
        ([5, 1], {}, r"int64 \[2\]; its shape must be \[\*, \*\]"),
        (np.ones((1, 2), np.float32), {}, "must be int32 or int64"),
        ([[5, 1]], {"max_new_tokens": 66}, "limit is 66 tokens; the model has positions for 65"),
        ([[5, 1]], {"beams": 0}, "beams is 0; it must be an integer from 1"),
        ([[5, 1]], {"end_ids": 60}, "end_ids is 60"),
        ([[5, 1]], {"bad_words": [3, 4]}, "cut-off word"),
        ([[5, 1]], {"length_penalty": "nan"}, "must be a finite number"),
        ([[5, 1]], {"rule": "v3"}, "one of v1 v2"),
        ([[5, 1]], {"top_k": 3}, "unusable field 'top_k'"),
    ],
)
def test_bad_request_is_named_and_the_next_call_works(core, sources, fields, message):
    model = models.translator(core, STATE, 4)
    with pytest.raises(ValueError, match=message):
        models.search(core, model, sources, **{"max_new_tokens": 65, **fields})
    assert models.search(core, model, [tiny.ROWS[1]], max_new_tokens=65)[0] == [[[6, 1]]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version=1", "version=2", "format version 2"),
        (
            "inner=128",
            "inner=129",
            r"'up' is float32 \[2, 64, 64\]; its shape must be \[3, 64, 64\]",
        ),
        ("heads=4", "heads=5", "its shape must be"),
        ("activation=relu", "activation=tanh", "one of none relu"),
        ("activation=relu", "activation=relu window=3", "field 'window'"),
        ("final_norm.gain=0", "final_norm.gain=999", "weight 999 is named"),
        (" final_norm.gain=0", "", "weight 0 is never used"),
        ("\nhead ", "\ntail ", "unknown or repeated record 'tail'"),
    ],
)
def test_description_that_does_not_fit_its_weights_is_refused(core, old, new, message):
    description, weights = models.translator(core, STATE, 4)
    with pytest.raises(ValueError, match=message):
        models.search(core, (description.replace(old, new, 1), weights), [[5, 1]], max_new_tokens=3)


def test_lack_of_memory_is_an_exception(core):
    model = models.translator(core, STATE, 4)
    core.memory_limit = 200_000
    with pytest.raises(MemoryError, match=r"out of (host|GPU) memory for \d+ bytes"):
        models.search(core, model, tiny.SOURCES, beams=256, max_new_tokens=60)
    assert models.search(core, model, [tiny.ROWS[1]], max_new_tokens=9)[0] == [[[6, 1]]]
