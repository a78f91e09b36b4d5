"""FasterTransformer's layers against a NumPy model that was written from its behaviour."""

import copy
import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import pytest

import paddle_fast as pf
from paddle_fast.base._dtypes import DTYPES
from paddle_fast.base._tensors import to_array
from tests.support.devices import ON_PLUGIN
from tests.support.ft_inputs import EVERYTHING, EXPERTS, SOURCES, tokens, word_list
from tests.support.ft_reference import END, START, T5, bucket
from tests.support.ids import trimmed
from tests.support.reference import chi_square_is_plausible, kept_distribution, log_softmax

LONG = [*range(2, 37)] * 4
ABSOLUTE = {"absolute": True, "buckets": 200}


def run(model, sources=SOURCES, beams=1, limit=12, top_k=0, top_p=0, **options):
    outputs = model(tokens(sources), None, beams, limit, top_k, top_p, **EVERYTHING, **options)
    names = ["ids", "lengths", "steps", "sums", "attentions"]
    result = SimpleNamespace(**dict(zip(names, outputs, strict=True)))
    result.made = trimmed(result.ids, result.lengths)
    return result


@pytest.fixture(scope="module")
def pair():
    reference = T5(vocabulary=31, tied=False, with_bias=True)
    reference.weights["decoder"]["head_b"][END] += 2
    return reference.whole(), reference


def test_reference_buckets():
    distances = [0, -1, -8, -20, -50, -200, 1, 8, 20, 200]
    assert [bucket(r, 32, 128, True) for r in distances] == [0, 1, 8, 10, 13, 15, 17, 24, 26, 31]
    assert [bucket(r, 32, 128, False) for r in distances[:6]] == [0, 1, 8, 17, 24, 31]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"buckets": 8, "max_distance": 20},
        ABSOLUTE,
        {"with_bias": True},
        {"q_scaling": 0.4},
        {"tied": False},
        *({"activation": a} for a in ("Gelu", "silu", "reglu", "gated-gelu")),
        {"activation": "SiGLU", "with_bias": True},
        {"width": 50, "heads": 3, "head_size": 6, "inner": 70},
        {"memory_width": 14, "encoder_layers": 1, "layers": 3},
        {"adapter": 7},
        {"adapter": 7, "adapter_position": "post", "with_bias": True},
        EXPERTS,
        {**EXPERTS, "moe_k": 2, "moe_layers": (0, 1), "with_bias": True, "activation": "gelu"},
        {**EXPERTS, **ABSOLUTE, "moe_k": 5, "adapter": 7, "with_bias": True, "inner": 70},
        {"dtype": np.float16},
        {"dtype": DTYPES["bfloat16"]},
    ],
    ids=str,
)
def test_every_switch_at_each_of_200_steps(settings, on_cuda):
    """Sampled, since a random model's greedy output soon repeats one token."""
    reference = T5(**settings)
    model, sources = reference.whole(), [LONG, SOURCES[0]]
    result = run(model, sources, 1, 200, 0, 1.0, min_length=200)
    encoded = to_array(model.encoder(tokens(sources).input_ids, list(map(len, sources))))
    assert encoded.dtype == reference.dtype
    # cuBLAS rounds the inputs of the encoder's products to 16-bit weights' type.
    narrow = on_cuda and reference.dtype != np.float32
    slack = 8 * float(ml_dtypes.finfo(reference.dtype).eps) if narrow else 0
    for row, source in enumerate(sources):
        memory, (made,) = reference.encode(source), result.made[row]
        rounding = 1e-5 if reference.dtype == np.float32 else 2**-7
        real = encoded[row, : len(source)].astype(float)
        np.testing.assert_allclose(real, memory, rounding, 5e-5 + slack)
        assert not encoded[row, len(source) :].any()
        logits, attentions = reference.decode(memory, made)
        logits[:, END] = -np.inf
        assert len(made) == 200
        assert len(set(made)) > 10
        expected = log_softmax(logits)[range(200), made]
        np.testing.assert_allclose(result.steps[row, 0], expected, atol=1e-4 + slack)
        found = result.attentions[:, row, 0]
        np.testing.assert_allclose(found[..., : len(source)], attentions, atol=5e-5 + slack)
        assert not found[..., len(source) :].any()


