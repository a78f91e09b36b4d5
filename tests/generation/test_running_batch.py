"""Concurrent calls share steps and prefixes, and submitted ones can be stopped."""

import asyncio
import concurrent.futures
import gc
import threading
import time
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

import paddle_fast as pf
from tests.support import byte_llama, text_folders, tiny
from tests.support.batches import state, wait_until
from tests.support.encoder_decoders import save_t5

# This search would take many minutes.
ENDLESS = {"num_beams": 8, "max_new_tokens": 30000, "eos_token_id": []}
SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_t5(root / "t5")
    byte_llama.save(root / "llama")
    return root


@pytest.fixture
def t5(folders):
    return pf.load(folders / "t5", device="cpu")


@pytest.fixture
def llama(folders):
    return pf.load(folders / "llama", device="cpu")


@pytest.fixture
def endless(t5):
    """A request that has begun, and runs until the test ends."""
    future = t5.submit([[5, 1]], **ENDLESS)
    wait_until(lambda: state(t5)["pages"] > 0)
    yield future
    future.cancel()


def user(text):
    return [{"role": "user", "content": text}]


def test_calls_of_every_kind_get_what_they_get_alone(llama):
    def converse():
        chat = llama.conversation()
        return chat.generate("One", **SHORT), list(chat.stream("Two", **SHORT))

    calls = [
        lambda: llama.generate(["größe", "a"], max_new_tokens=20),
        lambda: llama.generate("größe", num_beams=3, num_return_sequences=2, **SHORT),
        lambda: llama.generate("b", do_sample=True, seed=4, num_return_sequences=3, **SHORT),
        lambda: list(llama.stream([user("Hi"), "c"], repetition_penalty=1.3, max_new_tokens=20)),
        lambda: llama.translate(["Yes. No."], prefix="", **SHORT),
        lambda: llama.submit("d", stop_strings="zz", **SHORT).result(),
        converse,
    ]
    alone = [call() for call in calls]
    with ThreadPoolExecutor(len(calls)) as pool:
        assert list(pool.map(lambda call: call(), calls * 6)) == alone * 6
    assert [state(llama)[key] for key in ("requests", "rows", "pages")] == [0, 0, 0]


def test_a_call_joins_a_request_that_runs(t5, folders, endless):
    expected = pf.load(folders / "t5", device="cpu").generate([[7, 8, 1], [9, 1]], **SHORT)
    assert t5.generate([[7, 8, 1], [9, 1]], **SHORT) == expected
    assert state(t5)["most_rows"] == 3


def test_a_future_gives_what_generate_gives(tiny_folder):
    model, options = pf.load(tiny_folder), {"num_return_sequences": 4, "output_attentions": True}
    futures = [model.submit([row], **options) for row in tiny.ROWS]
    assert [future.result().sequences[0] for future in futures] == tiny.HYPOTHESES
    expected = model.generate(tiny.ROWS[:1], **options).cross_attentions
    np.testing.assert_allclose(
        futures[0].result().cross_attentions[0][0], expected[0][0], atol=1e-5
    )
    assert model.submit([]).result().sequences == []


def test_cancelling_a_request_that_runs(t5, endless):
    assert endless.cancel()
    assert concurrent.futures.wait([endless], timeout=60).done == {endless}
    with pytest.raises(CancelledError):
        endless.result()
    wait_until(lambda: state(t5)["pages"] == state(t5)["requests"] == 0)
    wait_until(lambda: "paddle_fast" not in [thread.name for thread in threading.enumerate()])
    assert not (done := t5.submit([[5, 1]], **SHORT)).exception()
    assert not done.cancel()


def test_cancelling_in_the_middle_of_a_long_source(t5):
    """The encoder would take long for these."""
    future = t5.submit(np.full((500, 6000), 5))
    wait_until(lambda: state(t5)["sources"] > 0)
    assert t5.generate([[5, 1]], **SHORT).sequences
    assert future.cancel()
    wait_until(lambda: state(t5)["sources"] == 0)


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_timeout(t5, endless, seconds):
    with pytest.raises(TimeoutError, match="within its timeout"):
        t5.submit([[5, 1]], seconds, **ENDLESS).result()
    assert t5.submit([[5, 1]], timeout=1e30, **SHORT).result() == t5.generate([[5, 1]], **SHORT)
    assert not endless.done()


def test_asyncio_cancels_through_the_wrapper(t5):
    async def main():
        found = await asyncio.wrap_future(t5.submit([[5, 1]], **SHORT))
        future = t5.submit([[5, 1]], **ENDLESS)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(future), 0.02)
        await asyncio.sleep(0)
        return found, future.cancelled()

    assert asyncio.run(main()) == (t5.generate([[5, 1]], **SHORT), True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"timeout": -1}, ValueError, "timeout is -1"),
        ({"timeout": "1"}, TypeError, "timeout is '1'"),
        ({"timeout": np.array([1, 1])}, TypeError, "timeout is"),
        ({"inputs": [[5, 1], []]}, ValueError, "row 1 is empty"),
        ({"num_beam": 2}, TypeError, "num_beams"),
    ],
)
def test_bad_arguments_are_refused_at_once(t5, arguments, error, message):
    with pytest.raises(error, match=message):
        t5.submit(**{"inputs": [[5, 1]], **arguments})


