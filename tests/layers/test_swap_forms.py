"""The swap with packed copies, on single layers and lists of them, and `restore`."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import graphs, stacks
from tests.support.stacks import assert_close, normal

pytestmark = pytest.mark.filterwarnings("error:.*runs Paddle's own layers")

RNG = np.random.default_rng(0)
TGT, MEMORY = normal(RNG, 2, 3, 24), normal(RNG, 2, 5, 24)


class ByLayer(nn.Layer):
    """A user's own stack, which calls each of its layers."""

    def __init__(self):
        super().__init__()
        self.layers = stacks.decoder().layers

    def forward(self, tgt, memory):
        for layer in self.layers:
            tgt = layer(tgt, memory)
        return tgt

    def steps(self, tgt, memory):
        caches = [layer.gen_cache(memory) for layer in self.layers]
        for step in range(tgt.shape[1]):
            x = tgt[:, step : step + 1]
            for i, layer in enumerate(self.layers):
                x, caches[i] = layer(x, memory, cache=caches[i])
        return x, caches


def error(found, expected):
    return np.abs(found.numpy() - expected.numpy()).max() / np.abs(expected.numpy()).max()


@pytest.mark.parametrize(
    ("precision", "low", "high"),
    [
        ("auto", 0, 1e-5),
        ("float16", 1e-5, 3e-3),
        ("bfloat16", 1e-4, 3e-2),
        ("bfloat16_dynamic", 1e-4, 3e-2),
        ("int8", 1e-4, 3e-2),
        ("int8_dynamic", 1e-4, 5e-2),
        ("int4", 1e-2, 0.3),
    ],
)
def test_packed_copies_follow_the_parameters(precision, low, high):
    plain = stacks.decoder()
    fast = pf.accelerate(plain, precision=precision)
    for seed in (1, 2):
        stacks.randomise(plain, seed)
        arguments = TGT, MEMORY, None, None, plain.gen_cache(MEMORY)
        assert low <= error(fast(*arguments)[0], plain(*arguments)[0]) <= high
        assert low <= error(fast(TGT, MEMORY), plain(TGT, MEMORY)) <= high
    assert {parameter.dtype for parameter in fast.parameters()} == {paddle.float32}
    assert error(copy.deepcopy(fast)(TGT, MEMORY), fast(TGT, MEMORY)) == 0


@pytest.mark.parametrize("given", [lambda m: m, lambda m: m.layers, lambda m: list(m.layers)])
def test_a_list_of_layers(given, monkeypatch):
    plain, model = ByLayer(), ByLayer()
    expected = plain(TGT, MEMORY), plain.steps(TGT, MEMORY)
    held = given(model)
    assert pf.accelerate(held) is held
    with monkeypatch.context() as patch:
        patch.setattr(nn.functional, "softmax", None)  # Only Paddle's own attention calls it.
        assert_close((model(TGT, MEMORY), model.steps(TGT, MEMORY)), expected)
    assert pf.restore(held) is held
    assert [set(vars(layer)) for layer in model.layers] == [set(vars(p)) for p in plain.layers]
    assert {type(layer) for layer in model.layers} == {nn.TransformerDecoderLayer}
    assert_close(model(TGT, MEMORY), expected[0])


@pytest.mark.parametrize("use", [ByLayer.forward, lambda *given: ByLayer.steps(*given)[0]])
def test_gradients_through_single_layers(use):
    def gradients(model):
        (use(model, TGT, MEMORY) * TGT[:, :1]).sum().backward()
        return paddle.concat([parameter.grad.flatten() for parameter in model.parameters()])

    assert_close(gradients(pf.accelerate(ByLayer())), gradients(ByLayer()))


def test_packed_layers_in_a_graph(tmp_path):
    def inputs(rng, batch, length):
        return normal(rng, batch, length, 24), normal(rng, batch, 4, 24)

    specs, fast = [([None, None, 24], "float32")] * 2, pf.accelerate(ByLayer(), "float32")
    graphs.assert_every_form_equals(fast, specs, inputs, tmp_path, ByLayer())


def test_a_graph_from_before_restore_still_follows_the_weights():
    model, plain = pf.accelerate(ByLayer(), "float32"), ByLayer()
    model.eval()
    paddle.jit.to_static(model, full_graph=True)
    model(TGT, MEMORY)
    pf.restore(model)
    assert_close(stacks.randomise(model, 3)(TGT, MEMORY), stacks.randomise(plain, 3)(TGT, MEMORY))


def test_restore_gives_back_a_models_own_classes():
    model = nn.Transformer(24, 3, 1, 1, 37)
    kinds = list(map(type, model.sublayers()))
    pf.accelerate(pf.accelerate(model, "int8").decoder.layers)
    assert list(map(type, pf.restore(model).sublayers())) == kinds
    assert type(pf.restore(pf.accelerate(model.decoder))) is nn.TransformerDecoder


def test_a_layer_that_is_refused():
    model = ByLayer()
    model.layers[1].activation = paddle.tanh
    with pytest.raises(ValueError, match=r"layers\.1 cannot be swapped.* the activation"):
        pf.accelerate(model)
    assert type(model.layers[0]) is nn.TransformerDecoderLayer
    model.encoder = stacks.encoder()
    with pytest.warns(UserWarning, match=r"layers\.1 cannot be swapped"):
        pf.accelerate(model)
    assert type(model.encoder) is not nn.TransformerEncoder
    with pytest.raises(ValueError, match="precision is 'fp16'; it must be one of None, 'auto'"):
        pf.accelerate(model, "fp16")
    with pytest.raises(TypeError, match="entry 1 of the list is a str"):
        pf.accelerate([model.encoder, "norm"])
