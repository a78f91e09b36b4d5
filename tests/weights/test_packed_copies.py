"""The op's copies of the weights follow every write, however few elements it changes."""

import copy
import ctypes
from unittest.mock import Mock

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from paddle_fast.base._devices import place_of
from paddle_fast.engine._calls import fingerprint
from paddle_fast.layers import _fused_layer
from paddle_fast.weights import _layer_weights, _structure, _writes
from tests.support import tiny
from tests.support.devices import ON_PLUGIN
from tests.support.ft_inputs import tokens
from tests.support.ft_reference import T5
from tests.support.graphs import static_mode
from tests.support.paddlenlp_models import assert_equals_plain_paddle, decode, faster_decoder

NAME = "transformer.decoder.layers.1.cross_attn.out_proj.weight"


IN_PLACE = pytest.mark.skipif(ON_PLUGIN, reason="the plug-in lacks this op")


def edited(weight):
    """One element differs, and it lies between those that are sampled."""
    values = np.array(weight.numpy())
    values[0, 9] = 50
    return values


def optimiser_step(kind, grouped=False, **settings):
    def step(model, weight):
        gradient = paddle.to_tensor(np.sign(weight.numpy() - edited(weight)))
        (weight * gradient).sum().backward()
        kind(50.0, parameters=[{"params": [weight]}] if grouped else [weight], **settings).step()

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
    "initializer of an element": lambda model, w: nn.initializer.Constant(50.0)(
        w.detach()[0, 9:10]
    ),
    "storage": lambda model, w: w.get_tensor().set(edited(w), place_of(w)),
    "an element": paddle.no_grad()(lambda model, w: w.__setitem__((0, 9), 50.0)),
    "through detach": lambda model, w: w.detach().add_(paddle.to_tensor(edited(w)) - w.detach()),
    "SGD": optimiser_step(paddle.optimizer.SGD),
    "Adam in groups": optimiser_step(paddle.optimizer.Adam, grouped=True),
    "AdamW": optimiser_step(paddle.optimizer.AdamW, weight_decay=0.0),
}
if paddle.__version__ >= "3":
    WRITES["out="] = paddle.no_grad()(
        lambda model, w: paddle.add(paddle.to_tensor(edited(w)), paddle.zeros_like(w), out=w)
    )
    WRITES["out= of a method"] = paddle.no_grad()(
        lambda model, w: paddle.to_tensor(edited(w)).clip(-99, 99, out=w)
    )
    WRITES["out= in linalg"] = paddle.no_grad()(
        lambda model, w: paddle.linalg.matmul(
            paddle.to_tensor(edited(w)), paddle.eye(w.shape[1]), out=w
        )
    )
if paddle.__version__ >= "3" and not ON_PLUGIN:
    WRITES["set_"] = paddle.no_grad()(
        lambda model, w: paddle.zeros([1]).set_(w).__setitem__((0, 9), 50.0)
    )


@pytest.fixture(scope="module")
def trained():
    return faster_decoder(max_out_len=3)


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
    model, pack = copy.deepcopy(trained), _layer_weights.pack

    def interrupted(*arguments):
        yield from pack(*arguments)
        WRITES["set_value"](model, model.state_dict()[NAME])

    with monkeypatch.context() as patch:
        patch.setattr(_layer_weights, "pack", interrupted)
        decode(model)
    assert_equals_plain_paddle(model)


def test_writes_to_another_model_pack_nothing(trained, monkeypatch):
    model, other = copy.deepcopy(trained), copy.deepcopy(trained)
    expected, _ = decode(model)
    monkeypatch.delattr(_layer_weights, "pack")
    for write in ("set_value", "SGD"):
        WRITES[write](other, other.state_dict()[NAME])
    assert decode(model)[0] == expected


def storage_of(tensor):
    other = paddle.zeros([1])
    other.get_tensor()._share_data_with(tensor.get_tensor())
    return other


def buffer_of(tensor):
    other = paddle.zeros_like(tensor)
    tensor._share_buffer_to(other)
    return other


