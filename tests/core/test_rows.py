"""The rows of a translation are independent: in their options, and in their scoring."""

import numpy as np
import pytest

from tests.support import reference, tiny
from tests.support.core import models
from tests.support.tiny_reference import REFERENCE, STATE

OWN = {
    "max_new_tokens": [4, 9, 7],
    "min_new_tokens": [0, 6, 2],
    "temperature": [1, 0.5, 3],
    "repetition_penalty": [1.5, 1, 0.7],
    "presence_penalty": [0, 0, 2],
    "no_repeat_ngram_size": [0, 2, 1],
}
SEARCHES = {
    "beams": ({"rule": "hugging_face", "beams": 2}, {"length_penalty": [0, 2, -1]}),
    "diverse": ({"rule": "v2", "beams": 2}, {"diversity_rate": [0, -1, 0.5]}),
    "sample": (
        {"sample": True, "seed_per_row": True},
        {"top_k": [0, 3, 9], "top_p": [0.9, 1, 0.5]},
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_row_with_its_own_options_equals_itself_alone(core, name):
    model, (shared, own) = models.translator(core, STATE, 4), SEARCHES[name]
    own, bad_words = OWN | own, [[], [1, 6], [2, 0, 9, 1, 4]]

    def search(rows):
        fields = {key: [values[row] for row in rows] for key, values in own.items()}
        fields["bad_words"] = [number for row in rows for number in bad_words[row]]
        fields["bad_words.sizes"] = [len(bad_words[row]) for row in rows]
        inputs = {"seeds": np.array(rows)} if name == "sample" else {}
        return models.search(core, model, tiny.SOURCES[rows], inputs, **shared, **fields)

    together, scores = search([0, 1, 2])
    for row in range(3):
        (alone,), (alone_scores,) = search([row])
        assert together[row] == alone
        np.testing.assert_allclose(scores[row], alone_scores, atol=1e-4)


@pytest.mark.parametrize("beams", [1, 2])
def test_temperature_acts_without_sampling(core, beams):
    model, memory = models.translator(core, STATE, 4), REFERENCE.encode(tiny.ROWS[0])
    fields = {"beams": beams, "temperature": 2.5, "max_new_tokens": 6}
    ((made, *_),), ((score, *_),) = models.search(core, model, tiny.SOURCES[:1], **fields)
    every = reference.log_softmax(REFERENCE.log_probabilities(memory, made[:-1]) / 2.5)
    assert score == pytest.approx(every[np.arange(len(made)), made].sum(), abs=1e-3)


def test_fastertransformers_diversity_counts_in_selection_and_in_finished_scores(core):
    model, memory = models.translator(core, STATE, 4), REFERENCE.encode(tiny.ROWS[0])
    fields = {"rule": "hugging_face", "beams": 2, "max_new_tokens": 2, "end_ids": None}
    fields |= {"diversity_rate": 4, "length_penalty": 1}
    (found,), (scores,) = models.search(core, model, tiny.SOURCES[:1], **fields)
    live = [(0, 0, [])]
    for step in (1, 2):
        candidates = []
        for _, total, made in live:
            every = total + REFERENCE.log_probabilities(memory, made)[-1]
            for j, token in enumerate(np.argsort(-every)[:4]):
                candidates.append((every[token] / step + 4 * (j % 2), every[token], [*made, token]))
        live = sorted(candidates, reverse=True)[:2]
    assert found == [made for _, _, made in live]
    np.testing.assert_allclose(scores, [key for key, _, _ in live], atol=1e-3)


def test_embeddings_stand_in_for_ids(core):
    source = tiny.SOURCES[:3]
    vectors = np.where(source[..., None] != 0, 8 * REFERENCE.table[source], np.nan)
    inputs = {"source": vectors.astype(np.float32), "source_mask": (source != 0).astype(np.int32)}
    fields = {"rule": "v1", "max_new_tokens": 24, **models.IDS}
    found, _ = models.hypotheses(core.generate(models.translator(core, STATE, 4), inputs, fields))
    assert [best for (best,) in found] == tiny.GREEDY[:3]


def test_score_and_cross_attentions(core):
    class Watched(reference.Transformer):
        def _attention(self, x, source, name, causal=False):
            if "cross" in name:
                q, k = (
                    self._linear(rows, f"{name}.{part}_proj").reshape(len(rows), 4, -1)
                    for rows, part in [(x, "q"), (source, "k")]
                )
                seen.append(np.exp(reference.log_softmax(np.einsum("qhd,khd->hqk", q, k) / 4)))
            return super()._attention(x, source, name, causal)

    target = np.array([[[5, 9, 1], [7, -1, -1]], [[-1, -1, -1], [6, 1, -1]]])
    inputs = {"source": tiny.SOURCES[:2], "target": target}
    fields = {"pad_id": 0, "start_id": 0, "attentions": True}
    found, attentions = core.score(models.translator(core, STATE, 4), inputs, fields)
    expected, expected_attentions = np.zeros(target.shape), np.zeros(attentions.shape)
    for b, k in [(0, 0), (0, 1), (1, 1)]:
        seen, made = [], [token for token in target[b, k] if token >= 0]
        every = Watched(STATE, 4).log_probabilities(REFERENCE.encode(tiny.ROWS[b]), made[:-1])
        expected[b, k, : len(made)] = every[np.arange(len(made)), made]
        expected_attentions[:, b, k, :, : len(made), : len(tiny.ROWS[b])] = seen
    np.testing.assert_allclose(found, expected, atol=1e-3)
    np.testing.assert_allclose(attentions, expected_attentions, atol=1e-4)
