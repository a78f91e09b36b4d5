"""Generation and scoring with a model that has no encoder."""

import numpy as np
import pytest

from tests.core import varied
from tests.core.varied import FIELDS, PROMPTS, greedy, log_probabilities
from tests.support.core import models
from tests.support.ids import padded


def generate(core, prompts, inputs=None, **fields):
    inputs = {"source": padded(prompts), **(inputs or {})}
    return core.generate(varied.model(core), inputs, {**FIELDS, **fields})


def test_greedy_on_ragged_prompts_with_limits_of_their_own(core):
    outputs = generate(core, PROMPTS, max_new_tokens=[3, 9, 6], max_positions=15)
    expected = [[greedy(prompt, count)] for prompt, count in zip(PROMPTS, [3, 4, 6], strict=True)]
    assert models.hypotheses(outputs)[0] == expected


@pytest.mark.parametrize("rule", ["v1", "hugging_face"])
def test_beams_share_the_prompt_and_each_token_has_its_log_probability(core, rule):
    outputs = generate(core, PROMPTS, rule=rule, beams=3, end_ids=[3, 8, 12])
    found, scores = models.hypotheses(outputs)
    assert len({len(made) for row in found for made in row}) > 1
    for b, k in np.ndindex(3, 3):
        expected = log_probabilities(PROMPTS[b], found[b][k])
        each = outputs[5].read()[b, k]
        np.testing.assert_allclose(each, padded([expected], width=len(each))[0], atol=1e-4)
        assert scores[b, k] == pytest.approx(expected.sum(), abs=1e-3)


def test_penalties_see_the_prompt(core):
    prompt = [*range(1, 20), 2, 2]
    outputs = generate(core, [prompt], no_repeat_ngram_size=1, max_new_tokens=4)
    ((made,),), _ = models.hypotheses(outputs)
    assert sorted(made) == [0, 20, 21, 22]


def test_long_prompts_take_several_passes(core):
    shape = (14, 300) if core.is_cuda else (1, 900)  # Three passes, which cut through a prompt.
    prompts = [*np.random.default_rng(0).integers(1, 23, shape).tolist(), [5, 6]]
    outputs = generate(core, prompts, max_new_tokens=2)
    assert models.hypotheses(outputs)[0] == [[greedy(prompt, 2)] for prompt in prompts]


def test_score(core):
    targets = [[[3, 3, 22], []], [[0], [5, 1]], [[8, 9, 1], [2]]]
    target = padded([made for row in targets for made in row], -1).reshape(3, 2, 3)
    inputs = {"source": padded(PROMPTS), "target": target}
    found, _ = core.score(varied.model(core), inputs, {"pad_id": 0})
    for b, k in np.ndindex(3, 2):
        expected = log_probabilities(PROMPTS[b], targets[b][k]) if targets[b][k] else []
        np.testing.assert_allclose(found[b, k], np.pad(expected, (0, 3 - len(expected))), atol=1e-4)


def test_score_of_targets_longer_than_a_pass(core):
    target = np.random.default_rng(0).integers(0, 23, (3, 1, 750))
    inputs = {"source": padded(PROMPTS), "target": target}
    found, _ = core.score(varied.model(core), inputs, {"pad_id": 0})
    expected = list(map(log_probabilities, PROMPTS, target[:, 0]))
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-3)


def test_stop_text_ends_a_row_inside_a_token(core):
    made = greedy(PROMPTS[1], 5)
    texts = [f"<{token}>".encode() for token in range(23)]
    inputs = {
        "token_bytes": np.frombuffer(b"".join(texts), np.uint8),
        "token_starts": np.cumsum([0, *map(len, texts)], dtype=np.int32),
    }
    stop = texts[made[0]][1:] + texts[made[1]] + b"<"
    # The prompt's last token does not count.
    early = texts[PROMPTS[1][-1]] + texts[made[0]] + texts[made[1]] + b"<"
    lists = {"stop_texts": [len(stop), *stop, len(early), *early]}
    lists["stop_texts.sizes"] = [1 + len(stop), 1 + len(early), 0]
    found, _ = models.hypotheses(generate(core, [PROMPTS[1]] * 3, inputs, **lists))
    assert found == [[made[:3]], [made], [made]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_new_tokens": [1, 2]}, "max_new_tokens has 2 values; .* each of the 3 rows"),
        ({"max_positions": 11}, "prompt row 1 has 11 tokens, which leaves no room"),
        ({"temperature": [1, 0, 1]}, "temperature is 0; it must be above 0"),
        ({"bad_words": [1, 4], "bad_words.sizes": [2, 1, 0]}, "must add up to the 2 numbers"),
        ({"cached": 1}, "unusable field 'cached'"),
    ],
)
def test_bad_request_is_named(core, fields, message):
    with pytest.raises(ValueError, match=message):
        generate(core, PROMPTS, **fields)
