"""Beam search that must include given words, through the C interface."""

import itertools

import numpy as np
import pytest

from tests.support import reference, tiny
from tests.support.core import models
from tests.support.ids import includes
from tests.support.tiny_reference import REFERENCE, STATE


def forcing(*rows):
    parts = [[number for word in words for number in (len(word), *word)] for words in rows]
    return {"force_words": [*itertools.chain(*parts)], "force_words.sizes": [*map(len, parts)]}


def goes_on_with(word, before):
    if includes(before, word):
        return None
    return word[max(n for n in range(len(word)) if before[len(before) - n :] == word[:n])]


@pytest.mark.parametrize(
    ("rule", "penalty", "words"), [("v1", 0, [[2, 2, 3]]), ("hugging_face", 1, [[3], [0, 2]])]
)
def test_wide_beam_equals_exhaustive_search(core, rule, penalty, words):
    state = reference.random_state(3, vocabulary=4, width=12, inner=20)
    exact, source = reference.Transformer(state, 2), [3, 2, 1]
    memory = exact.encode(source)

    def is_allowed(made):
        likeliest = exact.log_probabilities(memory, made).argmax(1)
        return all(includes(made, word) for word in words) and all(
            likeliest[t] != tiny.EOS
            or token in [tiny.EOS, *(goes_on_with(word, made[:t]) for word in words)]
            for t, token in enumerate(made)
        )

    outputs = map(list, {tuple(tiny.until_eos(i)) for i in itertools.product(range(4), repeat=4)})
    scored = [(exact.score(memory, m) / len(m) ** penalty, m) for m in filter(is_allowed, outputs)]
    ranked = sorted(scored)[::-1]
    assert 3 < len(ranked) < 40
    fields = {"rule": rule, "beams": 40, "max_new_tokens": 4, "length_penalty": penalty}
    fields |= {"early_stopping": "never", **forcing(words)}
    (found,), (scores,) = models.search(core, models.translator(core, state, 2), [source], **fields)
    assert list(filter(None, found)) == [made for _, made in ranked]
    np.testing.assert_allclose(scores[: len(ranked)], [score for score, _ in ranked], atol=1e-4)


@pytest.mark.parametrize("rule", ["v1", "v2", "hugging_face", "paddlenlp"])
def test_narrow_beam_includes_each_rows_words(core, rule):
    model = models.translator(core, STATE, 4)
    rows = [[[40, 41], [7]], [], [[9, 9, 8], [9, 8, 9], [8]], [[n] for n in range(20, 32)]]
    fields = {"rule": rule, "beams": 3, "returned": 2, "max_new_tokens": 13, "last_id": tiny.EOS}
    found, scores = models.search(core, model, tiny.SOURCES[:4], **fields, **forcing(*rows))
    for source, words, hypotheses, values in zip(tiny.ROWS, rows, found, scores, strict=False):
        for made, score in zip(hypotheses, values, strict=True):
            assert all(includes(made, word) for word in words)
            free = made[:12]  # A token that the limit forces adds nothing.
            assert score == pytest.approx(REFERENCE.score(REFERENCE.encode(source), free), abs=1e-3)
    assert found[1:2] == models.search(core, model, tiny.SOURCES[1:2], **fields)[0]
    alone = models.search(core, model, tiny.SOURCES[2:3], **fields, **forcing(rows[2]))
    assert found[2:3] == alone[0]


def test_words_that_the_model_writes_anyway_change_nothing(core):
    best = [row[0] for row in tiny.HYPOTHESES[:4]]
    fields = {"beams": 4, "returned": 1, "max_new_tokens": 24}
    fields |= forcing(*([made[:1], made[:-1][-2:]] for made in best))
    found, _ = models.search(core, models.translator(core, STATE, 4), tiny.SOURCES[:4], **fields)
    assert found == tiny.BEST[:4]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"beams": 1}, ValueError, "need more than one beam"),
        ({"first_id": 4, "last_id": 1}, ValueError, "row 0 have 3 tokens; .* leaves room for 2"),
        ({"no_repeat_ngram_size": 1}, FloatingPointError, "or a forced word"),
    ],
)
def test_words_that_cannot_be_included(core, fields, error, message):
    fields = {"beams": 2, "max_new_tokens": 4, **forcing([[5, 6, 5]]), **fields}
    with pytest.raises(error, match=message):
        models.search(core, models.translator(core, STATE, 4), tiny.SOURCES[:1], **fields)
