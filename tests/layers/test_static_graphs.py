"""Every layer under to_static, jit.save and Paddle Inference, against eager mode."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import stacks, tiny
from tests.support.decoder_steps import weights_of
from tests.support.graphs import (
    IDS,
    SHAPES,
    assert_every_form_equals,
    input_spec,
    predictor_of,
    saved_forms,
    static_mode,
)
from tests.support.paddlenlp_models import (
    STATE,
    OwnEncoder,
    blank,
    faster_decoder,
    faster_transformer,
    generator,
    hypotheses,
)
from tests.support.stacks import assert_close, normal

D = 24
HIDDEN = ([None, None, D], "float32")


def sources(rng, batch, length):
    ids = rng.integers(3, 60, (batch, length))
    ids[1:, length // 2 + 1 :] = 0
    return [paddle.to_tensor(ids)]


GENERATORS = {
    "FasterDecoder": lambda: faster_decoder(beam_size=2),
    "FasterTransformer": faster_transformer,
    "float16, v2": lambda: faster_transformer(
        decoding_strategy="beam_search_v2", use_fp16_decoding=True, rel_len=True
    ),
    "InferTransformerDecoding": OwnEncoder,
    "TransformerGenerator": lambda: generator(output_time_major=False),
    "plain layout": lambda: generator(use_ft=False, beam_search_version="v2"),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_generators(name, tmp_path):
    assert_every_form_equals(GENERATORS[name](), [IDS], sources, tmp_path)
    once = sum(value.nbytes for name, value in STATE.items() if not name.startswith("src_word"))
    if name != "InferTransformerDecoding":  # Its model has a projection of its own.
        assert (tmp_path / "model.pdiparams").stat().st_size < 1.02 * once


def test_forced_prefix_and_input_names(tmp_path):
    def inputs(rng, batch, length):
        return *sources(rng, batch, length), sources(rng, batch, 3)[0].astype("int32")

    specs = [IDS, ([None, None], "int32")]
    assert_every_form_equals(faster_transformer(), specs, inputs, tmp_path)
    names = [spec.name for spec in paddle.jit.load(str(tmp_path / "model"))._input_spec()]
    plain = [name.removeprefix("_jst.0.").partition(".")[0] for name in names]
    assert plain == ["src_word", "trg_word"]


def test_forced_prefix_in_the_plain_layout(tmp_path):
    def inputs(rng, batch, length):
        return *sources(rng, batch, length), *sources(rng, batch, 3)

    model = generator(use_ft=False, beam_search_version="v2")
    assert_every_form_equals(model, [IDS, IDS], inputs, tmp_path)


class TwoModels(nn.Layer):
    def __init__(self):
        super().__init__()
        self.trained = faster_transformer()
        self.blank = blank(pf.FasterTransformer)

    def forward(self, ids):
        return self.trained(ids), self.blank(ids)


def test_two_layers_in_one_graph_keep_their_own_weights(tmp_path):
    assert_every_form_equals(TwoModels(), [IDS], sources, tmp_path)


def test_saved_sampling_draws_anew(tmp_path):
    model = faster_transformer(decoding_strategy="topk_sampling", topk=8)
    for form in saved_forms(model, [IDS], tmp_path):
        rows = paddle.to_tensor([tiny.ROWS[2]] * 64)
        first, second = (np.array(paddle.utils.flatten(form(rows))[0]) for _ in range(2))
        assert np.unique(first, axis=1).shape[1] > 32
        assert not np.array_equal(first, second)


def test_graph_follows_weights_loaded_after_tracing(tmp_path):
    model, ids = blank(pf.FasterTransformer), paddle.to_tensor(tiny.SOURCES)
    expected = tiny.HYPOTHESES
    untrained = {name: value.numpy() for name, value in model.state_dict().items()}
    paddle.jit.to_static(model, input_spec=input_spec([IDS]), full_graph=True)
    model(ids)
    model.set_state_dict(STATE)
    assert hypotheses(model(ids).numpy()) == expected

    model.set_state_dict(untrained)
    assert hypotheses(model(ids).numpy()) != expected
    model.set_state_dict(STATE)
    assert hypotheses(saved_forms(model, [IDS], tmp_path)[0](ids).numpy()) == expected
    assert list(model.state_dict()) == list(STATE)


def test_parents_graph_follows_load():
    model = blank(pf.TransformerGenerator)
    paddle.jit.to_static(model, input_spec=input_spec([IDS]), full_graph=True)
    model(paddle.to_tensor(tiny.SOURCES))
    model.load(tiny.CHECKPOINT)
    ids = model(paddle.to_tensor(tiny.SOURCES)).numpy()
    assert hypotheses(ids) == tiny.HYPOTHESES


def test_export_params_in_a_static_program(tmp_path):
    place = paddle.framework._current_expected_place()
    with static_mode():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            src_word = paddle.static.data("src_word", [None, None], "int64")
            model = blank(pf.FasterTransformer)
            ids = model(src_word=src_word)
        executor = paddle.static.Executor(place)
        executor.run(startup)
        with pytest.raises(Exception, match="logits are NaN"):
            executor.run(main, {"src_word": tiny.SOURCES}, [ids])
        model.export_params(tiny.CHECKPOINT, place)
        prefix = str(tmp_path / "model")
        paddle.static.save_inference_model(prefix, [src_word], [ids], executor, program=main)
    (found,) = predictor_of(tmp_path / "model", True)(paddle.to_tensor(tiny.SOURCES))
    assert hypotheses(found) == tiny.HYPOTHESES


def test_swapped_model_without_caches(tmp_path):
    def inputs(rng, batch, length):
        keep = paddle.to_tensor(rng.random((batch, 1, 1, 5)) < 0.7)
        return normal(rng, batch, 5, D), normal(rng, batch, length, D), keep, stacks.causal(length)

    plain, fast = (stacks.randomise(nn.Transformer(D, 3, 1, 2, 37), 0) for _ in range(2))
    masks = [([None, 1, 1, None], "bool"), ([None, None], "bool")]
    assert_every_form_equals(pf.accelerate(fast), [HIDDEN, HIDDEN, *masks], inputs, tmp_path, plain)


@pytest.mark.parametrize("shared", [0, 1])
def test_swapped_decoder_broadcasts_a_batch_that_the_graph_does_not_know(shared, tmp_path):
    def inputs(rng, batch, length):
        return [normal(rng, 1 if i == shared else batch, length + i, D) for i in (0, 1)]

    plain = stacks.decoder()
    assert_every_form_equals(pf.accelerate(plain), [HIDDEN, HIDDEN], inputs, tmp_path, plain)


def test_swapped_encoder_after_a_convolution(tmp_path):
    class Listener(nn.Layer):
        def __init__(self, encoder):
            super().__init__()
            self.front, self.encoder = stacks.randomise(nn.Conv1D(3, D, 3, padding=1), 1), encoder

        def forward(self, frames):
            return self.encoder(self.front(frames).transpose([0, 2, 1]))

    def inputs(rng, batch, length):
        return [normal(rng, batch, 3, length)]

    plain, specs = stacks.encoder(), [([None, 3, None], "float32")]
    fast = Listener(pf.accelerate(plain))
    assert_every_form_equals(fast, specs, inputs, tmp_path, Listener(plain))


def test_fast_encoder_in_float16(tmp_path):
    encoder = pf.enable_fast_encoder(stacks.encoder(), use_fp16=True)
    assert_every_form_equals(encoder, [HIDDEN], lambda rng, *s: [normal(rng, *s, D)], tmp_path)


class Branches(nn.Layer):
    """Two steps from one cache, whose keys and values are the same tensor."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, x, memory, past):
        cache = [
            (nn.MultiHeadAttention.Cache(past, past), static)
            for _, static in self.decoder.gen_cache(memory)
        ]
        _, first = self.decoder(x, memory, None, None, cache)
        _, second = self.decoder(-x, memory, None, None, cache)
        return self.decoder(x, memory, None, None, first)[0], first[1][0].k, second[1][0].v