def test_an_error_names_its_row_and_spares_the_others(t5, endless):
    bans = [[], [], [[token] for token in range(t5._loaded.profile.vocabulary)]]
    options = {"bad_words_ids": bans, "eos_token_id": [], "do_sample": True, **SHORT}
    failed = t5.submit([[5, 1]] * 3, num_return_sequences=2, **options)
    with pytest.raises(FloatingPointError, match=r"^row 2: "):
        failed.result()
    assert not endless.done()


def test_an_error_of_translate_names_its_text(tiny_folder):
    model = pf.load(tiny_folder)
    bans = list(range(model._loaded.profile.vocabulary))
    with pytest.raises(FloatingPointError, match=r"^texts\[1\]: "):
        model.translate(["", "w7"], raw=False, suppress_tokens=bans)


def test_one_request_too_many_is_refused(t5, endless, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_MAX_REQUESTS", "1")
    for call in (t5.submit, t5.generate, t5.stream):
        with pytest.raises(pf.BusyError, match="the limit is 1"):
            call([[5, 1]], **SHORT)
    endless.cancel()
    assert t5.generate([[5, 1]], **SHORT).sequences


def test_a_callback_may_fail_or_use_the_model(t5, endless):
    found, first = concurrent.futures.Future(), t5.submit([[5, 1]], 0.05, **ENDLESS)
    first.add_done_callback(lambda _: 1 / 0)
    first.add_done_callback(lambda _: found.set_result(t5.generate([[5, 1]], **SHORT)))
    assert found.result(60) == t5.submit([[5, 1]], **SHORT).result()


def test_futures_outlive_their_model_and_do_not_keep_it(folders):
    model = pf.load(folders / "t5", device="cpu")
    expected, loaded = model.generate([[5, 1]], **SHORT), weakref.ref(model._loaded)
    futures = [model.submit([[5, 1]], t, **o) for t, o in [(None, SHORT), (0.05, ENDLESS)]]
    del model
    assert futures[0].result() == expected
    assert isinstance(futures[1].exception(), TimeoutError)
    wait_until(lambda: gc.collect() is None or loaded() is None)


def test_another_thread_closes_a_stream_before_its_first_token(t5):
    stream = t5.stream(np.full((500, 6000), 5))
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(list, stream)
        wait_until(lambda: state(t5)["sources"] > 0)
        stream.close()
        assert read.result() == []
    assert state(t5)["sources"] == state(t5)["requests"] == 0


@pytest.mark.parametrize("closes", [False, True])
def test_a_turn_that_is_never_read_ends_with_its_stream(llama, closes):
    stream = (chat := llama.conversation()).stream("Hi")
    if closes:
        stream.close()
    else:
        del stream
    with pytest.raises(InterruptedError, match="cancelled"):
        chat._turn.read(0)
    assert chat.messages == []


def test_an_idle_model_takes_no_step(llama):
    stream = llama.stream("a", min_new_tokens=300, max_new_tokens=300)
    next(stream), llama.submit("b", **SHORT).result()
    runs = state(llama)["runs"]
    time.sleep(0.1)
    assert state(llama)["runs"] == runs


def test_a_system_prompt_is_read_once(llama, folders):
    system = [{"role": "system", "content": "Answer as briefly as you can. " * 10}]
    llama.generate(system + user("Why?"), **SHORT)
    before, second = state(llama)["prompt_tokens"], system + user("How?")
    assert llama.generate(second, **SHORT) == pf.load(folders / "llama", device="cpu").generate(
        second, **SHORT
    )
    assert state(llama)["prompt_tokens"] - before < 25 < 300 < before


def test_a_reply_has_no_default_limit(llama, tmp_path):
    """The model has 400 positions."""
    never_ends = {"eos_token_id": []}
    room = 400 - len(llama.encode(user("Hi")))
    assert llama.generate([user("Hi"), "Hi"], **never_ends).lengths == [[room], [256]]
    assert llama.generate(user("Hi"), max_new_tokens=None, **never_ends).lengths == [[room]]
    assert len(list(llama.stream(user("Hi"), **never_ends))) == room
    assert llama.conversation().generate("Hi", **never_ends).lengths == [[room]]
    text_folders.write(byte_llama.save(tmp_path), generation_config={"max_new_tokens": 9})
    assert pf.load(tmp_path).generate(user("Hi"), **never_ends).lengths == [[9]]
