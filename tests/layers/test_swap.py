"""`accelerate` and the fast encoder against the layers that they stand in for."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn

import paddle_fast as pf
from tests.support import stacks
from tests.support.stacks import assert_close, normal

D = 24
seeded = settings(max_examples=80, deadline=None, derandomize=True, database=None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@st.composite
def layer_settings(draw):
    heads, size = draw(st.sampled_from([(1, 8), (2, 6), (3, 16), (5, 10), (2, 80)]))
    return {
        "width": heads * size,
        "heads": heads,
        "inner": draw(st.sampled_from([1, 37, 64, 130])),
        "layers": draw(st.integers(1, 3)),
        "norm": draw(st.booleans()),
        "seed": draw(st.integers(0, 99)),
        "activation": draw(st.sampled_from(["relu", "gelu", "silu"])),
        "normalize_before": draw(st.booleans()),
        "bias_attr": draw(st.sampled_from([None, False])),
        "epsilon": draw(st.sampled_from([1e-12, 1e-5, 1e-3])),
    }


def random_mask(rng, *full):
    """Of any dtype and any shape that broadcasts to `full`. It may hide all keys of a row."""
    kind = rng.choice(["none", "bool", "int32", "int64", "float32", "float64", "infinite"])
    shape = [n if rng.random() < 0.6 else 1 for n in full][rng.integers(4) :]
    keep = rng.random(shape) < 0.7
    if kind == "none":
        return None
    if kind == "infinite":
        keep[..., 0] = True
        return paddle.to_tensor(np.where(keep, 0, -np.inf).astype("float32"))
    return paddle.to_tensor((rng.normal(size=shape) if "float" in kind else keep).astype(kind))


@seeded
@given(layer_settings(), st.integers(1, 3), st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_decoder_agrees_at_every_step(options, batch, lengths):
    plain, rng = stacks.decoder(**options), np.random.default_rng([options["seed"], *lengths])
    fast, heads = pf.accelerate(plain), options["heads"]
    source = int(rng.integers(1, 20))
    memory = normal(rng, batch, source, options["width"])
    ours, theirs = fast.gen_cache(memory), plain.gen_cache(memory)
    for length, total in zip(lengths, itertools.accumulate(lengths), strict=True):
        x = normal(rng, batch, length, options["width"])
        cross = random_mask(rng, batch, heads, length, source)
        masks = random_mask(rng, batch, heads, length, length), cross
        assert_close(fast(x, memory, *masks), plain(x, memory, *masks))
        masks = random_mask(rng, batch, heads, length, total), cross
        found, expected = fast(x, memory, *masks, ours), plain(x, memory, *masks, theirs)
        assert_close(found, expected)
        ours, theirs = found[1], expected[1]


@settings(seeded, max_examples=40)
@given(layer_settings(), st.integers(1, 3), st.lists(st.integers(1, 9), min_size=1, max_size=3))
def test_encoder_agrees_at_every_step(options, batch, lengths):
    plain, rng = stacks.encoder(**options), np.random.default_rng([options["seed"], *lengths])
    fast, heads = pf.accelerate(plain), options["heads"]
    ours = theirs = plain.gen_cache(normal(rng, batch, 1, options["width"]))
    for length, total in zip(lengths, itertools.accumulate(lengths), strict=True):
        x = normal(rng, batch, length, options["width"])
        mask = random_mask(rng, batch, heads, length, length)
        assert_close(fast(x, mask), plain(x, mask))
        mask = random_mask(rng, batch, heads, length, total)
        found, expected = fast(x, mask, ours), plain(x, mask, theirs)
        assert_close(found, expected)
        ours, theirs = found[1], expected[1]


def test_same_surface_and_the_original_is_untouched(rng):
    plain, memory = stacks.decoder(), normal(rng, 2, 5, D)
    fast = pf.accelerate(plain)
    assert type(plain) is nn.TransformerDecoder and isinstance(fast, nn.TransformerDecoder)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert all(a is b for a, b in zip(fast.parameters(), plain.parameters(), strict=True))
    assert_close(fast.gen_cache(memory, do_zip=True), plain.gen_cache(memory, do_zip=True))
    assert not fast.training
    plain.train()
    assert pf.accelerate(plain).training


def test_eval_mode_runs_none_of_paddles_layers(rng, monkeypatch):
    model, x = stacks.randomise(nn.Transformer(D, 3, 1, 2, 37), 0), normal(rng, 2, 5, D)
    expected, keys = model(x, x[:, :3]), list(model.state_dict())
    assert pf.accelerate(model) is model and list(model.state_dict()) == keys
    clone = copy.deepcopy(model)
    monkeypatch.delattr(nn.functional, "linear")
    assert_close([model(x, x[:, :3]), clone(x, x[:, :3])], [expected] * 2)


@pytest.mark.parametrize("seed", range(4))
def test_caches_that_are_gathered_tiled_cut_and_reused(seed):
    plain, rng = stacks.decoder(), np.random.default_rng(seed)
    fast, memory = pf.accelerate(plain), normal(rng, 2, 5, D)
    history = [(fast.gen_cache(memory), plain.gen_cache(memory))]
    for turn in range(40):
        pair = history[-1 if rng.random() < 0.6 else rng.integers(len(history))]
        rows, _, length, _ = pair[0][0][0].k.shape
        index = paddle.to_tensor(rng.integers(rows, size=rng.integers(1, 5)))
        edits = [
            lambda t, index=index: paddle.gather(t, index),
            lambda t: paddle.tile(t[:2], [2, 1, 1, 1]),
            lambda t: t[:, :, :3],
            lambda t: t[:1],
            copy.deepcopy,
        ]
        if length and turn % 3 == 0:
            edit = edits[rng.integers(len(edits))]
            pair = [paddle.utils.map_structure(edit, cache) for cache in pair]
        x = normal(rng, pair[0][0][0].k.shape[0], 1, D)
        found, expected = fast(x, memory, cache=pair[0]), plain(x, memory, cache=pair[1])
        assert_close(found[0], expected[0])
        history.append((found[1], expected[1]))
    for ours, theirs in history:
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    "edit",
    [
        lambda t: t.__setitem__(0, t[1].clone()),
        lambda t: t.scale_(2.0),
        lambda t: paddle.assign(t.flip(0), t),
        lambda t: t.set_value(t.numpy()[::-1].copy()),
    ],
)
def test_editing_a_cache_in_place_changes_no_other(rng, edit):
    plain, memory, x = stacks.decoder(), normal(rng, 2, 5, D), normal(rng, 2, 3, D)
    results = []
    with paddle.no_grad():
        for decoder in (pf.accelerate(plain), plain):
            caches = [decoder.gen_cache(memory)]
            for _ in range(3):
                caches.append(decoder(x, memory, cache=caches[-1])[1])
            for own, _ in caches[2]:
                edit(own.v)
            results.append([decoder(x, memory, cache=cache) for cache in caches])
    assert_close(*results)


def test_threads_continue_one_cache(rng):
    plain, memory = stacks.decoder(), normal(rng, 2, 5, D)
    fast, inputs = pf.accelerate(plain), [normal(rng, 2, 1, D) for _ in range(8)]
    _, cache = fast(inputs[0], memory, cache=fast.gen_cache(memory))
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda x: fast(x, memory, cache=cache), inputs))
    assert_close(found, [plain(x, memory, cache=cache) for x in inputs])


def test_dynamic_decode_beam_search(rng):
    plain, memory = stacks.decoder(normalize_before=True), normal(rng, 3, 5, D)
    words, head = stacks.randomise(nn.Embedding(30, D), 1), stacks.randomise(nn.Linear(D, 30), 2)
    tiled = nn.BeamSearchDecoder.tile_beam_merge_with_batch(memory, 4)

    def search(decoder):
        # Paddle's search cannot tile an empty cache, so both begin after one position.
        _, cache = decoder(memory[:, :1], memory, cache=decoder.gen_cache(memory))

        class Cell(nn.Layer):
            def forward(self, x, states):
                output, states = decoder(x.unsqueeze(1), tiled, cache=states)
                return output.squeeze(1), states

        beams = nn.BeamSearchDecoder(Cell(), 0, 1, 4, words, head)
        ids, state = nn.dynamic_decode(beams, cache, max_step_num=12)
        return ids.numpy(), state.log_probs

    (ids, scores), (expected, expected_scores) = search(pf.accelerate(plain)), search(plain)
    np.testing.assert_array_equal(ids, expected)
    assert len(np.unique(expected)) > 3
    assert_close(scores, expected_scores)


def test_one_memory_for_the_batch_and_strided_inputs(rng):
    plain, memory = stacks.decoder(), normal(rng, 1, D, 5).transpose([0, 2, 1])
    fast, x = pf.accelerate(plain), normal(rng, 3, 4, D)[:, ::2]
    assert_close(fast(x, memory), plain(x, memory))
    cache = [(own[0], one[1]) for own, one in zip(*map(plain.gen_cache, (x, memory)), strict=True)]
    assert_close(fast(x, memory, cache=cache), plain(x, memory, cache=cache))


def test_one_target_for_the_batch(rng, monkeypatch):
    plain, queries, memory = stacks.decoder(), normal(rng, 1, 4, D), normal(rng, 3, 5, D)
    fast, masks = pf.accelerate(plain), (stacks.causal(4), normal(rng, 3, 1, 1, 5))
    expected = plain(queries, memory, *masks)
    monkeypatch.delattr(nn.functional, "linear")
    assert_close(fast(queries, memory, *masks), expected)


def test_layers_in_a_named_sequential(rng, monkeypatch):
    plain, x = stacks.encoder(), normal(rng, 2, 3, D)
    expected = plain(x)
    plain.layers = nn.Sequential(*zip(["lower", "upper"], plain.layers, strict=True))
    monkeypatch.delattr(nn.functional, "linear")
    assert_close(pf.accelerate(plain)(x), expected)


def test_training_then_decoding_with_the_new_weights(rng):
    plain, x = stacks.decoder(dropout=0.0), normal(rng, 2, 3, D)
    fast = pf.accelerate(plain)
    before = fast(x, x)
    fast.train()
    (fast(x, x) * x).sum().backward()
    assert all(parameter.grad is not None for parameter in plain.parameters())
    paddle.optimizer.SGD(0.05, parameters=fast.parameters()).step()
    fast.eval()
    assert (fast(x, x) - before).abs().max() > 0.1
    assert_close(fast(x, x), plain(x, x))
    nn.Sequential(fast).set_state_dict(nn.Sequential(stacks.decoder(seed=5)).state_dict())
    assert_close(fast(x, x), stacks.decoder(seed=5)(x, x))


def test_dropout_left_on_in_eval_mode_acts(rng):
    fast, x = pf.accelerate(stacks.decoder(dropout=0.5)), normal(rng, 2, 3, D)
    before = fast(x, x)
    fast.layers[0].dropout1.train()
    assert (fast(x, x) - before).abs().max() > 0.1


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "activation", nn.functional.gelu),
        lambda layer: setattr(layer, "activation", nn.GELU(approximate=True)),
        lambda layer: setattr(layer, "normalize_before", True),
        lambda layer: setattr(layer, "norm2", nn.LayerNorm(D, 1e-3, bias_attr=False)),
        lambda layer: setattr(layer, "norm3", layer.norm1),
        lambda layer: setattr(layer, "linear2", stacks.randomise(nn.Linear(37, D), 3)),
        lambda layer: setattr(layer, "cross_attn", nn.MultiHeadAttention(D, 2)),
    ],
)
def test_parts_replaced_after_the_swap(rng, change):
    plain, x = stacks.decoder(bias_attr=False), normal(rng, 2, 3, D)
    fast = pf.accelerate(plain)
    before = fast(x, x)
    change(plain.layers[1])
    assert (plain(x, x) - before).abs().max() > 0.01
    assert_close(fast(x, x), plain(x, x))
    cache = plain.gen_cache(x)
    assert_close(fast(x, x, cache=cache), plain(x, x, cache=cache))


class Mine(nn.TransformerDecoder):
    def depth(self):
        return len(self.layers)


def test_subclass_keeps_its_methods_and_hooks(rng):
    plain = stacks.randomise(Mine(nn.TransformerDecoderLayer(D, 3, 9), 2), 0)
    x = normal(rng, 1, 3, D)
    hook = plain.register_forward_post_hook(lambda layer, inputs, output: 2 * output)
    fast = pf.accelerate(pf.accelerate(plain))
    assert fast.depth() == 2
    assert_close(fast(x, x), plain(x, x))
    hook.remove()
    assert_close(fast(x, x), plain(x, x))


def test_stack_built_from_a_fast_layer(rng):
    fast, x = pf.enable_fast_encoder(nn.TransformerEncoderLayer(D, 3, 9)), normal(rng, 1, 3, D)
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 3, 9), 2)
    found, expected = (stacks.randomise(s, 0)(x) for s in (nn.TransformerEncoder(fast, 2), plain))
    assert_close(found, expected)


def test_subclass_is_pickled_as_before():
    fast = pf.accelerate(Mine(nn.TransformerDecoderLayer(D, 3, 9), 2))
    fast._sub_layers.clear()  # Paddle 2 cannot pickle a parameter.
    assert type(pickle.loads(pickle.dumps(fast))) is type(fast)


def test_bad_input_is_named_and_the_next_call_works(rng):
    plain, x = stacks.decoder(), normal(rng, 2, 3, D)
    fast = pf.accelerate(plain)
    _, cache = fast(x, x, cache=fast.gen_cache(x))
    good = {"tgt": x, "memory": x, "cache": cache}
    for change, message in [
        ({"tgt": x[0]}, r"tgt has the shape .*3, 24"),
        ({"tgt": x[:1]}, "the cache has 2 rows and the input 1"),
        ({"tgt": x.numpy()}, "tgt is a ndarray"),
        ({"tgt_mask": stacks.causal(3)}, r"must broadcast to \[2, 3, 3, 6\]"),
        ({"mask": None}, "no argument 'mask'"),
        ({"cache": cache[:1]}, "cache has 1 entries"),
        ({"cache": stacks.decoder(heads=2).gen_cache(x)}, r"it must be \[2, 3, 0, 8\]"),
        ({"cache": None, "memory": x[:, :, :7]}, r"must be \[2, 3, 24\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fast(**{**good, **change})
    assert_close(fast(**good), plain(**good))
    with pytest.raises(ValueError, match="the Linear holds no"):
        pf.accelerate(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="is float64"):
        pf.accelerate(plain.to(dtype="float64"))


@pytest.mark.parametrize("half", [False, True])
def test_fast_encoder_on_and_off(rng, half, monkeypatch):
    alone = stacks.randomise(nn.TransformerEncoderLayer(D, 3, 9, activation="gelu"), 1)
    model, x = nn.Sequential(stacks.encoder(), alone), normal(rng, 2, 5, D)
    expected = model(x)
    assert pf.enable_fast_encoder(model, half) is model
    with monkeypatch.context() as patch:
        patch.delattr(nn.functional, "linear")
        assert_close(model(x), expected, 5e-3 if half else 1e-5)
        assert ((model(x) - expected).abs().max() > 1e-4) == half
    assert pf.disable_fast_encoder(model) is model
    assert list(map(type, model.children())) == [nn.TransformerEncoder, nn.TransformerEncoderLayer]
    assert_close(model(x), expected, 0)
