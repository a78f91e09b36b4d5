"""Split models through the C interface, against the whole model in double precision."""

import numpy as np
import pytest

from paddle_fast.engine import _core
from paddle_fast.engine._description import with_cache_precision
from paddle_fast.engine._split import Split
from tests.core import varied
from tests.core.ranks import Rank, on_every_rank
from tests.core.varied import FIELDS, PROMPTS, greedy, log_probabilities
from tests.support import reference
from tests.support.core import models, sessions
from tests.support.ids import padded

TOKENS = np.random.default_rng(0).integers(0, varied.VOCABULARY, (3, 9))
LONG = np.random.default_rng(0).integers(1, varied.VOCABULARY, (1, 72))
SAMPLES = np.array([[0] * 9, [0] * 4 + [1] * 5, [0] * 7 + [1] * 2])
STATE = reference.random_state(0, vocabulary=11, width=24, inner=50, layers=3)
SOURCES = [[3, 4, 5, 6, 7], [8], [9, 2, 2], [4, 10]]


def decoder_only(rank):
    core, model = rank.core, rank.model(varied.RECORDS, varied.STATE)
    seen = np.tril(SAMPLES[:, :, None] == SAMPLES[:, None])
    inputs = [TOKENS, np.where(seen[:, None], 0, -np.inf).astype(np.float32), seen.sum(2) - 1]
    (logits,) = core.call("pf_forward", *model, "forward tokens=0 self_mask=1 positions=2", inputs)
    log, source = list(rank.log), {"source": padded(PROMPTS)}
    made = models.hypotheses(core.generate(model, source, FIELDS))[0]
    beams = models.hypotheses(core.generate(model, source, {**FIELDS, "beams": 3}))
    # Every rank must hand over the same tokens at each turn.
    fields = {**FIELDS, "max_new_tokens": 7, "live_beams": 2}
    stream = sessions.add(sessions.open_session(core, model), source, fields, "tokens")
    paused = [[(row, made.ids) for row, made in stream.read(20)] for _ in range(3)]
    scored = core.score(model, {**source, "target": TOKENS[:, None]}, {"pad_id": 0})[0]
    return logits.read(), made, beams, paused, scored, log


@pytest.mark.parametrize(("tensor", "stages"), [(4, 1), (2, 2)])
def test_every_kind_of_sublayer(one_core, tensor, stages):
    """Four ranks are more than the two cache heads, and divide neither 23 tokens nor 30 columns."""
    first, *others = on_every_rank(one_core, tensor, stages, decoder_only)
    for other in others:
        np.testing.assert_equal(other[:-1], first[:-1])
    logits, made, (beams, scores), _, scored, log = first
    for row, sample, found in zip(TOKENS, SAMPLES, logits, strict=True):
        alone = [varied.logits(row[sample == n]) for n in set(sample)]
        np.testing.assert_allclose(found, np.concatenate(alone), atol=5e-5)
    assert made == [[greedy(prompt, 5)] for prompt in PROMPTS]
    for b, prompt in enumerate(PROMPTS):
        sums = [log_probabilities(prompt, ids).sum() for ids in beams[b]]
        np.testing.assert_allclose(scores[b], sums, atol=1e-4)
        expected = log_probabilities(prompt, TOKENS[b].tolist())
        np.testing.assert_allclose(scored[b, 0], expected, atol=1e-4)
    # The first stage sent each row on before it began the next.
    assert [size for name, size in log if name == "send"] == [9 * varied.WIDTH] * 3 * (stages - 1)


def edited_conversation(rank):
    """Only the first stage has a sliding layer."""
    session = sessions.open_session(rank.core, rank.model(varied.RECORDS, varied.STATE))
    fields = FIELDS | {"hold": True, "max_new_tokens": 1}
    (first := sessions.add(session, {"source": LONG}, fields)).read()
    before = session.describe()["prompt_tokens"]
    made = sessions.ids_of(sessions.run(session, {"source": LONG[:, :20]}, fields))
    first.release()
    return made, session.describe()["prompt_tokens"] - before


