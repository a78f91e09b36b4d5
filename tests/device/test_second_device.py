"""A device, or a stream, that is not Paddle's default one."""

import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from paddle_fast.base._devices import as_current, find_place
from paddle_fast.engine._calls import fingerprint, fusion_link
from tests.device.sentences import BEAM, GREEDY, ROWS, SOURCES, best
from tests.support import stacks
from tests.support.devices import device_of, on
from tests.support.graphs import predictor_for, run_predictor
from tests.support.own_models import OwnModel, memory_of
from tests.support.paddlenlp_models import faster_decoder, generator


def test_load(tiny_folder, second):
    first, model = paddle.get_device(), pf.load(tiny_folder, device=second)
    assert {device_of(weight) for weight in model._loaded.weights} == {second}
    assert best(model.generate(ROWS).sequences) == BEAM
    assert [token.id for token in model.stream(ROWS[:1])] == GREEDY[0]
    copy = pickle.loads(pickle.dumps(model))
    assert device_of(copy._loaded.weights[0]) == second
    expected = pf.load(tiny_folder, device="cpu").score(ROWS[:1], GREEDY[:1])
    np.testing.assert_allclose(copy.score(ROWS[:1], GREEDY[:1]), expected, atol=2e-2)
    assert paddle.get_device() == first


@pytest.mark.parametrize("op", [lambda w: fingerprint(w, False)[0], lambda w: fusion_link(w, 4)])
def test_an_op_leaves_the_current_device_as_it_was(second, emulator, op):
    weights, current = [on(second, [1.0, 2.0])], ctypes.c_int(-1)
    emulator.cudaSetDevice(0)
    result = op(weights)
    emulator.cudaGetDevice(ctypes.byref(current))
    assert (current.value, device_of(result)) == (0, second)


def test_a_device_that_is_not_there(tiny_folder):
    name = paddle.get_device().replace(":0", ":99")
    with pytest.raises(ValueError, match=rf"device is '{name}', but Paddle sees \d GPU"):
        pf.load(tiny_folder, device=name)


@pytest.mark.parametrize("source", ["cpu", None])
def test_layers_that_are_moved_after_a_call(second, source):
    first, decoder, other = paddle.get_device(), faster_decoder(), generator(beam_size=1)
    decoder(on(None, SOURCES[:1]))
    for layer in (decoder, other):
        layer.to(second)
    ids, _ = decoder(on(source, SOURCES))
    assert (device_of(ids), best(ids.numpy())) == (second, GREEDY)
    assert device_of(other(on(source, SOURCES[:1]))) == second
    assert paddle.get_device() == first


@pytest.mark.filterwarnings("error:.*runs Paddle's own layers")
def test_swap_with_its_gradients(second):
    with as_current(find_place(second)):
        rng, plain, results = np.random.default_rng(0), stacks.decoder(), []
        x, memory = stacks.normal(rng, 2, 1, 24), stacks.normal(rng, 2, 3, 24)
        x.stop_gradient = False
        for decoder in (pf.accelerate(plain), plain):
            output, caches = decoder(x, memory, None, None, decoder.gen_cache(memory))
            output.square().sum().backward()
            results.append([output, caches, x.grad.numpy()])
            x.clear_gradient()
        assert device_of(results[0][0]) == second
        stacks.assert_close(*results)


def test_a_generator_that_is_moved(second):
    model, memory = OwnModel(scale=3.0, positions="sinusoid"), memory_of([3, 2])
    search, (expected, _) = model.generator(max_new_tokens=3), model.expected(memory, [3, 2], 3)
    model.decoder.to(second)
    with pytest.raises(ValueError, match=f"positions is on .*:0; .* the decoder's, {second}"):
        search.generate(memory)
    model.to(second)
    assert [row[0] for row in search.generate(memory, [3, 2]).sequences] == expected
    assert device_of(search(memory, on("cpu", [3, 2]))[0]) == second


def test_export(tiny_folder, tmp_path, second):
    pf.export(pf.load(tiny_folder, device=second), tmp_path / "out", num_beams=1)
    inputs = on("cpu", SOURCES), on("cpu", (SOURCES != 0).astype("int64"))
    predictor = predictor_for(tmp_path / "out/model", True, second)
    assert best(run_predictor(predictor, *inputs)[0]) == GREEDY
    with as_current(find_place(second)):
        ids, *_ = paddle.jit.load(str(tmp_path / "out/model"))(*inputs)
        assert (device_of(ids), best(ids.numpy())) == (second, GREEDY)


def test_threads_on_both_devices(tiny_folder, second):
    models = [pf.load(tiny_folder, device=device) for device in (None, second)]
    with ThreadPoolExecutor(4) as pool:
        made = pool.map(lambda model: model.generate(ROWS[:1], num_beams=1), models * 2)
    assert [best(one.sequences) for one in made] == [GREEDY[:1]] * 4


def test_many_threads_launch_while_kernels_run(tiny_folder, second):
    models = [pf.load(tiny_folder, device=device) for device in (None, second)] * 100
    with ThreadPoolExecutor(8) as pool:
        made = pool.map(lambda m: m.generate(ROWS[:1], num_beams=1, max_new_tokens=2), models)
    assert [one.sequences for one in made] == [[[GREEDY[0][:2]]]] * 200


def test_threads_with_a_layer_on_each_device(second):
    first, layers = paddle.get_device(), [faster_decoder(), faster_decoder()]
    layers[1].to(second)
    ids = on("cpu", SOURCES[:1])
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda layer: layer(ids)[0], layers[::-1] * 2))
    assert [device_of(one) for one in made] == [second, first] * 2
    assert [best(one.numpy()) for one in made] == [GREEDY[:1]] * 4
    assert paddle.get_device() == first


def test_a_strided_input_on_a_device_that_is_not_current(second):
    ids = on(second, np.tile(SOURCES, 2))[:, : SOURCES.shape[1]]
    assert not ids.is_contiguous()
    assert best(faster_decoder()(ids)[0].numpy()) == GREEDY


def test_a_stream_of_the_callers():
    """The input is still being made on that stream when the op is called."""
    model, narrow = faster_decoder(), on(None, SOURCES.astype("int32"))
    paddle.device.synchronize()
    with paddle.device.stream_guard(paddle.device.Stream()):
        ids, _ = model(narrow.astype("int64"))
        paddle.device.current_stream().synchronize()
    assert best(ids.numpy()) == GREEDY
