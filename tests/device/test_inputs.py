"""Inputs that are not on the weights' device."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_fast as pf
from tests.device.sentences import BEAM, GREEDY, SOURCES, best
from tests.support import decoder_steps as steps
from tests.support import stacks
from tests.support.devices import device_of, on
from tests.support.ft_reference import T5
from tests.support.graphs import predictor_of
from tests.support.paddlenlp_models import (
    OwnEncoder,
    faster_decoder,
    faster_transformer,
    generator,
    trained,
)


class Sentences(paddle.io.Dataset):
    def __len__(self):
        return len(SOURCES)

    def __getitem__(self, index):
        return SOURCES[index]


@pytest.mark.parametrize(("beams", "expected", "workers"), [(1, GREEDY, 1), (4, BEAM, 0)])
def test_float16_decoder_fed_by_a_data_loader(beams, expected, workers):
    # On a GPU the default gives pinned batches; the plug-in has no such memory.
    places = None if paddle.is_compiled_with_cuda() else "cpu"
    loader = paddle.io.DataLoader(Sentences(), places=places, batch_size=2, num_workers=workers)
    model, found = faster_decoder(beam_size=beams, use_fp16_decoder=True), []
    for batch in loader:
        ids, scores = model(batch)
        assert device_of(batch) == "cpu"
        assert device_of(ids) == device_of(scores) == paddle.get_device()
        found += best(ids.numpy())
    assert found == expected


@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (lambda: faster_transformer(beam_size=1, use_fp16_decoding=True), (1, 2, 0)),
        (lambda: generator(beam_size=1, output_time_major=False), (0, 2, 1)),
        (lambda: trained(pf.InferTransformerModel, beam_size=1), (0, 2, 1)),
    ],
    ids=["FasterTransformer", "TransformerGenerator", "InferTransformerModel"],
)
def test_whole_models(make, axes):
    assert best(make()(on("pinned", SOURCES)).numpy().transpose(axes)) == GREEDY


def test_decoding_after_an_encoder_on_the_cpu():
    model = OwnEncoder(beam_size=1)
    model.decoding.register_forward_pre_hook(lambda _, given: (given[0].cpu(), given[1].cpu()))
    assert best(model(on(None, SOURCES)).numpy().transpose(1, 2, 0)) == GREEDY


def test_sampling_draws_the_same_from_either_place():
    model, drawn = faster_transformer(decoding_strategy="topk_sampling", max_out_len=4), []
    for device in ("cpu", None):
        paddle.seed(0)
        drawn.append(model(on(device, SOURCES)).tolist())
    assert drawn[0] == drawn[1]


def test_inputs_on_another_gpu(second):
    assert best(faster_decoder()(on(second, SOURCES))[0].numpy()) == GREEDY


def test_weights_on_the_cpu_and_inputs_on_a_gpu(second):
    model = faster_decoder()
    model.to("cpu")
    for device in (None, second):
        ids, _ = model(on(device, SOURCES))
        assert (device_of(ids), best(ids.numpy())) == ("cpu", GREEDY)


@pytest.mark.parametrize("batch_major", [False, True])
def test_float16_steps(batch_major):
    decoder, inputs = steps.make_decoder(), steps.make_inputs()
    fast = pf.InferTransformerDecoder(decoder, steps.H, steps.SIZE, None, True, batch_major)
    found, _ = steps.run_steps(fast, *(on("pinned", t.numpy()) for t in inputs), batch_major)
    np.testing.assert_allclose(found, steps.plain_outputs(decoder, *inputs[:2]), atol=2e-2)


def test_a_cache_elsewhere_is_refused_since_its_copy_would_be_written():
    decoder, (x, memory, lengths) = steps.make_decoder(), steps.make_inputs()
    fast = pf.InferTransformerDecoder(decoder, steps.H, steps.SIZE)
    keys, values, seen = steps.make_caches([2], False, "float32")
    with pytest.raises(ValueError, match=r"a cache, .* is on Place\(cpu\) and the first weight on"):
        fast(x[:, :1], memory, lengths, keys, values, seen.cpu(), 0, steps.D, False)
    # These two come back as new tensors.
    found = fast(x[:, :1], memory, lengths, keys.cpu(), values.cpu(), seen, 0, steps.D, False)[0]
    np.testing.assert_allclose(found, steps.plain_outputs(decoder, x, memory)[:, :1], atol=2e-5)


@pytest.mark.filterwarnings("error:.*runs Paddle's own layers")
@pytest.mark.parametrize("gradients", [False, True])
def test_swap(gradients):
    rng, plain = np.random.default_rng(0), stacks.decoder()
    fast, given = pf.accelerate(plain), [stacks.normal(rng, 2, 3, 24) for _ in range(2)]
    given.append(stacks.causal(3))
    x, memory, mask = (on("pinned", tensor.numpy()) for tensor in given)
    expected = plain(*given), plain(*given, None, plain.gen_cache(given[1]))
    with paddle.set_grad_enabled(gradients):
        found = fast(x, memory, mask), fast(x, memory, mask, None, fast.gen_cache(memory))
    stacks.assert_close(found, expected)


def test_fastertransformers_t5():
    t5, ids = T5().whole(), np.array([[5, 9, 1], [7, 1, 0]])
    found, expected = (
        t5({"input_ids": on(device, ids), "seq_len": on(device, [3, 2])}, None, 2, 3, 0, 0)
        for device in ("pinned", None)
    )
    stacks.assert_close(found, expected, 0)


class FromTheCpu(paddle.nn.Layer):
    """Paddle moves a graph's feeds, but not what an op has left on the CPU."""

    def __init__(self):
        super().__init__()
        self.model = faster_decoder()

    def forward(self, ids):
        return self.model(paddle.tensor.creation._memcpy(ids, paddle.CPUPlace()))[0]


def test_graphs(tmp_path):
    model = FromTheCpu()
    paddle.jit.save(model, str(tmp_path / "model"), [InputSpec([None, None], "int64")])
    for run in (
        paddle.jit.to_static(model, full_graph=True),
        paddle.jit.load(str(tmp_path / "model")),
        predictor_of(tmp_path / "model", True),
    ):
        (ids,) = paddle.utils.flatten(run(on("pinned", SOURCES)))
        assert best(np.array(ids)) == GREEDY