@pytest.mark.parametrize("settings", [{}, ABSOLUTE], ids=str)
def test_embeddings_as_input(settings):
    reference = T5(**settings)
    model, given = reference.whole(), tokens(SOURCES)
    embeddings = np.random.default_rng(0).normal(size=(3, 31, 20)).astype(np.float32)
    lengths = given.attention_mask.sum(1)
    encoded = model.encoder(None, paddle.to_tensor(lengths), paddle.to_tensor(embeddings))
    ids, made = model(given, embeddings, 1, 9, 0, 0)  # The embeddings win.
    without_ids, _ = model({"seq_len": lengths}, embeddings, 1, 9, 0, 0)
    np.testing.assert_array_equal(ids, without_ids)
    for row, length in enumerate(lengths):
        memory, own = reference.encode(embeddings[row, :length]), ids[row, 0, : made[row, 0]]
        np.testing.assert_allclose(encoded[row, :length], memory, atol=5e-5)
        np.testing.assert_array_equal(own, reference.decode(memory, own)[0].argmax(1))


def test_padding_changes_no_real_position():
    reference, lengths = T5(), list(map(len, SOURCES))
    zeroed = reference.encoder()(tokens(SOURCES).input_ids, lengths).numpy()
    kept = reference.encoder(remove_padding=False)(tokens(SOURCES, -7).input_ids, lengths).numpy()
    real = tokens(SOURCES).attention_mask == 1
    np.testing.assert_array_equal(kept[real], zeroed[real])
    assert np.isfinite(kept).all()


@pytest.mark.parametrize("beams", [1, 4])
def test_outputs_belong_to_the_returned_hypotheses(pair, beams):
    model, reference = pair
    result = run(model, beams=beams, limit=30, len_penalty=1.0, min_length=[0, 4, 9])
    assert result.ids.shape == result.steps.shape == (3, beams, 30)
    assert result.attentions.shape == (2, 3, beams, 2, 30, 31)
    assert result.lengths.min() < result.lengths.max()
    for (row, source), k in itertools.product(enumerate(SOURCES), range(beams)):
        made, length = result.made[row][k], result.lengths[row, k]
        logits, attentions = reference.decode(reference.encode(source), made)
        if beams == 1:  # Beam search does not normalise again after a ban.
            logits[: [0, 4, 9][row], END] = -np.inf
        expected = log_softmax(logits)[range(length), made]
        steps = np.pad(expected, (0, 30 - length))
        np.testing.assert_allclose(result.steps[row, k], steps, atol=1e-4)
        assert result.sums[row, k] == pytest.approx(expected.sum(), abs=1e-3)
        attentions = np.pad(attentions, [(0, 0), (0, 0), (0, 30 - length), (0, 31 - len(source))])
        np.testing.assert_allclose(result.attentions[:, row, k], attentions, atol=5e-5)
        assert (result.ids[row, k, length:] == END).all()
    assert (np.diff(result.sums / result.lengths) <= 1e-6).all()

    given = tokens(SOURCES)
    lengths = paddle.to_tensor(given.attention_mask.sum(1), "int32")
    memory = model.encoder(given.input_ids, lengths)
    search = (beams, 30, *[None] * 4, 1.0, None, None, [0, 4, 9], None, memory, lengths)
    every = [result.ids, result.lengths, result.steps, result.sums, result.attentions]
    for flags in itertools.product([False, True], repeat=3):
        wanted = itertools.compress(every, [True, True, *flags])
        for found, expected in zip(model.decoding(*search, *flags), wanted, strict=True):
            assert found.numpy().dtype == expected.dtype
            np.testing.assert_allclose(found.numpy(), expected, atol=1e-5)