def test_swap_with_caches(tmp_path):
    def inputs(rng, batch, length):
        return normal(rng, batch, 1, D), normal(rng, batch, 4, D), normal(rng, batch, 3, length, 8)

    plain, specs = stacks.decoder(), [HIDDEN, HIDDEN, ([None, 3, None, 8], "float32")]
    fast = Branches(pf.accelerate(plain))
    assert_every_form_equals(fast, specs, inputs, tmp_path, Branches(plain))


class Loop(nn.Layer):
    """A user's loop, whose length is known only when it runs."""

    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, memory):
        x, cache = self.decoder(memory[:, :1], memory, None, None, self.decoder.gen_cache(memory))
        step = paddle.zeros([], "int64")
        while step < paddle.shape(memory)[1].astype("int64"):
            x, cache = self.decoder(x, memory, None, None, cache)
            step += 1
        return x


def test_swap_in_a_loop_of_the_graph(tmp_path):
    plain, inputs = stacks.decoder(), lambda rng, *shape: [normal(rng, *shape, D)]
    assert_every_form_equals(Loop(pf.accelerate(plain)), [HIDDEN], inputs, tmp_path, Loop(plain))


class TwoSteps(nn.Layer):
    def __init__(self, batch_major):
        super().__init__()
        self.fast = pf.InferTransformerDecoder(stacks.decoder(normalize_before=True), 3, 8)
        self.batch_major = batch_major

    def forward(self, memory, lengths):
        batch, length = paddle.shape(memory)[0], paddle.shape(memory)[1]
        if self.batch_major:
            keys, values = paddle.zeros([2, batch, 3, 2, 4, 4]), paddle.zeros([2, batch, 3, 4, 8])
        else:
            keys, values = paddle.zeros([2, 0, batch, D]), paddle.zeros([2, 0, batch, D])
        seen = paddle.zeros([2, 2, batch, length, D])
        x, keys, values, seen = self.fast(
            memory[:, :1], memory, lengths, keys, values, seen, 0, D, False
        )
        return self.fast(x, memory, lengths, keys, values, seen, 1, D, False)


