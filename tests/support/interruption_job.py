"""The cases of test_interruption.py. The arguments are the models' folder and the cases' names."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.support import graphs, stacks
from tests.support.batches import state, wait_until

ROOT = Path(sys.argv[1])
T5, LLAMA = (pf.load(ROOT / name, threads=2) for name in ("t5", "llama"))
LONG = np.arange(30000)[None] % 30 + 2
# This search would take many minutes, so a case that waits for it runs into the time limit.
ENDLESS = {"num_beams": 8, "max_new_tokens": 30000, "eos_token_id": []}
ROWS = [[5, 1]] * 16


def during_an_op(action):
    """Calls `action` once, from a signal handler that has run twice inside the same op.

    Handlers run every 50 ms, so the op must last several times as long on the fastest processor.
    """
    frames = [None]

    def handler(_, frame):
        if frame is frames[-1] and frame.f_code.co_name in ("run_op", "run_graph"):
            signal.setitimer(signal.ITIMER_REAL, 0)
            action()
        frames.append(frame)

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)


def assert_acted():
    assert signal.getitimer(signal.ITIMER_REAL)[1] == 0, "the op ended before the action was due"


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def assert_interrupted(call, *arguments, **options):
    during_an_op(ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        call(*arguments, **options)


def assert_handlers_error_ends(kind, call, *arguments, **options):
    """An error of a type that the core raises too must not be taken for the core's."""
    error = kind("from a handler")
    during_an_op(Mock(side_effect=error))
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    assert caught.value is error


def models():
    before = T5.generate(ROWS, max_new_tokens=9)
    assert_interrupted(T5.generate, ROWS, **ENDLESS)
    assert_interrupted(T5.generate, LONG)
    assert_interrupted(T5.score, [[5, 1]], LONG.tolist())
    assert_handlers_error_ends(MemoryError, T5.generate, ROWS, **ENDLESS)
    assert_handlers_error_ends(MemoryError, T5.generate, ROWS * 5, **ENDLESS)  # They run in turn.
    assert_handlers_error_ends(MemoryError, T5.generate, LONG)
    assert_interrupted(list, LLAMA.stream(LONG, max_new_tokens=2))
    assert T5.generate(ROWS, max_new_tokens=9) == before


def conversation():
    chat, undisturbed = LLAMA.conversation(), LLAMA.conversation()
    for each in (chat, undisturbed):
        each.generate("the house", max_new_tokens=3)
    assert_interrupted(chat.generate, "is", max_new_tokens=30000, min_new_tokens=30000)
    assert chat.generate("old", max_new_tokens=5) == undisturbed.generate("old", max_new_tokens=5)


def own_loop():
    """The slot that an interrupted pass had begun to overwrite counts as empty."""
    LLAMA.setup_caches(1)
    LLAMA([[5, 6]], input_pos=[0, 1])
    expected = LLAMA([[8]], input_pos=[3]).numpy()
    for assert_ended in (assert_interrupted, partial(assert_handlers_error_ends, ValueError)):
        LLAMA([[7]], input_pos=[2])
        assert_ended(LLAMA, LONG, input_pos=np.arange(2, 30002))
        np.testing.assert_array_equal(LLAMA([[8]], input_pos=[3]), expected)

    during_an_op(LLAMA.reset_caches)
    LLAMA(LONG[:, :14000], input_pos=np.arange(14000))
    assert_acted()
    LLAMA([[5, 6]], input_pos=[0, 1])
    np.testing.assert_array_equal(LLAMA([[8]], input_pos=[3]), expected)


def swap():
    plain = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(24, 3, 37), 2)
    plain.eval()
    fused, short = pf.accelerate(plain), paddle.randn([2, 5, 24])
    assert_interrupted(fused, paddle.randn([1, 30000, 24]))
    assert_handlers_error_ends(ValueError, fused, paddle.randn([1, 30000, 24]))
    stacks.assert_close(fused(short), plain(short))

    # These matrices are so large that freeing one unmaps it.
    plain = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(256, 4, 40000), 2)
    plain.eval()
    fused, source = pf.accelerate(plain), paddle.randn([1, 1500, 256])
    expected = fused(source)
    during_an_op(lambda: fused.to(dtype="float16"))
    np.testing.assert_array_equal(fused(source), expected)
    assert_acted()