@pytest.mark.parametrize(("penalty", "temperature"), [(-1, 1), (0, 1), (0.6, 1.7), (2, 0.5)])
def test_wide_beam_is_exhaustive(penalty, temperature):
    reference = T5(vocabulary=5, tied=False, with_bias=True)
    memory, ranked = reference.encode([2, 3, 4]), []
    for length in range(1, 5):
        for made in itertools.product(range(5), repeat=length):
            if END not in made[:-1] and (made[-1] == END or length == 4):
                steps = log_softmax(reference.decode(memory, made)[0] / temperature)
                ranked.append((steps[range(length), made].sum() / length**penalty, list(made)))
    options = {"len_penalty": penalty, "temperature": temperature}
    result = run(reference.whole(), [[2, 3, 4]], 400, 4, **options)
    assert result.made[0][:30] == [made for _, made in sorted(ranked, reverse=True)[:30]]
    assert sorted(result.made[0][:341]) == sorted(made for _, made in ranked)
    assert not result.lengths[0, 341:].any()
    assert (result.sums[0, 341:] == -np.inf).all()


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8, "min_length": 6},
        {"presence_penalty": 2.5, "temperature": 0.7},
        {
            "repetition_penalty": [1.0, 3.0, 0.8],
            "min_length": [9, 0, 3],
            "temperature": [1, 2, 0.5],
        },
    ],
    ids=str,
)
def test_greedy_search_under_penalties(pair, options):
    model, reference = pair
    result = run(model, **options)
    for row, source in enumerate(SOURCES):
        own = SimpleNamespace(repetition_penalty=1, presence_penalty=0, min_length=0, temperature=1)
        vars(own).update({name: np.broadcast_to(value, 3)[row] for name, value in options.items()})
        (made,) = result.made[row]
        logits, _ = reference.decode(reference.encode(source), made)
        for step, scores in enumerate(logits):
            seen, r = list({START, *made[:step]}), own.repetition_penalty
            scores[seen] = np.where(scores < 0, scores * r, scores / r)[seen] - own.presence_penalty
        logits[: own.min_length, END] = -np.inf
        steps = log_softmax(logits / own.temperature)
        assert made == steps.argmax(1).tolist()
        np.testing.assert_allclose(result.steps[row, 0, : len(made)], steps.max(1), atol=1e-4)


@pytest.mark.parametrize(("top_k", "top_p"), [(4, 0), (0, 0.7), (6, 0.8), (0, 1)])
def test_sampled_frequencies(pair, top_k, top_p):
    model, reference = pair
    ids, _, steps = model(
        tokens([[5, 9]] * 4000), None, 1, 1, top_k, top_p, 0, 1.5, is_return_output_log_probs=True
    )
    (logits,), _ = reference.decode(reference.encode([5, 9]), [END])
    expected = kept_distribution(logits, 1.5, top_k, top_p or 1)
    assert chi_square_is_plausible(np.bincount(ids.ravel(), minlength=31), expected)
    np.testing.assert_allclose(steps.ravel(), log_softmax(logits / 1.5)[ids.ravel()], atol=1e-4)


def test_seeds(pair):
    def draw(seed, rows=8):
        return run(pair[0], [[5, 9]] * rows, top_p=1.0, min_length=12, random_seed=seed).made

    first = draw(2**64 - 1)
    assert first == draw(2**64 - 1) != draw(0)
    assert len({tuple(row[0]) for row in first}) == 8
    assert draw([4, 5, 6], 3)[1:] == draw(np.array([6, 5]), 2)[::-1]
    paddle.seed(3)
    unseeded = [draw(None), draw(None)]
    paddle.seed(3)
    assert draw(None) == unseeded[0] != unseeded[1]


@pytest.mark.parametrize(
    ("beams", "options"),
    [
        (1, {"top_k": [0, 3, 0], "top_p": [0, 0, 0.9], "limit": [3, 12, 7]}),
        (3, {"len_penalty": [-1, 0, 2], "beam_search_diversity_rate": [0, -2, 0.5]}),
        (3, {"presence_penalty": [2, 0, 1], "min_length": [5, 0, 9], "temperature": [1, 3, 0.4]}),
    ],
    ids=str,
)
def test_a_row_has_its_own_options(pair, beams, options):
    together = run(pair[0], beams=beams, random_seed=[7, 7, 7], **options)
    for row, source in enumerate(SOURCES):
        own = {name: values[row] for name, values in options.items()}
        alone = run(pair[0], [source] * 2, beams, random_seed=[7, 7], **own)
        assert together.made[row] == alone.made[0]


def test_diversity_changes_the_beams_and_not_their_sums(pair):
    model, reference = pair
    result = run(model, beams=4, min_length=3, beam_search_diversity_rate=-3.0)
    assert result.made != run(model, beams=4, min_length=3).made
    for made, total in zip(result.made[0], result.sums[0], strict=True):
        steps = log_softmax(reference.decode(reference.encode(SOURCES[0]), made)[0])
        assert total == pytest.approx(steps[range(len(made)), made].sum(), abs=1e-3)