def array_beneath(tensor):
    array = np.array(tensor.numpy())
    tensor.get_tensor().set(array, paddle.CPUPlace(), True)
    return array


def array_at_the_address(tensor):
    pointer = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, tensor.shape)


ON_CPU = pytest.mark.skipif(paddle.get_device() != "cpu", reason="NumPy shares the CPU's memory")
PADDLE_3 = pytest.mark.skipif(paddle.version.major == "2", reason="Paddle 2 has no such thing")
ALIASES = [
    storage_of,
    buffer_of,
    pytest.param(lambda w: w._slice(0, 2), id="_slice"),
    pytest.param(lambda w: paddle.from_dlpack(w.detach()), id="DLPack", marks=PADDLE_3),
    pytest.param(lambda w: np.from_dlpack(w.detach()), id="NumPy", marks=[PADDLE_3, ON_CPU]),
    pytest.param(array_beneath, marks=ON_CPU),
    pytest.param(array_at_the_address, marks=ON_CPU),
]


@IN_PLACE
@pytest.mark.parametrize("alias_of", ALIASES)
def test_write_through_what_shares_the_memory(alias_of):
    model = faster_decoder(max_out_len=3)
    weight = model.state_dict()[NAME]
    with paddle.no_grad():
        alias = alias_of(weight)
        _, before = decode(model)
        kept, alias[0, 9] = weight.numpy()[0, 9].item(), 50.0
        del alias
        assert np.abs(decode(model)[1] - before).max() > 0.1
        assert_equals_plain_paddle(model)
        alias_of(weight)[0, 9] = kept  # No call sees this one alive.
    np.testing.assert_array_equal(decode(model)[1], before)


class Writer(nn.Layer):
    """Sets one element of the model, before or after calling it."""

    def __init__(self, model, calls=None):
        super().__init__()
        self.model, self.calls = model, calls
        self.eval()

    def forward(self, values, sources):
        result = self.model(sources)[1] if self.calls == "first" else values + 1
        paddle.assign(values, self.model.transformer.decoder.layers[1].cross_attn.out_proj.weight)
        return self.model(sources)[1] if self.calls == "last" else result


def run_writer(model, calls):
    arguments = map(paddle.to_tensor, (edited(model.state_dict()[NAME]), tiny.SOURCES))
    paddle.jit.to_static(Writer(model, calls), full_graph=True)(*arguments)


def write_an_input(model):
    def write(new, old):
        return paddle.assign(new, old) + 1

    weight = model.state_dict()[NAME]
    paddle.jit.to_static(write, full_graph=True)(paddle.to_tensor(edited(weight)), weight)


@IN_PLACE
@pytest.mark.parametrize(
    "write", [lambda m: run_writer(m, None), lambda m: run_writer(m, "first"), write_an_input]
)
def test_write_by_a_graph(trained, write):
    model = copy.deepcopy(trained)
    _, before = decode(model)
    with paddle.no_grad():
        write(model)
    assert np.abs(decode(model)[1] - before).max() > 0.1
    assert_equals_plain_paddle(model)