def test_all_stages_find_the_same_held_pages(one_core):
    expected = [[greedy(LONG[0, :20].tolist(), 1)]], 3
    assert list(on_every_rank(one_core, 1, 2, edited_conversation)) == [expected] * 2


def int4_logits(rank):
    model = rank.model(varied.RECORDS, varied.STATE, "int4")
    inputs = [TOKENS, np.triu(np.full((3, 1, 9, 9), -np.inf, np.float32), 1)]
    return rank.core.call("pf_forward", *model, "forward tokens=0 self_mask=1", inputs)[0].read()


@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 2)])
def test_each_rank_quantises_its_own_share(one_core, tensor, stages):
    first, second = on_every_rank(one_core, tensor, stages, int4_logits)
    np.testing.assert_array_equal(first, second)
    expected = np.array([varied.logits(row) for row in TOKENS])
    assert 0.01 < np.linalg.norm(first - expected) / np.linalg.norm(expected) < 0.35


def narrow_windows(rank):
    description, weights = rank.model(varied.RECORDS, varied.STATE)
    model, source = (with_cache_precision(description, "bfloat16"), weights), {"source": LONG}
    outputs = rank.core.generate(model, source, FIELDS)
    scored, _ = rank.core.score(model, source | {"target": outputs[0].read()}, {})
    return outputs[0].read()[0, 0], outputs[5].read()[0, 0], scored[0, 0]


def test_a_prompt_leaves_a_16_bit_window_in_micro_batches(one_core):
    for made, *found in on_every_rank(one_core, 1, 2, narrow_windows):
        rounded, exact = (log_probabilities(LONG[0], made, c) for c in ("bfloat16", "float32"))
        np.testing.assert_allclose(found, [rounded] * 2, atol=np.abs(rounded - exact).max() / 4)


def full_experts(rank):
    records = [(k, f | {"capacity": 3} if k == "experts" else f) for k, f in varied.RECORDS]
    model = rank.model(records, varied.STATE)
    (logits,) = rank.core.call("pf_forward", *model, "forward tokens=0 causal=1", [TOKENS])
    # Micro-batches end inside the targets.
    given = {"source": TOKENS[:, :2], "target": TOKENS[:, None, 2:]}
    made = models.hypotheses(rank.core.generate(model, {"source": padded(PROMPTS)}, FIELDS))[0]
    return logits.read(), rank.core.score(model, given, {})[0], made


@pytest.mark.parametrize(("tensor", "stages"), [(1, 1), (2, 2)])
def test_experts_take_only_their_capacity(one_core, tensor, stages):
    expected = np.array([varied.logits(row, capacity=3) for row in TOKENS])
    scores = np.take_along_axis(reference.log_softmax(expected[:, 1:-1]), TOKENS[:, 2:, None], 2)
    for logits, scored, made in on_every_rank(one_core, tensor, stages, full_experts):
        np.testing.assert_allclose(logits, expected, atol=5e-5)
        np.testing.assert_allclose(scored[:, 0], scores[..., 0], atol=1e-4)
        assert made == [[greedy(prompt, 5)] for prompt in PROMPTS]


def translation(rank):
    model = rank.model(models.translation_records(STATE, 4), STATE)
    return models.search(rank.core, model, padded(SOURCES), beams=3, max_new_tokens=6)


@pytest.mark.parametrize(("tensor", "stages"), [(2, 1), (1, 3)])
def test_an_encoder_and_a_decoder_with_biases_and_position_tables(one_core, tensor, stages):
    whole = models.translator(one_core, STATE, 4)
    expected, scores = models.search(one_core, whole, padded(SOURCES), beams=3, max_new_tokens=6)
    for found, found_scores in on_every_rank(one_core, tensor, stages, translation):
        assert found == expected
        np.testing.assert_allclose(found_scores, scores, atol=1e-4)


def test_a_failed_collective_is_an_error(one_core):
    model = Rank(one_core, Split(2, 1), None).model(varied.RECORDS, varied.STATE)
    broken = _core.Collectives(lambda name, argument: None)
    broken.install(one_core._library)
    with pytest.raises(RuntimeError, match="an exchange between the ranks failed"):
        one_core.call("pf_forward", *model, "forward tokens=0 causal=1", [TOKENS])
