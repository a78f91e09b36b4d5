"""FasterGenerator's answers, against loops in plain Paddle."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from paddle_fast.weights._formats import FORMATS
from tests.support import stacks
from tests.support.devices import ON_PLUGIN
from tests.support.own_models import END, POSITIONS, START, WIDTH, OwnModel, best, memory_of

LENGTHS, LIMIT = [5, 1, 3], 6
MEMORY = memory_of(LENGTHS)

# Every pair of a scale, positions, a head and a place of the norms occurs.
VARIANTS = [
    {"scale": 1.0, "positions": "learned", "tied": False, "pre": True},
    {"scale": 4.9, "positions": "learned", "tied": True, "pre": False},
    {"scale": 1.0, "positions": "sinusoid", "tied": True, "pre": False},
    {"scale": 4.9, "positions": "sinusoid", "tied": False, "pre": True},
    {"scale": 1.0, "positions": None, "tied": False, "pre": False},
    {"scale": 0.5, "positions": None, "tied": True, "pre": True},
    {"scale": 3.0, "positions": "shifted", "tied": False, "pre": True, "norm": True},
]


def assert_equals_plain(search, model, beams=1):
    options = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}
    found = search.generate(MEMORY, LENGTHS, max_new_tokens=LIMIT, **options)
    ids, scores = model.expected(MEMORY, LENGTHS, LIMIT, beams)
    assert best(found) == ids
    np.testing.assert_allclose(np.ravel(found.scores), scores, atol=1e-3)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda v: "-".join(map(str, v.values())))
def test_equals_a_plain_loop(variant, beams):
    model = OwnModel(**variant)
    assert_equals_plain(model.generator(), model, beams)


FORMS = {
    "a swapped stack": lambda m: {"decoder": pf.accelerate(m.decoder, "int8")},
    "a list": lambda m: {"decoder": [*m.decoder.layers, m.decoder.norm]},
    "swapped layers": lambda m: {
        "decoder": (*map(pf.accelerate, m.decoder.layers), m.decoder.norm)
    },
    "tensors": lambda m: {"word_embedding": m.words.weight, "positions": m.positions.weight},
    "a tensor for the head": lambda m: {"head": m.words.weight},
    "positions [L, 1, D]": lambda m: {"positions": m.positions.weight.detach().unsqueeze(1)},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_the_parts(form):
    model = OwnModel(tied=True)
    model.words._padding_idx = None  # A bare tensor has no padding.
    assert_equals_plain(model.generator(**FORMS[form](model)), model)


def test_a_list_without_a_final_norm():
    model = OwnModel(pre=False)
    for layers in (model.decoder.layers, [*model.decoder.layers, None]):
        assert_equals_plain(model.generator(decoder=layers), model)


def test_encoder_layers_continue_prompts():
    model, stack, prompts = OwnModel(), stacks.encoder(), [[3, 4, 5], [7]]
    found = model.generator(decoder=stack, end_id=None).generate(prompts, max_new_tokens=4)
    for prompt, made in zip(prompts, best(found), strict=True):
        ids = [*prompt, *made[:-1]]
        logits = model.project(stack(model.embed([ids]), stacks.causal(len(ids))))
        assert logits[0, len(prompt) - 1 :].argmax(-1).tolist() == made
        assert len(made) == 4


def test_score_stream_and_attentions():
    model = OwnModel(scale=3.0)
    search, targets = model.generator(), [[4, 0, 9, END], [END], [12, 3]]
    for row, found in enumerate(search.score(MEMORY, targets, LENGTHS)):
        memory, ids = MEMORY.numpy()[row, : LENGTHS[row]], targets[row]
        expected = [model.following(memory, [ids[:i]])[0, token] for i, token in enumerate(ids)]
        np.testing.assert_allclose(found, expected, atol=1e-4)
    tokens = list(search.stream(MEMORY, LENGTHS, max_new_tokens=LIMIT))
    ids, _ = model.expected(MEMORY, LENGTHS, LIMIT)
    assert [[token.id for token in tokens if token.row == row] for row in range(3)] == ids
    out = search.generate(MEMORY, LENGTHS, max_new_tokens=LIMIT, output_attentions=True)
    assert out.texts is None
    for (maps,), made, length in zip(out.cross_attentions, ids, LENGTHS, strict=True):
        assert maps.shape == (2, 3, len(made), length)
        np.testing.assert_allclose(maps.sum(-1), 1, atol=1e-5)


def test_options_and_their_defaults():
    model = OwnModel()
    search = model.generator(num_beams=3, early_stopping=True, max_new_tokens=LIMIT)
    assert best(search.generate(MEMORY, LENGTHS)) == model.expected(MEMORY, LENGTHS, LIMIT, 3)[0]
    greedy, _ = model.expected(MEMORY, LENGTHS, LIMIT)
    assert best(search.generate(MEMORY, LENGTHS, do_sample=True, top_k=1)) == greedy
    by_row = search.generate(MEMORY, LENGTHS, num_beams=1, max_new_tokens=[1, 2, 3])
    assert best(by_row) == [ids[:n] for n, ids in enumerate(greedy, 1)]
    forced = search.generate(MEMORY, LENGTHS, prefix_ids=[7, 8], bad_words_ids=[[greedy[0][2]]])
    assert all(ids[:2] == [7, 8] and greedy[0][2] not in ids[2:] for ids in best(forced))
    assert model.generator(end_id=None).generate(MEMORY[:1]).lengths == [[POSITIONS]]


def test_a_batch_that_runs_in_turns(monkeypatch):
    monkeypatch.setattr("paddle_fast.generation._decoding._LIVE_BEAMS", 6)
    model = OwnModel()
    assert_equals_plain(model.generator(), model, beams=3)


@pytest.mark.parametrize("precision", FORMATS)
def test_precisions(precision):
    model, target = OwnModel(), [4, 5, 6]
    (found,) = model.generator(precision=precision).score(MEMORY[:1], [target])
    logits = model(MEMORY[:1], [[START, *target[:-1]]])
    expected = nn.functional.log_softmax(logits).numpy()[0, range(3), target]
    bounds = {"float32": (0, 2e-5), "float16": (2e-5, 1e-2), "int4": (1e-2, 1)}
    low, high = bounds.get(precision, (2e-4, 0.1))
    assert low <= np.abs(found - expected).max() <= high


@pytest.mark.skipif(ON_PLUGIN, reason="the plug-in has no optimiser")
@pytest.mark.parametrize("tied", [False, True])
def test_train_decode_train_decode(tied):
    model, memory = OwnModel(scale=3.0, positions="shifted", tied=tied, norm=True), MEMORY[:1]
    for part in model.sublayers():
        if isinstance(part, nn.Dropout | nn.MultiHeadAttention):
            part.p = part.dropout = 0.0
    search, optimiser = (
        model.generator(),
        paddle.optimizer.Adam(0.01, parameters=model.parameters()),
    )
    for target in ([4, 7, 9, END], [11, 3, END]):
        model.train()
        for _ in range(40):
            logits = model(memory, [[START, *target[:-1]]])
            nn.functional.cross_entropy(logits, paddle.to_tensor([target])).backward()
            optimiser.step()
            optimiser.clear_grad()
        assert best(search.generate(memory)) == [target]
        assert_equals_plain(search, model)


def test_follows_buffers_and_replaced_parts():
    model = OwnModel(positions="sinusoid")
    search = model.generator()
    assert_equals_plain(search, model)
    model.positions.set_value(model.positions.numpy()[:, ::-1].copy())
    assert_equals_plain(search, model)
    model.decoder.layers[1] = stacks.decoder(seed=5).layers[0]
    assert_equals_plain(search, model)


def test_follows_one_element_of_a_view(on_cuda):
    whole = stacks.normal(np.random.default_rng(0), WIDTH, 14)
    if on_cuda or (view := whole[:, 1:].T).is_contiguous():
        pytest.skip("a transpose is a copy here")
    model, values = OwnModel(), whole.numpy()
    search, model.head.bias = model.generator(head=view), None
    search.generate(MEMORY, LENGTHS)
    values[20, 1] = 50  # This element is not among those that are sampled.
    whole.set_value(values)
    model.head.weight.set_value(values[:, 1:].copy())
    assert_equals_plain(search, model)


def test_it_neither_changes_nor_owns_its_parts():
    model = OwnModel(scale=3.0, positions="sinusoid")
    keys, parts = list(model.state_dict()), model.sublayers()
    model.train()
    before = [(type(part), dict(vars(part))) for part in parts]
    search = model.generator()
    search.eval()
    in_training = search.generate(MEMORY, LENGTHS, max_new_tokens=LIMIT)
    for part, (kind, attributes) in zip(parts, before, strict=True):
        assert type(part) is kind
        assert all(attributes[name] is value for name, value in vars(part).items())
    assert (search.parameters(), search.sublayers()) == ([], [])
    model.search = search
    assert list(model.state_dict()) == keys
    model.eval()
    assert best(in_training) == model.expected(MEMORY, LENGTHS, LIMIT)[0]
    twin = stacks.randomise(copy.deepcopy(model), 7)
    assert_equals_plain(twin.search, twin)
    assert_equals_plain(model.search, model)


def test_threads_share_one_and_leave_paddles_names_alone():
    model = OwnModel(scale=3.0)
    search, expected = model.generator(), model.expected(MEMORY[:1], LENGTHS[:1], 2)[0]
    counter = paddle.base.unique_name.generator
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: search.generate(MEMORY[:1], max_new_tokens=2), range(24)))
    assert list(map(best, found)) == [expected] * 24
    assert paddle.base.unique_name.generator is counter


def test_calling_a_fresh_copy():
    model = OwnModel()
    ids, lengths, _ = copy.deepcopy(model.generator())(MEMORY[:1], max_new_tokens=LIMIT)
    assert [ids[0, 0, : lengths.item()].tolist()] == model.expected(MEMORY[:1], [5], LIMIT)[0]