@IN_PLACE
def test_write_by_a_loaded_graph(trained, tmp_path):
    class Setter(nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight = self.create_parameter([64, 64])

        def forward(self, values):
            return paddle.assign(values, self.weight) + 1

    model, path = copy.deepcopy(trained), str(tmp_path / "setter")
    paddle.jit.save(Setter(), path, [paddle.static.InputSpec([64, 64])])
    setter, attention = paddle.jit.load(path), model.transformer.decoder.layers[1].cross_attn
    (weight,) = setter.parameters()
    weight.set_value(attention.out_proj.weight)
    attention.out_proj.weight = weight
    _, before = decode(model)
    setter(paddle.to_tensor(edited(weight)))
    assert np.abs(decode(model)[1] - before).max() > 0.1
    assert_equals_plain_paddle(model)


def test_graph_that_writes_before_its_own_call_is_refused(trained):
    with pytest.raises(ValueError, match=f"the graph writes {NAME} before the op"):
        run_writer(copy.deepcopy(trained), "last")


@pytest.mark.parametrize("saved", [False, True])
def test_write_by_an_executor(trained, tmp_path, saved):
    eager, place = copy.deepcopy(trained), paddle.framework._current_expected_place()
    WRITES["set_value"](eager, weight := eager.state_dict()[NAME])
    feed, static = {"source": tiny.SOURCES}, paddle.static
    with static_mode(), static.scope_guard(static.Scope()):
        main, startup, executor = static.Program(), static.Program(), static.Executor(place)
        with static.program_guard(main, startup):
            source = static.data("source", [None, None], "int64")
            model = pf.FasterDecoder(**tiny.ARGUMENTS, max_out_len=3)
            scores, own = model(source)[1], model.state_dict()[NAME]
            stored = own + 0
        executor.run(startup)
        model.export_params(tiny.CHECKPOINT, place)
        (values,) = executor.run(main, feed, [stored])
        with static.program_guard(writer := static.Program(), static.Program()):
            same = static.create_parameter(own.shape, "float32", name=own.name)
            written = paddle.assign(static.data("new", own.shape), same)
        executor.run(writer, {"new": weight.numpy()}, [written])
        if saved:
            path = str(tmp_path / "model")
            static.save_inference_model(path, [source], [scores], executor, program=main)
            main, _, (scores,) = static.load_inference_model(path, executor)
        (found,) = executor.run(main, feed, [scores])
    np.testing.assert_array_equal(values, trained.state_dict()[NAME].numpy())
    np.testing.assert_allclose(found, decode(eager)[1], atol=1e-4)
    assert_equals_plain_paddle(eager)


def test_only_exposed_parameters_are_read_whole(trained, monkeypatch, tmp_path):
    reference, model, read = T5(), copy.deepcopy(trained), []
    graph = paddle.jit.to_static(nn.Sequential(copy.deepcopy(trained)), full_graph=True)
    graph.eval()
    weights = reference.weight_class("decoder")
    weights.load_from_bin(reference.write_folder(tmp_path), "Megatron")
    weights.to_half()
    t5 = pf.FTT5(reference.encoder(), reference.decoding(weights.w))

    def call_each():
        decode(model)
        graph(paddle.to_tensor(tiny.SOURCES))
        t5(tokens([[5, 1]]), None, 1, 2, 0, 0)

    def counted(tensors, whole):
        read.extend(tensor.name for tensor in tensors if whole)
        return fingerprint(tensors, whole)

    call_each(), call_each()
    monkeypatch.setattr(_writes, "fingerprint", counted)
    monkeypatch.delattr(_layer_weights, "pack")
    alias = storage_of(weight := model.state_dict()[NAME])
    call_each()
    del alias
    call_each(), call_each()
    assert read == [weight.name] * 2


def test_refresh_packs_again(trained, monkeypatch):
    model = copy.deepcopy(trained)
    expected, _ = decode(model)
    monkeypatch.setattr(_layer_weights, "pack", Mock(wraps=_layer_weights.pack))
    model.refresh()
    assert decode(model)[0] == expected
    _layer_weights.pack.assert_called_once()


@pytest.mark.skipif(paddle.__version__ < "3", reason="its Embedding with a pad cannot be lazy")
def test_parameters_that_are_initialised_late():
    with paddle.LazyGuard():
        model = pf.FasterDecoder(**tiny.ARGUMENTS, max_out_len=3)
    for parameter in model.parameters():
        parameter.initialize()
    model.load(str(tiny.CHECKPOINT))
    model.eval()
    assert_equals_plain_paddle(model)


def test_a_call_compares_the_structure_once_where_there_are_gpus(trained, monkeypatch):
    model, matches = copy.deepcopy(trained), _structure.Structure.matches
    expected, _ = decode(model)
    compared = []

    def counted(structure, root):
        compared.append(root)
        return matches(structure, root)

    monkeypatch.setattr(_fused_layer, "has_gpus", lambda: True)
    monkeypatch.setattr(_structure.Structure, "matches", counted)
    assert decode(model)[0] == expected
    assert compared == [model]
