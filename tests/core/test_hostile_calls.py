"""Damaged calls, and calls that meet. `make test-sanitizers` runs these again, instrumented."""

import collections
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.core import fuzz, fuzz_sessions
from tests.support import reference
from tests.support.core import models, sessions


@pytest.mark.parametrize(
    ("seed", "calls"),
    [(0, 3000), *(pytest.param(seed, 30_000, marks=pytest.mark.stress) for seed in (1, 2, 3))],
)
def test_fuzz(core, seed, calls, tmp_path, monkeypatch):
    for name, limit in [("OUTPUT", 70), ("BEAMS", 70), ("MEGABYTES", 50)]:
        monkeypatch.setenv(f"PADDLE_FAST_MAX_{name}", str(limit))
    outcomes = fuzz.fuzz(core, seed, calls, tmp_path / "last call.txt")
    assert min(outcomes["answered"], outcomes["ValueError"]) > calls / 10, outcomes
    assert outcomes["FloatingPointError"]


@pytest.mark.parametrize("has_encoder", [False, True])
@pytest.mark.parametrize(
    ("seed", "actions"),
    [(0, 1500), *(pytest.param(seed, 20_000, marks=pytest.mark.stress) for seed in (1, 2))],
)
def test_fuzz_a_session(cpu_core, has_encoder, seed, actions):
    outcomes = fuzz_sessions.fuzz(cpu_core, seed, has_encoder, actions)
    assert outcomes["equal"] > actions / 20, outcomes
    assert min(outcomes[name] for name in ("released", "preempted", "MemoryError")) > 0, outcomes


@pytest.mark.parametrize("has_encoder", [False, True])
@pytest.mark.parametrize(
    ("threads", "actions"), [(6, 100), pytest.param(32, 1400, marks=pytest.mark.stress)]
)
def test_callers_share_a_session(cpu_core, one_core, has_encoder, threads, actions):
    model, requests = fuzz_sessions.prepare(cpu_core, random.Random(0), has_encoder, 20)
    session = sessions.open_session(cpu_core, model, counted=False)

    def act(seed):
        return fuzz_sessions.act(session, random.Random(seed), requests, actions, squeezes=False)

    with ThreadPoolExecutor(threads) as pool:
        outcomes = sum(pool.map(act, range(threads)), collections.Counter())
    assert outcomes["equal"] > threads * actions / 10, outcomes
    sessions.assert_holds_nothing(session)


@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=pytest.mark.stress)])
def test_eight_callers_share_the_workers(cpu_core, rounds, pytestconfig):
    """The model is wide enough for its kernels to be split among threads."""
    if pytestconfig.getoption("backend") == "neon":
        pytest.skip("the server under qemu takes one call at a time")
    model = models.translator(cpu_core, reference.random_state(0, 700, 128, 256), heads=4)
    sources = np.random.default_rng(0).integers(3, 700, (8, 3, 12))

    def search(number):
        options = {"rule": "hugging_face", "beams": 3, "repetition_penalty": 1.2}
        if number % 2:
            options = {"sample": True, "top_p": 0.9, "inputs": {"seeds": np.array([number])}}
        ids, scores = models.search(
            cpu_core, model, sources[number], max_new_tokens=4, threads=2, **options
        )
        return ids, scores.tolist()

    serial = list(map(search, range(8)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(search, [*range(8)] * rounds)) == serial * rounds