def exports():
    pf.export(LLAMA, ROOT / "export", max_new_tokens=30000, eos_token_id=[])
    loaded = paddle.jit.load(str(ROOT / "export" / "model"))
    predictor = graphs.predictor_of(ROOT / "export" / "model", optimise=True)
    none, many = ([paddle.ones([rows, 2], "int64")] * 2 for rows in (0, 64))
    assert_interrupted(predictor, *many)
    assert len(predictor(*none)[0]) == 0
    loaded(*none)
    threading.Timer(1, ctrl_c).start()  # No Python handler runs while this graph does.
    with pytest.raises(KeyboardInterrupt):
        loaded(*many)
    assert loaded(*none)[0].shape[0] == 0


def handlers():
    """A handler that returns lets the call finish, even if it uses the model; any other ends it."""
    source, found = LONG[:, :14000], []
    expected = T5.generate(source, max_new_tokens=3), T5.generate(ROWS, max_new_tokens=3)
    signal.signal(signal.SIGINT, lambda *_: found.append(T5.generate(ROWS, max_new_tokens=3)))
    during_an_op(ctrl_c)
    assert (T5.generate(source, max_new_tokens=3), *found) == expected
    signal.signal(signal.SIGINT, signal.default_int_handler)

    during_an_op(lambda: sys.exit("from a handler"))
    with pytest.raises(SystemExit, match="from a handler"):
        T5.generate(ROWS, **ENDLESS)

    during_an_op(lambda: assert_interrupted(T5.generate, LONG) or ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        T5.generate(LONG)


def fork():
    """A child that a handler forks may lose the call, but never gets a wrong result."""
    source, children = LONG[:, :14000], []
    expected = T5.generate(source, max_new_tokens=3)
    during_an_op(lambda: children.append(os.fork()))
    try:
        assert T5.generate(source, max_new_tokens=3) == expected
    except InterruptedError:
        assert children == [0] and T5.generate(source, max_new_tokens=3) == expected
    if children == [0]:
        os._exit(0)
    assert os.waitpid(children[0], 0)[1] == 0


def other_threads():
    expected, done = T5.generate(LONG[:, :2000], max_new_tokens=3), threading.Event()

    def work():
        while not done.is_set():
            assert T5.generate(LONG[:, :2000], max_new_tokens=3) == expected

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work)
        assert_interrupted(T5.generate, ROWS, **ENDLESS)
        done.set()
        other.result()


def sleeping_caller():
    """The main thread waits while the model's own thread drives the batch."""
    expected, future = T5.generate(ROWS, max_new_tokens=3), T5.submit(ROWS, **ENDLESS)
    wait_until(lambda: state(T5)["rows"] > 0)
    assert_interrupted(T5.generate, ROWS, **ENDLESS)
    assert T5.generate(ROWS, max_new_tokens=3) == expected
    assert state(T5)["rows"] == len(ROWS)

    stream = LLAMA.stream([[5]], max_new_tokens=9)
    if (child := os.fork()) == 0:
        assert isinstance(future.exception(), InterruptedError)
        with pytest.raises(InterruptedError, match="before this process was forked"):
            next(stream)
        os._exit(T5.submit(ROWS, max_new_tokens=3).result() != expected)
    assert os.waitpid(child, 0)[1] == 0
    assert future.cancel() and len(list(stream)) > 0


def daemon_threads():
    """The process ends with these, a submitted request and a stream all unfinished."""
    globals()["left"] = T5.submit(ROWS, **ENDLESS), LLAMA.stream(LONG)
    for _ in range(2):
        threading.Thread(target=T5.generate, args=[ROWS], kwargs=ENDLESS, daemon=True).start()
    time.sleep(0.5)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    for case in sys.argv[2:]:
        globals()[case]()