@pytest.mark.parametrize("beams", [1, 3])
def test_word_lists(pair, beams):
    def best(**options):
        return [row[0] for row in run(pair[0], beams=beams, min_length=8, **options).made]

    def holds(made, word):
        return any(made[at : at + len(word)] == word for at in range(len(made)))

    plain = best()
    words = [[plain[0][:1], [30, 29, 28]], [], [plain[2][2:4]]]
    banned = best(bad_words_list=paddle.to_tensor(word_list(*words)))
    assert banned[1] == plain[1]
    assert not holds(banned[0], words[0][0])
    assert not holds(banned[2], words[2][0])
    stopped = best(stop_words_list=word_list(*words))
    assert stopped[:2] == [plain[0][:1], plain[1]]
    assert stopped[2][-2:] == words[2][0]
    assert len(stopped[2]) <= 4

    all_but_two = word_list([[token] for token in range(29)])[0]  # with 0 and the end token
    result = run(pair[0], beams=beams, bad_words_list=all_but_two)
    assert result.ids.min() >= 29
    assert (result.lengths == 12).all()


def test_bad_calls_are_named_and_harmless(pair):
    model, before = pair[0], run(pair[0]).made
    words = word_list([[3, 4], [5]], [], [])

    def changed(at, value):
        grid = words.copy()
        grid[at] = value
        return grid

    for options, message in [
        ({"beams": 0}, "beam_size is 0"),
        ({"beams": 5000}, "5000 beams"),
        ({"limit": 0}, "max_seq_len is 0"),
        ({"limit": None}, "max_seq_len is None"),
        ({"min_length": 13}, "min_length is 13; it must not exceed max_seq_len, 12"),
        ({"min_length": [1, 2]}, "min_length has 2 entries"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_k": 1.5}, "top_k is 1.5"),
        ({"top_p": 1.5}, "top_p.* is 1.5"),
        ({"top_k": [1, 2], "top_p": [0, 0, 0]}, "top_k has 2 entries and top_p 3"),
        ({"top_k": []}, "top_k has 0 entries"),
        ({"temperature": 0}, "temperature.* is 0"),
        ({"beams": 2, "len_penalty": float("nan")}, "len_penalty is nan"),
        ({"repetition_penalty": 1.0, "presence_penalty": 0.0}, "both given"),
        ({"top_k": 2, "random_seed": -1}, "random_seed is -1"),
        ({"bad_words_list": words[:, :1]}, r"bad_words_list has the shape \[3, 1, 4\]"),
        ({"stop_words_list": words[:2]}, "stop_words_list has 2 entries"),
        ({"bad_words_list": changed((0, 1, 1), 2)}, r"bad_words_list\[0\]\[1\] .* must rise"),
        ({"bad_words_list": changed((1, 1, 2), 1)}, r"bad_words_list\[1\]\[1\] .* must rise"),
        ({"stop_words_list": changed((0, 1, 1), 5)}, r"stop_words_list\[0\]\[1\]\[1\] is 5"),
        ({"stop_words_list": changed((0, 0, 2), 31)}, r"stop_words_list\[0\]\[0\]\[2\] is 31"),
        ({"bad_words_list": words / 2}, "it must be an integer"),
        ({"sources": [[31]]}, "id 31"),
        ({"sources": [[], [1]]}, "row 0 is empty"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            run(model, **options)
    ids = np.ones((2, 3), np.int32)
    memory = model.encoder(ids, [3, 3])
    for call, message in [
        (lambda: model({"input_ids": ids}, None, 1, 4, 0, 0), "neither attention_mask nor seq_len"),
        (lambda: model.encoder(None, [3, 3]), "both None"),
        (lambda: model.decoding(0, 4, *[None] * 9, memory, [3, 3], 0, 0), "beam_width is 0"),
        (lambda: model.encoder(ids, [3, 4]), r"seq_len\[1\] is 4"),
        (lambda: model.encoder(ids, [3]), "seq_len has 1 entries"),
        (lambda: model.encoder(ids[0], [3]), "must have 2 axes"),
        (lambda: model.encoder(None, [3, 3], np.ones((2, 3, 19), np.float32)), "19"),
        (lambda: run(T5(absolute=True, buckets=11).whole(), [[1]]), "positions for 11"),
        (lambda: T5(absolute=True, buckets=4).encoder()([[1] * 5], [5]), "position"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert run(model).made == before


@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2's own ops refuse empty tensors")
def test_no_rows(pair):
    given = {"input_ids": np.zeros((0, 5), np.int32), "seq_len": np.zeros(0, np.int32)}
    shapes = [output.shape for output in pair[0](given, None, 2, 6, 0, 0, **EVERYTHING)]
    assert shapes == [(0, 2, 6), (0, 2), (0, 2, 6), (0, 2), (2, 0, 2, 2, 6, 5)]
    assert pair[0].encoder(given["input_ids"], given["seq_len"]).shape == [0, 5, 20]


@pytest.mark.parametrize(
    ("weights", "arguments", "message"),
    [
        ({}, {"inner": 35}, r"list\[9\] \(wi\) has the shape \[2, 20, 36\]; .* need 1400 values"),
        ({"with_bias": True}, {}, r"list\[16\] .* need only a \[1, 1\] placeholder"),
        ({"activation": "geglu"}, {}, r"list\[10\] \(wi2\) .* placeholder"),
        ({}, {"adapter": 3}, r"list\[31\] .* need 120 values"),
        ({}, {"activation": "tanh"}, "activation_type is 'tanh'"),
        ({}, {"q_scaling": 0}, "q_scaling is 0"),
        ({}, {"max_distance": 16}, "num_bucket is 32"),
        ({}, {"adapter_position": "both"}, "adapter_norm_position is 'both'"),
        (EXPERTS, {**EXPERTS, "moe_k": 0}, "moe_k is 0; it must be from 1 to 5"),
        (EXPERTS, {**EXPERTS, "moe_layers": (2,)}, r"moe_layer_index\[0\] is 2"),
        (EXPERTS, {**EXPERTS, "activation": "geglu"}, "experts cannot be gated"),
    ],
    ids=str,
)
def test_arguments_must_fit_the_weights(weights, arguments, message):
    settings = T5()
    vars(settings).update(arguments)
    with pytest.raises(ValueError, match=message):
        settings.decoding(T5(**weights).weight_list("decoder"))


def test_transposed_matrices_are_refused():
    reference = T5()
    entries = reference.weight_list("decoder")
    entries[9] = entries[9].transpose(0, 2, 1)
    with pytest.raises(ValueError, match=r"list\[9\] \(wi\) .* \[in, out\], which is \[20, 36\]"):
        reference.decoding(entries)


def test_wrong_parts():
    reference = T5()
    with pytest.raises(ValueError, match="encoder_weight_list has 0 entries; it needs 31"):
        reference.encoder(reference.weight_class("encoder").w)
    with pytest.raises(ValueError, match=r"encoder_weight_list\[0\] is .*(float64|FP64)"):
        reference.encoder(T5(dtype=np.float64).weight_list("encoder"))
    with pytest.raises(ValueError, match="mem_d_model is 20; it must be the encoder's d_model, 14"):
        pf.FTT5(T5(memory_width=14).encoder(), reference.decoding())
    with pytest.raises(ValueError, match=r"tensor_para_size=2 .* need 2 processes"):
        pf.FTT5EncoderWeight(reference.config("encoder"), 2, 1, weight_data_type=np.float32)


def test_weights_are_never_stale():
    old, new = (T5(experts=40, moe_k=40, moe_layers=(0, 1), inner=4, seed=seed) for seed in (0, 1))
    entries = [paddle.to_tensor(entry) for entry in old.weight_list("decoder")]
    model = pf.FTT5(old.encoder(), old.decoding(entries))

    def assert_follows(layer, reference):
        np.testing.assert_array_equal(run(layer).steps, run(reference.whole()).steps)

    assert_follows(model, old)
    for layer, expert in itertools.product(range(2), range(0, 40, 3)):
        old.weights["decoder"]["wo"][layer][expert] *= -1
        entries[11].set_value(old.weight_list("decoder")[11])
        assert_follows(model, old)
    old.weights["decoder"]["wi"][1][7, 3, 1] = entries[9][1, 7, 3, 1] = 5.0
    assert_follows(model, old)
    if not ON_PLUGIN:
        old.weights["decoder"]["wi"][1][8, 3, 1] = entries[9]._slice(1, 2)[0, 8, 3, 1] = 5.0
        assert_follows(model, old)

    twin = copy.deepcopy(model)
    model.set_state_dict(new.whole().state_dict())
    assert_follows(model, new)
    assert_follows(twin, old)
