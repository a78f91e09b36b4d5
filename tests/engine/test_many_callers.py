"""Many threads on one model, with requests that are cancelled and requests that are invalid."""

import collections
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import paddle_fast as pf
from benchmarks.common import megabytes_in_use
from tests.support import byte_llama
from tests.support.batches import state, wait_until
from tests.support.processes import in_a_new_process

THREADS = 32


def valid_requests(rng):
    def row():
        start = [5, 9, 7, 30] * rng.choice([0, 3, 9])
        return start + rng.choices(range(4, 60), k=rng.randint(1, 9))

    searches = [{"num_beams": 1}, {"num_beams": 3}, {"do_sample": True, "seed": 7, "num_beams": 1}]
    return [
        (
            [row() for _ in range(rng.choice([1, 1, 3]))],
            {"max_new_tokens": rng.randint(1, 16), **rng.choice(searches)},
        )
        for _ in range(150)
    ]


def many_callers(folder, count):
    """Counts the outcomes. Also returns the memory as it goes, and the idle model's CPU seconds."""
    model, requests = pf.load(folder, device="cpu"), valid_requests(random.Random(0))
    alone = pf.load(folder, device="cpu")
    serial = [alone.generate(rows, **options) for rows, options in requests]
    banned = {"suppress_tokens": list(range(model._loaded.profile.vocabulary))}

    def call(number):
        rng = random.Random(number)
        (rows, options), expected = requests[at := rng.randrange(len(requests))], serial[at]
        if number % 10 == 0:
            wrong = rng.choice([([*rows, []], {}), (rows, {"top_p": 7.0}), (rows, banned)])
            with pytest.raises((ValueError, FloatingPointError)):
                model.submit(wrong[0], **options | wrong[1]).result()
            return "invalid"
        if number % 10 == 1:
            future = model.submit(rows * 20, num_beams=4, min_new_tokens=20, max_new_tokens=20)
            time.sleep(rng.random() / 1000)
            return "cancelled" if future.cancel() else "too late"
        if number % 10 < 4 and options["num_beams"] == 1:
            tokens = list(model.stream(rows, **options))
            found = [[[t.log_probability for t in tokens if t.row == r]] for r in range(len(rows))]
            return "equal" if found == expected.log_probabilities else "different"
        submits = number % 10 < 6
        found = (
            model.submit(rows, **options).result() if submits else model.generate(rows, **options)
        )
        return "equal" if found == expected else "different"

    outcomes, memory = collections.Counter(), []
    with ThreadPoolExecutor(THREADS) as pool:
        for part in range(5):
            outcomes.update(pool.map(call, range(part * count // 5, (part + 1) * count // 5)))
            memory.append(megabytes_in_use())
    wait_until(lambda: not any(map(state(model).get, ["requests", "rows", "pages", "sources"])))
    time.sleep(0.05)
    used = time.process_time()
    time.sleep(0.3)
    return outcomes, memory, time.process_time() - used


@pytest.mark.parametrize("kind", ["encoder", "prompts"])
@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.stress)])
def test_each_gets_what_it_gets_alone(tiny_folder, tmp_path, kind, count):
    folder = tiny_folder if kind == "encoder" else byte_llama.save(tmp_path / "llama")
    outcomes, memory, idle_seconds = in_a_new_process(many_callers, str(folder), count)
    assert (outcomes["equal"], outcomes["invalid"]) == (count * 8 // 10, count // 10)
    assert outcomes["cancelled"] > count // 50
    assert memory[-1] < 1.02 * memory[1]
    assert idle_seconds < 0.05
