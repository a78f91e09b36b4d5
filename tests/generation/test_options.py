"""generate's options and outputs, for models with and without an encoder."""

import itertools
import random

import numpy as np
import paddle
import pytest
import torch
import transformers

import paddle_fast as pf
from tests.support import SENTENCES, decoders, reference
from tests.support.encoder_decoders import T5_SOURCES, save_t5
from tests.support.hugging_face import (
    assert_same_generation,
    filtered_distribution,
    target_scores,
    teacher_forced,
)

SOURCES = [[5, 9, 3, 1], [4], [7] * 3 + list(range(2, 30))]
MODES = {"greedy": {}, "beam": {"num_beams": 3}, "sample": {"do_sample": True}}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    theirs = save_t5(folder, own_head=True, tie_word_embeddings=False, vocab_size=31)
    return pf.load(folder), theirs


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    theirs = decoders.save("llama", folder)
    return pf.load(folder), theirs


@pytest.fixture(params=["t5", "llama"])
def pair(request):
    return request.getfixturevalue(request.param)


def deterministic_options(plain):
    """Each option that transformers has, with values that bite on the output `plain`."""
    return [
        {"max_new_tokens": 5},
        {"min_new_tokens": min(len(plain) + 3, 24)},
        {"repetition_penalty": 1.6},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [plain[:1], plain[2:4]]},
        {"eos_token_id": [1, plain[3]]},
        {"num_beams": 4, "num_return_sequences": 3},
        {"num_beams": 3, "length_penalty": -1.0},
        {"num_beams": 3, "length_penalty": 2.0},
        {"num_beams": 3, "early_stopping": True},
        {"num_beams": 3, "early_stopping": "never"},
    ]


def assert_same_under_options(ours, theirs, sources, pairs, extra=(), tokenizer=None):
    """Under each option, and under so many seeded pairs of them."""
    (plain,) = ours.generate(sources[:1], max_new_tokens=24).sequences[0]
    singles = [*deterministic_options(plain), *extra]
    both = [a | b for a, b in itertools.combinations(singles, 2)]
    both = [o for o in both if o.get("min_new_tokens", 0) <= o.get("max_new_tokens", 24)]
    for options in singles + random.Random(0).sample(both, pairs):
        assert_same_generation(ours, theirs, sources, tokenizer, **{"max_new_tokens": 24} | options)


def assert_same_distribution(ours, theirs, source, draws, **options):
    expected = filtered_distribution(theirs, source, **options)
    result = ours.generate(
        [source], do_sample=True, seed=1, num_return_sequences=draws, max_new_tokens=1, **options
    )
    drawn = np.ravel(result.sequences[0])
    assert reference.chi_square_is_plausible(np.bincount(drawn, minlength=len(expected)), expected)
    # The cuts scale every probability that they keep by one factor.
    assert np.ptp(np.ravel(result.log_probabilities[0]) - np.log(expected[drawn])) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_new_tokens": 6, "repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[4], [7, 8], [1]]},
        *({"num_beams": 4, "length_penalty": p} for p in (-1.0, 0.0, 0.6, 2.0)),
        *({"num_beams": 3, "early_stopping": e, "eos_token_id": [1, 8, 12]} for e in (True, False)),
        {"num_beams": 3, "early_stopping": "never", "eos_token_id": [1, 8, 12]},
        {"num_beams": 5, "min_new_tokens": 4, "repetition_penalty": 1.4, "no_repeat_ngram_size": 3},
    ],
    ids=str,
)
def test_endings_and_length_penalties(t5, options):
    shared = {"max_new_tokens": 25, "num_return_sequences": options.get("num_beams", 1)}
    assert_same_generation(*t5, T5_SOURCES, **shared, **options)


def test_options_and_pairs_of_them(pair):
    assert_same_under_options(*pair, SOURCES[::2], pairs=12)


