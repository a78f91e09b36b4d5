"""Every pair of options in every kind of search: both act, or the call is refused."""

import itertools

import numpy as np
import pytest

import paddle_fast as pf
from tests.support import reference
from tests.support.encoder_decoders import save_t5
from tests.support.hugging_face import teacher_forced
from tests.support.ids import includes

SOURCE = [5, 9, 3, 1]
MODES = {"greedy": {}, "beam": {"num_beams": 3}, "sample": {"do_sample": True, "seed": 3}}
NEUTRAL = {"max_new_tokens": 10, "eos_token_id": [1]}
ONLY_IN = {
    "greedy": {},
    "beam": {
        "length_penalty": 2.0,
        "early_stopping": True,
        "diversity_rate": -0.5,
        "force_words_ids": [[27, 28], [29]],
    },
    "sample": {"temperature": 0.7, "top_k": 3, "top_p": 0.6},
}


def options_that_bite(plain):
    return {
        "max_new_tokens": 7,
        "min_new_tokens": 6,
        "eos_token_id": [1, plain[2], plain[4]],
        "repetition_penalty": 1.6,
        "presence_penalty": 0.8,
        "no_repeat_ngram_size": 1,
        "bad_words_ids": [plain[1:2], plain[2:4]],
        "stop_words_ids": [plain[2:4]],
        "prefix_ids": [next(token for token in range(2, 31) if token not in plain)],
        "num_return_sequences": 2,
    }


def ends_with(ids, word):
    return ids[len(ids) - len(word) :] == word


def next_scores(log_probabilities, logits, before, beam, o):
    """Hugging Face's beam search edits log-probabilities, and its other searches edit logits."""
    scores, seen = (log_probabilities if beam else logits).copy(), list({0, *before})
    penalty = o.get("repetition_penalty", 1)
    scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    scores[seen] -= o.get("presence_penalty", 0)
    banned = [word[-1] for word in o.get("bad_words_ids", []) if ends_with(before, word[:-1])]
    banned += seen if "no_repeat_ngram_size" in o else []
    banned += o["eos_token_id"] if len(before) < o.get("min_new_tokens", 0) else []
    scores[banned] = -np.inf
    return scores if beam else reference.log_softmax(scores / o.get("temperature", 1))


def check(theirs, made, score, mode, o):
    logits = teacher_forced(theirs, SOURCE, made, normalised=False)
    prefix, total, rank = o.get("prefix_ids", []), 0, 0
    assert made[: len(prefix)] == prefix
    assert all(includes(made, word) for word in o.get("force_words_ids", []))
    for step, token in list(enumerate(made))[len(prefix) :]:
        row = logits[step]
        scores = next_scores(reference.log_softmax(row), row, made[:step], mode == "beam", o)
        total, rank = total + scores[token], np.sum(scores > scores[token])
        if mode == "greedy":
            assert rank == 0
        if mode == "sample":
            assert reference.kept_distribution(scores, 1, o.get("top_k"), o.get("top_p", 1))[token]
        words = [*([end] for end in o["eos_token_id"]), *o.get("stop_words_ids", [])]
        stopped = any(ends_with(made[: step + 1], word) for word in words)
        assert (stopped or step + 1 == o["max_new_tokens"]) == (step + 1 == len(made))
    if mode == "beam":
        total /= len(made) ** o.get("length_penalty", 1)
        total += o.get("diversity_rate", 0) * (rank % 3)
    assert score == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_all_pairs(mode, tmp_path):
    theirs = save_t5(tmp_path, own_head=True, tie_word_embeddings=False, vocab_size=31)
    ours, base = pf.load(tmp_path), NEUTRAL | MODES[mode]
    ((plain,),) = ours.generate(SOURCE, **base | {"min_new_tokens": 10}).sequences
    accepted = options_that_bite(plain) | ONLY_IN[mode]
    every = accepted | ONLY_IN["beam"] | ONLY_IN["sample"]
    if mode == "greedy":
        del accepted["num_return_sequences"]

    for names in itertools.combinations(every, 2):
        o = base | {name: every[name] for name in names}
        if refused := [name for name in names if name not in accepted]:
            with pytest.raises(ValueError, match="|".join(refused)):
                ours.generate(SOURCE, **o)
            continue
        result = ours.generate(SOURCE, **o)
        assert len(result.sequences[0]) == o.get("num_return_sequences", 1)
        for made, score in zip(result.sequences[0], result.scores[0], strict=True):
            check(theirs, made, score, mode, o)
