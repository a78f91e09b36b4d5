"""The op's copies of the weights follow every write, however few elements it changes."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_fast._tensors import place_of
from paddle_fast.layers import _weights

from . import tiny
from .test_faster_decoder import assert_equals_plain_paddle, decode, loaded

NAME = "transformer.decoder.layers.1.cross_attn.out_proj.weight"


def edited(weight):
    """One element differs, and it lies between those that are sampled."""
    values = np.array(weight.numpy())
    values[0, 1] = 50
    return values


def optimiser_step(make, grouped=False):
    def step(model, weight):
        gradient = paddle.to_tensor(np.sign(weight.numpy() - edited(weight)))
        (weight * gradient).sum().backward()
        make(parameters=[{"params": [weight]}] if grouped else [weight]).step()

    return step


WRITES = {
    "set_value": lambda model, w: w.set_value(edited(w)),
    "set_value of a tensor": lambda model, w: w.set_value(paddle.to_tensor(edited(w))),
    "set_state_dict": lambda model, w: model.set_state_dict({NAME: edited(w)}),
    "a parent's": lambda model, w: nn.Sequential(model).set_state_dict({f"0.{NAME}": edited(w)}),
    "copy_": lambda model, w: w.copy_(paddle.to_tensor(edited(w)), True),
    "assign": lambda model, w: paddle.assign(paddle.to_tensor(edited(w)), w),
    "assign of an array": lambda model, w: paddle.assign(edited(w), w),
    "initializer": lambda model, w: nn.initializer.Assign(edited(w))(w),
    "initializer of an element": lambda model, w: nn.initializer.Constant(50.0)(w.detach()[0, 1:2]),
    "storage": lambda model, w: w.get_tensor().set(edited(w), place_of(w)),
    "an element": paddle.no_grad()(lambda model, w: w.__setitem__((0, 1), 50.0)),
    "through detach": lambda model, w: w.detach().add_(paddle.to_tensor(edited(w)) - w.detach()),
    "SGD": optimiser_step(lambda **given: paddle.optimizer.SGD(50.0, **given)),
    "Adam in groups": optimiser_step(lambda **given: paddle.optimizer.Adam(50.0, **given), True),
    "AdamW": optimiser_step(
        lambda **given: paddle.optimizer.AdamW(50.0, weight_decay=0.0, **given)
    ),
}


@pytest.fixture(scope="module")
def trained():
    return loaded(max_out_len=3)


@pytest.mark.filterwarnings("ignore:Skip loading", "ignore:.*keep their values")
@pytest.mark.parametrize("write", WRITES)
def test_one_element_is_noticed(trained, write):
    model = copy.deepcopy(trained)
    _, before = decode(model)
    WRITES[write](model, model.state_dict()[NAME])
    assert np.abs(decode(model)[1] - before).max() > 0.1
    assert_equals_plain_paddle(model)


def test_beneath_a_parent_that_is_a_graph(trained):
    model, sources = copy.deepcopy(trained), paddle.to_tensor(tiny.SOURCES)
    parent = paddle.jit.to_static(nn.Sequential(model), full_graph=True)
    parent.eval()
    before = parent(sources)[1].numpy()
    WRITES["SGD"](model, model.state_dict()[NAME])
    after = parent(sources)[1].numpy()
    assert np.abs(after - before).max() > 0.1
    np.testing.assert_allclose(after, decode(model)[1], atol=1e-4)
    assert_equals_plain_paddle(model)


def test_write_while_the_copies_are_being_made(trained, monkeypatch):
    model, pack = copy.deepcopy(trained), _weights.pack

    def interrupted(*arguments):
        yield from pack(*arguments)
        WRITES["set_value"](model, model.state_dict()[NAME])

    with monkeypatch.context() as patch:
        patch.setattr(_weights, "pack", interrupted)
        decode(model)
    assert_equals_plain_paddle(model)


def test_writes_to_another_model_pack_nothing(trained, monkeypatch):
    model, other = copy.deepcopy(trained), copy.deepcopy(trained)
    expected, _ = decode(model)
    monkeypatch.delattr(_weights, "pack")
    for write in ("set_value", "SGD"):
        WRITES[write](other, other.state_dict()[NAME])
    assert decode(model)[0] == expected


@pytest.mark.skipif(paddle.get_device() != "cpu", reason="NumPy shares only the CPU's memory")
def test_refresh_after_a_write_that_paddle_does_not_see(trained):
    model = copy.deepcopy(trained)
    weight = model.state_dict()[NAME]
    shared = np.array(weight.numpy())
    weight.get_tensor().set(shared, paddle.CPUPlace(), True)
    _, before = decode(model)
    shared[0, 1] = 50
    model.refresh()
    assert np.abs(decode(model)[1] - before).max() > 0.1
    assert_equals_plain_paddle(model)
