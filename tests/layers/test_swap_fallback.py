"""What the op does not cover is run by Paddle's layers, so a swapped program does what it did."""

import copy
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import stacks
from tests.support.stacks import assert_close, normal

D = 24
X = normal(np.random.default_rng(0), 2, 3, D)


def twice_with_one_warning(call, reason):
    with pytest.warns(UserWarning, match=f"runs Paddle's own layers, since .*{reason}") as caught:
        results = [call(), call()]
    assert sum("own layers" in str(warning.message) for warning in caught) == 1
    return results


class Doubled(nn.TransformerDecoderLayer):
    def forward(self, *arguments, **keywords):
        return 2 * super().forward(*arguments, **keywords)


class Backwards(nn.LayerList):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def in_a_list(decoder):
    layers = list(decoder.layers)
    del decoder.layers
    decoder.layers = layers


def constant_weight(decoder):
    linear = decoder.layers[0].linear1
    weight = 2 * linear.weight.detach()
    del linear.weight
    linear.weight = weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.layers.append(Doubled(D, 3, 9)), "layers.2 is a Doubled with its own forward"),
        (lambda d: setattr(d.layers[0], "activation", paddle.tanh), "has the activation _?tanh"),
        (lambda d: setattr(d.layers[1], "dropout2", nn.Tanh()), "dropout2 is a Tanh"),
        (lambda d: setattr(d, "norm", nn.LayerNorm([3, D])), "must take the last axis"),
        (lambda d: setattr(d.layers[0].norm1, "forward", paddle.abs), "with its own forward"),
        (lambda d: setattr(d.layers[0].dropout, "mode", "downscale_in_infer"), "has the mode"),
        (in_a_list, "layers must be a paddle.nn.LayerList"),
        (lambda d: setattr(d, "layers", Backwards(d.layers)), "its own __iter__"),
        (constant_weight, "linear1.weight is not a parameter"),
    ],
)
def test_other_arithmetic_is_refused_by_accelerate_and_run_by_paddle_after_it(change, message):
    model = stacks.randomise(nn.Transformer(D, 3, 1, 2, 37, normalize_before=True), 0)
    fast = pf.accelerate(copy.deepcopy(model.decoder))
    for decoder in (model.decoder, fast):
        paddle.seed(0)
        change(decoder)
        decoder.eval()
    with pytest.raises((TypeError, ValueError), match=message):
        pf.accelerate(model)
    assert type(model.encoder) is nn.TransformerEncoder
    assert_close(twice_with_one_warning(lambda: fast(X, X), message), [model.decoder(X, X)] * 2)


def test_head_too_wide_for_the_kernels_is_refused_by_name():
    with pytest.raises(ValueError, match="self_attn has heads of 520; they must be at most 512"):
        pf.accelerate(nn.TransformerEncoder(nn.TransformerEncoderLayer(520, 1, 4), 1))


@pytest.mark.parametrize("before_the_swap", [True, False])
@pytest.mark.parametrize("part", ["linear2", "activation"])
def test_hook_on_a_part_runs_until_it_is_removed(before_the_swap, part, monkeypatch):
    plain = stacks.decoder()
    plain.layers[1].activation = nn.ReLU()
    fast, unhooked = pf.accelerate(plain), plain(X, X)
    hook = getattr(plain.layers[1], part).register_forward_post_hook(lambda _, __, y: -y)
    fast = pf.accelerate(plain) if before_the_swap else fast
    found = twice_with_one_warning(lambda: fast(X, X), f"{part} has a forward hook")
    assert_close(found, [plain(X, X)] * 2)
    assert (found[0] - unhooked).abs().max() > 0.1
    hook.remove()
    monkeypatch.delattr(nn.functional, "linear")
    assert_close(fast(X, X), unhooked)


def test_method_replaced_on_paddles_class(monkeypatch):
    plain = stacks.encoder()
    fast, forward = pf.accelerate(plain), nn.LayerNorm.forward
    fast(X)
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda norm, x: forward(norm, x) + 1)
    assert_close(twice_with_one_warning(lambda: fast(X), "has been replaced"), [plain(X)] * 2)


def test_summary_counts_the_same_and_leaves_the_model_working():
    plain = stacks.encoder()
    expected, fast = paddle.summary(plain, input=X), pf.accelerate(plain)
    with pytest.warns(UserWarning, match="paddle.summary"):
        assert paddle.summary(fast, input=X) == expected
    plain.eval()
    fast.eval()
    assert_close(fast(X), plain(X))


def test_input_that_only_paddle_broadcasts():
    plain, mask = stacks.encoder(), normal(np.random.default_rng(1), 4, 1, 3, 3)
    fast = pf.accelerate(plain)
    found = twice_with_one_warning(lambda: fast(X[:1], mask), "must broadcast")
    assert_close(found, [plain(X[:1], mask)] * 2)


def test_caches_of_different_lengths():
    plain = stacks.decoder()
    fast, empty = pf.accelerate(plain), plain.gen_cache(X)
    cache = [plain(X, X, cache=empty)[1][0], empty[1]]
    found = twice_with_one_warning(lambda: fast(X, X, cache=cache), "holds a tensor of the shape")
    assert_close(found, [plain(X, X, cache=cache)] * 2)


@pytest.mark.parametrize("return_dict", [True, False])
@pytest.mark.parametrize(
    "extra", [{}, {"output_attentions": True}, {"output_hidden_states": True}], ids=str
)
def test_arguments_that_paddlenlp_adds(extra, return_dict):
    pytest.importorskip("zlib")  # Paddle 2's own copy of it would break PaddleNLP's import.
    pytest.importorskip("paddlenlp")
    encoder, decoder, remembering = stacks.encoder(), stacks.decoder(), stacks.encoder()
    remembering._use_cache = True
    for plain, arguments in [
        (encoder, (X,)),
        (remembering, (X,)),
        (remembering, (X, None, remembering(X)[1])),
        (decoder, (X, X)),
        (decoder, (X, X, None, None, decoder.gen_cache(X))),
    ]:
        expected = plain(*arguments, **extra, return_dict=return_dict)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            found = pf.accelerate(plain)(*arguments, **extra, return_dict=return_dict)
        assert any("own layers" in str(warning.message) for warning in caught) == bool(extra)
        assert type(found) is type(expected)
        assert_close(*(dict(x) if return_dict else x for x in (found, expected)))