@pytest.mark.parametrize(
    ("name", "sentences", "pairs", "draws"),
    [
        ("google-t5/t5-small", 1, 3, 200),
        *(
            pytest.param(f"{family}-{size}", 2, 12, 1000, marks=pytest.mark.stress)
            for family in ("google-t5/t5", "google/flan-t5")
            for size in ("small", "base")
        ),
    ],
)
def test_trained_model(name, sentences, pairs, draws):
    ours, theirs = pf.load(name), transformers.T5ForConditionalGeneration.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [f"translate English to German: {line}" for line in SENTENCES[:sentences]]
    plain = ours.generate(texts, max_new_tokens=24)
    text = plain.texts[0][0]
    stops = {"stop_strings": [text[len(text) // 2 :][:7], "never made"]}
    assert_same_under_options(ours, theirs, tokenizer(texts).input_ids, pairs, [stops], tokenizer)

    cuts = {"temperature": 1.3, "top_k": 12, "top_p": 0.9, "repetition_penalty": 1.2}
    assert_same_distribution(ours, theirs, tokenizer("The").input_ids, draws, **cuts)
    # The activations overflow float16, but only the weights are stored in it.
    half = pf.load(name, "float16").generate(texts, max_new_tokens=24)
    assert half.sequences == plain.sequences
    np.testing.assert_allclose(half.scores, plain.scores, atol=0.05)


@pytest.mark.parametrize(
    "options",
    [
        *({"top_k": 0, "top_p": p} for p in (0.01, 0.9, 0.999, 1.0)),
        {"temperature": 0.6, "top_k": 7, "top_p": 0.8},
        {
            "temperature": 2.0,
            "repetition_penalty": 3.0,
            "bad_words_ids": [[6]],
            "min_new_tokens": 1,
        },
    ],
    ids=str,
)
def test_sampled_frequencies(pair, options):
    assert_same_distribution(*pair, [5, 9], 20_000, **options)


BY_ROW = {
    "max_new_tokens": [9, 3, 14],
    "min_new_tokens": [0, 3, 8],
    "repetition_penalty": [1.0, 2.0, 0.7],
    "presence_penalty": [1.5, 0.0, -0.5],
    "no_repeat_ngram_size": [0, 1, 2],
    "bad_words_ids": [[[3], [4, 5]], [], [[t] for t in range(8, 20)]],
    "stop_words_ids": [[[t] for t in range(20, 26)], [[6, 6]], []],
    "prefix_ids": [[], [8], [9, 9, 4]],
}
BY_ROW_IN = {
    "greedy": {},
    "beam": {"length_penalty": [0.0, 2.0, -1.0], "diversity_rate": [-1.0, 0.0, 0.5]},
    "sample": {"temperature": [0.5, 1.0, 3.0], "top_k": [0, 1, 9], "top_p": [0.6, 1.0, 0.9]},
}


@pytest.mark.parametrize("mode", MODES)
def test_each_row_takes_its_own_options(pair, mode):
    ours, varying = pair[0], BY_ROW | BY_ROW_IN[mode]
    shared = MODES[mode] | {"num_return_sequences": 1 if mode == "greedy" else 2}

    def generate(rows, options):
        seeds = {"seed": [10 + row for row in rows]} if mode == "sample" else {}
        options = {"max_new_tokens": 14, **shared, **seeds, **options}
        result = ours.generate([SOURCES[row] for row in rows], **options)
        return list(zip(result.sequences, result.scores, result.log_probabilities, strict=True))

    for names in [*([name] for name in varying), varying]:
        together = generate(range(3), {name: varying[name] for name in names})
        for row in range(3):
            assert generate([row], {name: varying[name][row] for name in names}) == [together[row]]


@pytest.mark.parametrize("mode", MODES)
def test_scores_follow_from_the_tokens(pair, mode):
    ours, theirs = pair
    extra = {"greedy": {}, "beam": {"length_penalty": 0.6}}.get(mode, {"seed": 0, "top_k": 5})
    options = {**MODES[mode], **extra, "num_return_sequences": 1 if mode == "greedy" else 3}
    result = ours.generate(SOURCES, max_new_tokens=12, eos_token_id=[1, 8, 12], **options)
    for row, source in enumerate(SOURCES):
        scored = ours.score([source] * len(result.sequences[row]), result.sequences[row])
        for k, made in enumerate(result.sequences[row]):
            expected = target_scores(theirs, source, made)
            np.testing.assert_allclose(result.log_probabilities[row][k], expected, atol=1e-4)
            np.testing.assert_allclose(scored[k], expected, atol=1e-4)
            assert result.lengths[row][k] == len(made)
            total = pytest.approx(expected.sum(), abs=1e-3)
            assert result.summed_log_probabilities[row][k] == total
            assert result.scores[row][k] * len(made) ** extra.get("length_penalty", 0) == total


def test_diversity_adds_the_last_tokens_rank_to_a_score(t5):
    ours, theirs = t5
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 6}
    result = ours.generate(SOURCES[0], diversity_rate=0.4, **options)
    assert result.sequences != ours.generate(SOURCES[0], **options).sequences
    for made, score in zip(result.sequences[0], result.scores[0], strict=True):
        steps = teacher_forced(theirs, SOURCES[0], made)
        rank = np.sum(steps[-1] > steps[-1, made[-1]])
        expected = steps[range(len(made)), made].mean() + 0.4 * (rank % 4)
        assert score == pytest.approx(expected, abs=1e-4)


def test_presence_penalty_stop_words_and_prefix(pair):
    ours, theirs = pair
    source, made = SOURCES[0], [8, 9]
    seen = set(made) | ({0} if theirs.config.is_encoder_decoder else set(source))
    while len(made) < 10:
        scores = teacher_forced(theirs, source, [*made, 0])[-1]
        scores[list(seen)] -= 1.5
        made.append(int(scores.argmax()))
        seen.add(made[-1])
    options = {"presence_penalty": 1.5, "prefix_ids": [8, 9], "max_new_tokens": 10}
    assert ours.generate(source, eos_token_id=[], **options).sequences == [[made]]
    stopped = ours.generate(source, eos_token_id=[], stop_words_ids=[made[1:4]], **options)
    assert stopped.sequences == [[made[:4]]]
    assert stopped.log_probabilities[0][0][:2] == [0, 0]


@pytest.mark.parametrize("penalty", [-1.0, 0.0, 0.6, 2.0])
def test_wide_beam_equals_exhaustive_search(tmp_path, penalty):
    theirs, source = save_t5(tmp_path, vocab_size=5), [3, 2, 4, 1]
    grid = torch.tensor(list(itertools.product(range(5), repeat=4)))
    with torch.no_grad():
        logits = theirs(torch.tensor([source] * len(grid)), labels=grid).logits
    sums = logits.double().log_softmax(-1).gather(2, grid[..., None])[..., 0].cumsum(1)
    scores = {}
    for ids, running in zip(grid.tolist(), sums.tolist(), strict=True):
        length = ids.index(1) + 1 if 1 in ids else 4
        scores[tuple(ids[:length])] = running[length - 1] / length**penalty
    best = sorted(scores, key=scores.get, reverse=True)[:20]

    search = {"num_beams": 100, "num_return_sequences": 20, "early_stopping": "never"}
    result = pf.load(tmp_path).generate(source, max_new_tokens=4, length_penalty=penalty, **search)
    assert list(map(tuple, result.sequences[0])) == best
    np.testing.assert_allclose(result.scores[0], [scores[ids] for ids in best], rtol=1e-4)


@pytest.mark.parametrize("mode", ["beam", "sample"])
def test_cross_attentions_belong_to_the_returned_hypothesis(t5, mode):
    ours, theirs = t5
    theirs.set_attn_implementation("eager")
    ids = np.array([[0, 0, 5, 9, 3], [7, 8, 2, 4, 1]])
    options = {"num_return_sequences": 3, "max_new_tokens": 9, "eos_token_id": [1, 8, 12]}
    result = ours.generate(ids, ids != 0, output_attentions=True, **MODES[mode], **options)
    for row, source in enumerate([[5, 9, 3], ids[1].tolist()]):
        for made, found in zip(result.sequences[row], result.cross_attentions[row], strict=True):
            with torch.no_grad():
                given, labels = torch.tensor([source]), torch.tensor([made])
                out = theirs(given, labels=labels, output_attentions=True)
            np.testing.assert_allclose(found, torch.cat(out.cross_attentions), atol=1e-4)
    assert ours.generate(ids, max_new_tokens=2).cross_attentions is None


def test_embeddings_stand_in_for_ids(t5):
    ours, theirs = t5
    embeds = torch.randn(2, 5, 50, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    options = {"num_beams": 2, "min_new_tokens": 8, "max_new_tokens": 8}
    expected = theirs.generate(inputs_embeds=embeds, attention_mask=mask, **options)[:, 1:].tolist()
    array = np.where(mask[..., None], embeds.numpy(), np.nan)
    for given in (array, np.asfortranarray(array), paddle.to_tensor(array).astype("bfloat16")):
        result = ours.generate(inputs_embeds=given, attention_mask=mask.numpy(), **options)
        assert result.sequences == [[ids] for ids in expected]
    scored = ours.score(None, expected, mask.numpy(), inputs_embeds=array)
    np.testing.assert_allclose(scored[0][:1], result.log_probabilities[0][0][:1], atol=1e-4)


def test_score_of_text():
    name = "google-t5/t5-small"
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sources = ["translate English to German: Thank you.", "translate English to French: Hello"]
    targets = ["Vielen Dank für alles.", ""]
    scored = pf.load(name).score(sources, targets)
    for source, target, found in zip(sources, targets, scored, strict=True):
        ids = tokenizer(target).input_ids
        expected = target_scores(theirs, tokenizer(source).input_ids, ids)
        np.testing.assert_allclose(found, expected, atol=2e-4)


def test_empty_batches_and_targets(pair):
    ours = pair[0]
    assert ours.score([], []) == []
    assert ours.score([[5], [6]], [[], []]) == [[], []]
    assert ours.generate([], max_new_tokens=[], bad_words_ids=[]).log_probabilities == []
    assert list(ours.stream([])) == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": [3]}, ValueError, "max_new_tokens has 1 entries; .* each of 2 inputs"),
        ({"max_new_tokens": [3, 0]}, ValueError, r"max_new_tokens\[1\] is 0"),
        ({"max_new_tokens": [3, 9], "min_new_tokens": 4}, ValueError, "exceed max_new_tokens, 3"),
        ({"max_new_tokens": 2**40}, ValueError, "max_new_tokens is 1099511627776"),
        ({"temperature": [1.0, 0.5]}, ValueError, "temperature=.* needs do_sample=True"),
        ({"do_sample": True, "top_p": [0.5, 1.5]}, ValueError, "top_p.* is 1.5"),
        ({"do_sample": True, "temperature": [1, 0]}, ValueError, "temperature.* is 0"),
        ({"repetition_penalty": [1, -1]}, ValueError, "repetition_penalty.* is -1"),
        ({"length_penalty": [1, 2]}, ValueError, "length_penalty=.* needs num_beams above 1"),
        ({"num_beams": [1, 2]}, TypeError, r"num_beams is \[1, 2\]"),
        ({"bad_words_ids": [3, 4]}, TypeError, r"bad_words_ids\[0\] is 3; it must be a list"),
        ({"bad_words_ids": [[[3]], [4]]}, TypeError, r"bad_words_ids\[1\]\[0\] is 4"),
        ({"stop_words_ids": [[[3]]]}, ValueError, "stop_words_ids has 1 entries"),
        ({"stop_words_ids": [[[3]], [[31]]]}, ValueError, r"\[1\]\[0\]\[0\] is 31"),
        ({"stop_strings": ["a", ""]}, ValueError, "stop_strings holds an empty string"),
        ({"stop_strings": [3]}, TypeError, r"stop_strings is \[3\]"),
        ({"stop_strings": "\ud800"}, ValueError, "stop_strings is not valid Unicode"),
        ({"stop_strings": "a"}, ValueError, "no tokenizer, so stop_words_ids must replace"),
        ({"inputs_embeds": np.ones((2, 1, 50))}, ValueError, "both given"),
        ({"output_attentions": "yes"}, TypeError, "output_attentions is 'yes'"),
        ({"stop_string": "a"}, TypeError, "did you mean stop_strings"),
        ({"assistant_model": "a"}, TypeError, "use draft= in load"),
    ],
)
def test_bad_option_is_named_and_the_next_call_works(t5, options, error, message):
    with pytest.raises(error, match=message):
        t5[0].generate(SOURCES[:2], **options)
    neutral = {"temperature": [1, 1], "bad_words_ids": [[], []], "stop_strings": []}
    plain = t5[0].generate(SOURCES[:2], max_new_tokens=4)
    assert t5[0].generate(SOURCES[:2], max_new_tokens=np.array([4, 4]), **neutral) == plain


def test_inputs_that_a_model_cannot_take(t5, llama):
    for call, message in [
        (lambda: t5[0].generate(inputs_embeds=np.ones((1, 2, 49))), r"\[1, 2, 49\]"),
        (lambda: t5[0].generate(inputs_embeds=np.ones((1, 2), int)), "inputs_embeds is int64"),
        (lambda: t5[0].score([[5]], [[1], [2]]), "targets has 2 entries"),
        (lambda: t5[0].score([[5]], [[31]]), r"targets\[0\]\[0\] is 31"),
        (lambda: llama[0].generate(inputs_embeds=np.ones((1, 2, 41))), r"\[1, 2, 41\]"),
        (lambda: llama[0].generate([5], output_attentions=True), "no cross-attention"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_options_that_are_equal_to_the_last_calls_are_still_checked(t5):
    ours, _ = t5
    ours.generate(SOURCES, do_sample=False, max_new_tokens=1)
    with pytest.raises(TypeError, match="max_new_tokens"):
        ours.generate(SOURCES, do_sample=False, max_new_tokens=True)