class OneLayer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layer = stacks.decoder(normalize_before=True).layers[0]
        self.weights = weights_of(self.layer)

    def forward(self, memory, lengths):
        batch, length = paddle.shape(memory)[0], paddle.shape(memory)[1]
        keys, values = paddle.zeros([2, batch, D]), paddle.zeros([2, batch, D])
        x, seen = memory[:, :1], paddle.zeros([2, batch, length, D])
        for step in (0, 1):
            x, keys, values, seen = pf.infer_transformer_decoder(
                x, memory, lengths, *self.weights, keys, values, seen, step, 3, 8, D
            )
        return x, keys, values


@pytest.mark.parametrize("make", [lambda: TwoSteps(False), lambda: TwoSteps(True), OneLayer])
def test_step_by_step_decoders(make, tmp_path):
    def inputs(rng, batch, length):
        return normal(rng, batch, length, D), paddle.to_tensor(rng.integers(length, size=batch) + 1)

    assert_every_form_equals(make(), [HIDDEN, ([None], "int64")], inputs, tmp_path)


def test_to_static_with_its_defaults():
    rng, plain = np.random.default_rng(0), stacks.decoder()
    fast = paddle.jit.to_static(Loop(pf.accelerate(plain)))
    eager, translated = faster_transformer(), paddle.jit.to_static(faster_transformer())
    for batch, length in SHAPES:
        memory = normal(rng, batch, length, D)
        assert_close(fast(memory), Loop(plain)(memory))
        (ids,) = sources(rng, batch, length)
        assert_close(translated(ids), eager(ids), 0)


def test_swap_trains_as_a_graph_and_then_decodes():
    plain, x = stacks.decoder(dropout=0.0), normal(np.random.default_rng(0), 2, 3, D)
    fast = paddle.jit.to_static(pf.accelerate(plain), full_graph=True)
    before = fast(x, x).numpy()
    fast.train()
    (fast(x, x) * x).sum().backward()
    paddle.optimizer.SGD(0.05, parameters=fast.parameters()).step()
    fast.eval()
    assert np.abs(fast(x, x).numpy() - before).max() > 0.1
    assert_close(fast(x, x), plain(x, x))
