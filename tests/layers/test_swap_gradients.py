"""Gradients through a swapped stack in eval mode, against those of Paddle's layers."""

import gc
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import stacks
from tests.support.stacks import assert_close, normal

D = 24
Cache = nn.MultiHeadAttention.Cache


def leaves(*shapes):
    rng = np.random.default_rng(0)
    tensors = [normal(rng, *shape) for shape in shapes]
    for tensor in tensors:
        tensor.stop_gradient = False
    return tensors


def loss_of(results):
    rng = np.random.default_rng(1)
    return sum((t * normal(rng, *t.shape)).sum() for t in paddle.utils.flatten(results))


def whole(decoder):
    given = x, memory, own, cross = leaves((2, 3, D), (1, 5, D), (3, 3), (2, 1, 1, 5))
    return given, decoder(x, memory, own, cross)


def one_tensor_twice(decoder):
    (x,) = given = leaves((2, 3, D))
    return given, decoder(x, x)


def prefix_and_steps(decoder):
    given = x, memory, prefix = leaves((2, 1, D), (2, 5, D), (2, 3, 4, 8))
    cache = [(Cache(prefix, prefix), static) for _, static in decoder.gen_cache(memory)]
    for _ in range(3):
        x, cache = decoder(x, memory, cache=cache)
    return given, (x, cache)


def only_the_cache(decoder):
    given = x, memory = leaves((2, 2, D), (2, 5, D))
    output, cache = decoder(x, memory, cache=decoder.gen_cache(memory))
    return given, (cache[1][0].v, 0 * output)


def input_overwritten(decoder):
    (x,) = given = leaves((2, 3, D))
    hidden, mask = x * 1, paddle.zeros([3, 3])
    output = decoder(hidden, x, mask)
    mask[0, 1] = -1e9
    return given, output


def encoded(encoder):
    (x,) = given = leaves((2, 3, D))
    return given, (encoder(x), encoder(x, None, encoder(x, None, encoder.gen_cache(x))[1]))


def gradients(stack, use):
    stack.clear_gradients()
    given, results = use(stack)
    stack.train()  # Its dropout must not reach the backward pass.
    loss_of(results).backward()
    stack.eval()
    # Softmax ignores a bias on the keys, whose gradient is therefore rounding noise.
    named = [p for name, p in stack.named_parameters() if "k_proj.bias" not in name]
    return [tensor.grad.clone() for tensor in [*given, *named]]


@pytest.mark.parametrize(
    "use", [whole, one_tensor_twice, prefix_and_steps, only_the_cache, input_overwritten, encoded]
)
def test_every_input_cache_and_weight(use):
    plain = stacks.encoder() if use is encoded else stacks.decoder(normalize_before=True)
    assert_close(gradients(pf.accelerate(plain), use), gradients(plain, use))


def test_lone_encoder_layer():
    plain = stacks.encoder().layers[0]
    expected = gradients(plain, encoded)
    assert_close(gradients(pf.enable_fast_encoder(plain), encoded), expected)


def test_paddle_grad_with_frozen_weights_twice():
    plain, found = stacks.decoder(), []
    for parameter in plain.parameters()[1:]:
        parameter.stop_gradient = True
    for decoder in (pf.accelerate(plain), plain):
        given, results = prefix_and_steps(decoder)
        loss = loss_of(results) + given[2].sum()
        found.append([paddle.grad(loss, [one], retain_graph=True) for one in given])
        assert all(parameter.grad is None for parameter in plain.parameters())
    assert_close(*found)


def test_second_derivative_fails_as_in_paddle():
    plain = stacks.decoder()
    for decoder in (pf.accelerate(plain), plain):
        (x,), output = one_tensor_twice(decoder)
        with pytest.raises((RuntimeError, ValueError), match="doesn't have any grad"):
            paddle.grad(loss_of(output), [x], create_graph=True)


def test_forgetting_no_grad_runs_only_the_op_and_keeps_nothing(monkeypatch):
    fast = pf.accelerate(stacks.decoder())
    x, memory = leaves((2, 1, D), (2, 5, D))
    cache = fast.gen_cache(memory)
    monkeypatch.delattr(nn.functional, "linear")
    gc.collect()
    output, first = fast(x, memory, cache=cache)
    output, cache = fast(output, memory, cache=first)
    assert not output.stop_gradient
    held = weakref.ref(first[0][0].k)
    del output, first, cache
    assert held() is None


def test_memory_that_is_refilled_before_the_backward_pass():
    plain, found = stacks.decoder(), []
    for decoder in (pf.accelerate(plain), plain):
        x, memory = leaves((2, 1, D), (2, 5, D))
        output = decoder(x, memory)
        memory.set_value(-memory.numpy())
        loss_of(output).backward()
        found.append(x.grad)
    assert_close(*found)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight, cache: weight.set_value(-weight.numpy()),
        lambda weight, cache: cache[0][0].k.scale_(2.0),
    ],
)
def test_write_before_the_backward_pass_is_an_error(write):
    fast, (x, memory) = pf.accelerate(stacks.decoder()), leaves((2, 1, D), (2, 5, D))
    output, cache = fast(x, memory, cache=fast.gen_cache(memory))
    with paddle.no_grad():
        write(fast.layers[0].linear1.weight, cache)
    with pytest.raises(Exception, match="was written between its call"):
        output.sum().backward()


def test_frozen_weight_edited_before_the_backward_pass_is_an_error():
    fast, (x, memory) = pf.accelerate(stacks.decoder()), leaves((2, 1, D), (2, 5, D))
    weight = fast.layers[0].linear1.weight
    weight.stop_gradient = True
    output = fast(x, memory)
    weight.scale_(2.0)
    with pytest.raises(Exception, match="was written between its call"):
        output.sum().backward()


@pytest.mark.skipif(paddle.__version__ >= "3", reason="Paddle 3's translator keeps the gradients")
def test_cached_call_under_paddle_2s_translator_never_loses_gradients():
    class Stepped(nn.Layer):
        def __init__(self):
            super().__init__()
            self.adapter, self.decoder = nn.Linear(D, D), pf.accelerate(stacks.decoder())

        def forward(self, x):
            x = self.adapter(x)
            return self.decoder(x, x, None, None, self.decoder.gen_cache(x))[0]

    model = Stepped()
    model.eval()
    output = paddle.jit.to_static(model)(*leaves((2, 3, D)))
    with pytest.raises(Exception, match="would lose the gradients"):
        output.sum().backward()


@pytest.mark.filterwarnings("ignore:.*own layers")
@pytest.mark.parametrize(("full_graph", "training"), [(True, True), (False, True), (False, False)])
def test_eval_mode_stack_under_to_static(full_graph, training):
    class Tuned(nn.Layer):
        def __init__(self, decoder):
            super().__init__()
            self.adapter, self.decoder = stacks.randomise(nn.Linear(D, D), 1), decoder

        def forward(self, x, memory):
            return 2 * self.decoder(memory, memory=self.adapter(x))

    found, x = [], leaves((2, 3, D))[0].detach()
    for swapped in (True, False):
        model = Tuned(stacks.decoder())
        model.train() if training else model.eval()
        model.decoder.eval()
        if swapped:
            model = paddle.jit.to_static(pf.accelerate(model), full_graph=full_graph)
        if not full_graph:
            with paddle.no_grad():
                model(x, x)
        loss_of(model(x, x)).backward()
        found.append(model.adapter.weight.grad)
    assert_close(*found)
