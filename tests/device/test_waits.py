"""The host waits for the device before it reads a result, and never within a step."""

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.device.sentences import GREEDY, ROWS, SOURCES
from tests.support import decoder_steps as steps
from tests.support.devices import on
from tests.support.ft_reference import T5
from tests.support.paddlenlp_models import faster_decoder
from tests.support.stacks import randomise


@pytest.mark.parametrize("half_weights", [False, True])
@pytest.mark.parametrize("lengths_on_the_cpu", [False, True])
def test_steps_after_the_first(emulator, half_weights, lengths_on_the_cpu):
    decoder, (x, memory, lengths) = steps.make_decoder(), steps.make_inputs()
    fast = pf.InferTransformerDecoder(decoder, steps.H, steps.SIZE, None, half_weights, True)
    lengths = lengths.cpu() if lengths_on_the_cpu else lengths
    caches, outputs, waits = steps.make_caches([2], True, "float32"), [], []
    for step, token in enumerate(x.split(steps.STEPS, 1)):
        before = emulator.emulatedWaits()
        outputs.append(fast(token, memory, lengths, *caches, step, steps.D, False)[0])
        waits.append(emulator.emulatedWaits() - before)
    assert waits[0] > 0 and waits[1:] == [0] * (steps.STEPS - 1)
    found = np.concatenate([output.numpy() for output in outputs], 1)
    np.testing.assert_allclose(found, steps.plain_outputs(decoder, x, memory), atol=2e-2)


def test_packed_copies_add_no_wait_to_a_later_step_of_the_swap(emulator):
    decoder, (x, memory, _) = steps.make_decoder(), steps.make_inputs()
    waits = []
    for fast in (pf.accelerate(decoder), pf.accelerate(decoder, "float16")):
        with paddle.no_grad():
            token = x[:, :1].contiguous()
            _, cache = fast(token, memory, cache=fast.gen_cache(memory))
            before = emulator.emulatedWaits()
            fast(token, memory, cache=cache)
        waits.append(emulator.emulatedWaits() - before)
    assert waits[0] == waits[1]


def test_a_write_between_steps_is_noticed():
    decoder, (x, memory, lengths) = steps.make_decoder(), steps.make_inputs()
    results = []
    for half_weights in (True, False):
        randomise(decoder, 0)
        fast = pf.InferTransformerDecoder(decoder, steps.H, steps.SIZE, None, half_weights, True)
        caches = steps.make_caches([2], True, "float32")
        for step in (0, 1):
            output = fast(x[:, :1], memory, lengths, *caches, step, steps.D, False)[0]
            randomise(decoder, 1)
        results.append(output.numpy())
    np.testing.assert_allclose(*results, atol=2e-2)


def watch_reads(emulator, monkeypatch):
    """A list that gets the work still queued at each read of a device's tensor.

    On the plug-in `numpy` waits, but on a GPU it does not for every stream and device.
    """
    backlogs, numpy = [], paddle.Tensor.numpy

    def watched(tensor, *rest):
        if not tensor.place.is_cpu_place():
            backlogs.append(emulator.emulatedBacklog())
        return numpy(tensor, *rest)

    paddle.device.synchronize()
    monkeypatch.setattr(paddle.Tensor, "numpy", watched)
    return backlogs


def test_results_are_complete_when_they_are_read(emulator, tiny_folder, second, monkeypatch):
    model, layer = pf.load(tiny_folder, device=second), faster_decoder(max_out_len=2)
    t5 = T5().whole()
    backlogs = watch_reads(emulator, monkeypatch)
    model.generate(ROWS[:1], max_new_tokens=2, output_attentions=True)
    list(model.stream(ROWS[:1], max_new_tokens=2))
    model.score(ROWS[:1], GREEDY[:1])
    layer(on(None, SOURCES))
    t5({"input_ids": [[5, 1]], "seq_len": [2]}, None, 1, 2, 0, 0)
    model.generate(on(None, ROWS[:1]).astype("int32"), max_new_tokens=1)
    assert set(backlogs) == {0}


def pending(values):
    """A tensor that the device has yet to fill."""
    return on(None, values).astype("int32")


@pytest.mark.parametrize("argument", ["rows", "mask rows", "option", "FasterTransformer's"])
def test_arguments_are_complete_when_they_are_read(emulator, tiny_folder, monkeypatch, argument):
    model, t5, ids = pf.load(tiny_folder), T5().whole(), np.array(ROWS[:1])
    source = {"input_ids": [[5, 1]], "seq_len": [2]}
    calls = {
        "rows": lambda: model.generate([pending(ROWS[0])], max_new_tokens=1),
        "mask rows": lambda: model.generate(ids, [pending(np.sign(ids[0]))], max_new_tokens=1),
        "option": lambda: model.generate(ids, max_new_tokens=pending(1)),
        "FasterTransformer's": lambda: t5(source, None, 1, 2, 0, 0, min_length=pending([1])),
    }
    backlogs = watch_reads(emulator, monkeypatch)
    calls[argument]()
    assert set(backlogs) == {0}
