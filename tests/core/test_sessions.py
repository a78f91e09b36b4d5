"""Requests that share a running batch, against the model in double precision."""

import gc

import numpy as np
import pytest

from paddle_fast.engine._core import BusyError
from tests.core import varied
from tests.core.varied import FIELDS, PROMPTS, UNWINDOWED, greedy, log_probabilities
from tests.support import tiny
from tests.support.core import models
from tests.support.core.sessions import add, assert_holds_nothing, by_row, ids_of, open_session, run
from tests.support.ids import padded
from tests.support.tiny_reference import STATE

TRANSLATE = {"rule": "v1", "beams": 4, "max_new_tokens": 24, "pad_id": 0, **models.IDS}
ENDLESS = FIELDS | {"max_new_tokens": 30000}


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1, varied.VOCABULARY, count).tolist()


def source(*prompts):
    return {"source": padded(prompts)}


def read_all(stream):
    made = []
    while True:
        for _, hypothesis in stream.read(0):
            made += hypothesis.ids
            if hypothesis.finish_reason:
                return made


@pytest.fixture
def session(core):
    yield (opened := open_session(core, varied.model(core)))
    memory = opened.memory
    gc.collect()
    assert_holds_nothing(opened)
    assert memory.bytes == opened.describe()["bytes"]


def test_searches_of_every_kind_share_their_steps(core, session):
    sampling = {"sample": True, "seeds": np.array([3]), "top_k": 1}
    kinds = [
        {},
        {"beams": 3},
        sampling,
        {"rule": "hugging_face", "beams": 2, "temperature": 1.0},
        {},
    ]
    requests = [add(session, source(*PROMPTS), FIELDS | kind) for kind in kinds]
    found = [by_row(request.read()) for request in requests]
    assert session.describe()["most_rows"] == 15
    assert session.describe()["runs"] <= 6
    for at in (0, 2, 4):
        assert ids_of(found[at]) == [[greedy(prompt, 5)] for prompt in PROMPTS]
    for rows, kind in zip(found, kinds, strict=True):
        for prompt, row in zip(PROMPTS, rows, strict=True):
            for made in row:
                expected = log_probabilities(prompt, made.ids)
                np.testing.assert_allclose(made.log_probabilities, expected, atol=1e-4)
        assert core.is_cuda or rows == run(session, source(*PROMPTS), FIELDS | kind)


@pytest.mark.parametrize("bounds", [{"live_beams": 8}, {"live_tokens": 12}], ids=str)
def test_rows_take_turns(core, bounds):
    session = open_session(core, models.translator(core, STATE, 4))
    found = run(session, {"source": tiny.SOURCES[:5]}, TRANSLATE | bounds)
    assert ids_of(found) == tiny.HYPOTHESES[:5]
    assert 1 < session.describe()["most_rows"] < 5
    assert_holds_nothing(session)


def test_a_request_joins_between_steps(session):
    first = add(session, source(PROMPTS[1]), FIELDS | {"max_new_tokens": 40}, "tokens")
    made = first.read(0)[0][1].ids
    assert ids_of(run(session, source(PROMPTS[2]), FIELDS)) == [[greedy(PROMPTS[2], 5)]]
    assert made + read_all(first) == greedy(PROMPTS[1], 40)


def test_a_common_prefix_is_read_once(core):
    session, system = open_session(core, varied.model(core)), tokens(64)
    prompts = [system + tokens(4, seed) for seed in (1, 2, 3)]
    together = [add(session, source(prompt), FIELDS) for prompt in prompts[:2]]
    found = [ids_of(by_row(request.read())) for request in together]
    assert session.describe()["prompt_tokens"] == 64 + 2 * 3
    found.append(ids_of(run(session, source(prompts[2]), FIELDS)))
    assert session.describe()["prompt_tokens"] == 64 + 3 * 3
    assert found == [[[greedy(prompt, 5)]] for prompt in prompts]


def test_a_prefix_whose_window_has_gone_is_read_again(cpu_core):
    session, system = open_session(cpu_core, varied.model(cpu_core)), tokens(40)
    run(session, source(system + tokens(300, 1)), FIELDS)
    before = session.describe()["prompt_tokens"]
    for seed, read in [(2, 43), (3, 46)]:
        prompt = system + tokens(4, seed)
        assert ids_of(run(session, source(prompt), FIELDS)) == [[greedy(prompt, 5)]]
        assert session.describe()["prompt_tokens"] == before + read


@pytest.mark.parametrize(
    "differs",
    [{"source_positions": np.arange(1, 21)[None]}, {"bidirectional_lengths": np.array([12])}],
    ids=["positions", "bidirectional"],
)
def test_equal_ids_with_other_keys_are_not_shared(cpu_core, differs):
    session, plain = open_session(cpu_core, varied.model(cpu_core)), source(tokens(20))
    expected = run(open_session(cpu_core, varied.model(cpu_core)), plain | differs, FIELDS)
    for _ in range(2):
        assert ids_of(run(session, plain, FIELDS)) == [[greedy(tokens(20), 5)]]
        assert run(session, plain | differs, FIELDS) == expected


def test_a_follower_reads_what_a_cancelled_leader_has_left(cpu_core):
    session, system = open_session(cpu_core, varied.model(cpu_core)), tokens(700)
    ticking = add(session, source([4]), ENDLESS, "tokens")
    ticking.read(0)
    leader, follower = (add(session, source([*system, n]), FIELDS) for n in (1, 2))
    ticking.read(0)
    assert 0 < session.describe()["prompt_tokens"] < 600
    leader.release()
    assert ids_of(by_row(follower.read())) == [[greedy([*system, 2], 5)]]
    assert session.describe()["prompt_tokens"] == 700


def test_prefixes_stay_within_their_bound(cpu_core, monkeypatch):
    def bytes_after(prompts):
        session = open_session(cpu_core, varied.model(cpu_core, records=UNWINDOWED), counted=False)
        for prompt in prompts:
            run(session, source(prompt), FIELDS | {"max_new_tokens": 1})
        return session.describe()

    # A token takes 192 bytes. The batch also keeps up to 4 MB of spare pages.
    a, b = tokens(400, 1), tokens(400, 2)
    assert bytes_after([tokens(400, seed) for seed in range(9)])["bytes"] == 400 * 192
    assert bytes_after([a, b, a, b, a, b])["prompt_tokens"] < 4 * 400 + 2 * 8
    monkeypatch.setenv("PADDLE_FAST_PREFIX_MEGABYTES", "1")
    assert 0.9e6 < bytes_after([tokens(400, seed // 2) for seed in range(60)])["bytes"] < 1.1e6
    monkeypatch.setenv("PADDLE_FAST_PREFIX_MEGABYTES", "0")
    assert bytes_after([a, a])["prompt_tokens"] == 2 * 399


def test_held_pages_outlast_other_requests(core, session, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_PREFIX_MEGABYTES", "0")
    turn = add(session, source(tokens(14)), FIELDS | {"max_new_tokens": 11, "hold": True})
    prompt = tokens(14) + turn.read()[0][1].ids + [6, 6]
    run(session, source(tokens(30, 1)), FIELDS)
    before = session.describe()["prompt_tokens"]
    found = run(session, source(prompt), FIELDS | {"hold": True, "pad_id": None})
    assert ids_of(found) == [[greedy(prompt, 5)]]
    assert session.describe()["prompt_tokens"] == before + 2


@pytest.mark.parametrize("beams", [1, 3])
def test_the_newest_request_gives_way_when_memory_runs_out(core, beams):
    model = varied.model(core, records=UNWINDOWED)
    fields = FIELDS | {"beams": beams, "max_new_tokens": 40 if core.is_cuda else 150}
    prompts, peaks, found = [tokens(3, seed) for seed in range(8)], [], []
    for at_once in (1, 8, 8):
        session = open_session(core, model, threads=1)
        if len(peaks) == 2:
            session.memory.limit = (peaks[0] + 2 * peaks[1]) / 3
        for first in range(0, 8, at_once):
            requests = [add(session, source(p), fields) for p in prompts[first : first + at_once]]
            found += [ids_of(by_row(request.read())) for request in requests]
        peaks.append(session.memory.peak)
    assert found[16:] == found[8:16] == found[:8]
    assert session.describe()["preemptions"] > 0


def test_a_request_that_cannot_fit_fails_alone(cpu_core, monkeypatch):
    session = open_session(cpu_core, varied.model(cpu_core, records=UNWINDOWED))
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "1")
    with pytest.raises(MemoryError, match=r"^row 0: .* at least 6 MB; the limit is 1"):
        add(session, source([4]), ENDLESS)
    # It might end at any token, so only running shows that it does not fit.
    large = add(
        session, source([4]), FIELDS | {"max_new_tokens": 9000, "stop_words": [9, *[0] * 9]}
    )
    small = add(session, source(*PROMPTS), FIELDS)
    with pytest.raises(MemoryError, match=r"^row 0: .* the limit is 1"):
        large.read()
    assert ids_of(by_row(small.read())) == ids_of(run(session, source(*PROMPTS), FIELDS))


def test_an_error_names_its_row_and_spares_other_requests(session):
    vectors = np.ones((3, 2, varied.WIDTH), np.float32)
    vectors[1, 0, 0] = np.nan
    bad = add(session, {"source": vectors}, FIELDS | {"pad_id": None})
    good = add(session, source(*PROMPTS), FIELDS)
    assert ids_of(by_row(good.read())) == [[greedy(prompt, 5)] for prompt in PROMPTS]
    with pytest.raises(FloatingPointError, match=r"^row 1: the logits are NaN"):
        while bad.read():
            pass


def test_inputs_are_copied(session):
    vectors = 3.0 * varied.STATE["table"].T[PROMPTS[1]][None].copy()
    request = add(session, {"source": vectors}, FIELDS | {"pad_id": None})
    vectors[...] = np.nan
    assert ids_of(by_row(request.read())) == [[greedy(PROMPTS[1], 5)]]


def test_cancelling_frees_the_pages_at_once(session):
    stream = add(session, source(tokens(30)), ENDLESS, "tokens")
    stream.read(0)
    assert session.describe()["pages"] >= 4
    stream.cancel()
    assert session.describe()["pages"] == 0
    with pytest.raises(InterruptedError, match="cancelled"):
        stream.read(0)


def test_timeout(session):
    late, other = (add(session, source([4]), f) for f in (ENDLESS | {"timeout_ms": 0}, FIELDS))
    with pytest.raises(TimeoutError):
        late.read()
    assert ids_of(by_row(other.read())) == [[greedy([4], 5)]]


def test_a_stream_that_nobody_reads_stops(cpu_core):
    session = open_session(cpu_core, varied.model(cpu_core))
    unread, never = (add(session, source([4]), ENDLESS, "tokens") for _ in range(2))
    unread.read(0)
    run(session, source([7]), FIELDS | {"max_new_tokens": 200})
    assert session.describe()["most_rows"] == 2
    made = [token for _, hypothesis in unread.read(0) for token in hypothesis.ids]
    assert 0 < len(made) <= 32
    assert made == greedy([4], 1 + len(made))[1:]
    assert never.read(0)[0][1].ids == greedy([4], 1)


def test_one_request_too_many_is_refused(session, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_MAX_REQUESTS", "2")
    forgotten = [add(session, source([4]), FIELDS, "tokens") for _ in range(3)]
    requests = [add(session, source([4]), FIELDS) for _ in range(2)]
    for refused in (lambda: add(session, source([4]), FIELDS), forgotten[0].read):
        with pytest.raises(BusyError, match=r"has 2 requests .* PADDLE_FAST_MAX_REQUESTS raises"):
            refused()
    requests[0].read()
    assert ids_of(run(session, source([4]), FIELDS)) == [[read_all(forgotten[0])]]


def test_a_request_that_waited_for_memory_in_vain_holds_up_nobody(cpu_core):
    session = open_session(cpu_core, varied.model(cpu_core, records=UNWINDOWED), threads=1)
    stream = add(session, source([4]), ENDLESS, "tokens")
    stream.read(0)
    session.memory.limit = session.memory.bytes + 200000
    large = add(session, source(tokens(3000)), FIELDS)
    stream.read(0)
    large.release()
    runs = session.describe()["runs"]
    assert ids_of(run(session, source([7]), FIELDS)) == [[greedy([7], 5)]]
    assert session.describe()["runs"] == runs + 5


def test_a_request_fits_whatever_workspace_an_earlier_one_needed(cpu_core):
    model = varied.model(cpu_core, records=UNWINDOWED)
    calls = [(source([4]), FIELDS | {"beams": 150}), (source(tokens(9000)), FIELDS)]
    alone = [open_session(cpu_core, model, threads=1) for _ in calls]
    expected = [run(own, *call) for own, call in zip(alone, calls, strict=True)]
    session = open_session(cpu_core, model, threads=1)
    session.memory.limit = max(alone[0].memory.peak, 9000 * 210) + 160000
    requests = [add(session, *call) for call in calls]
    assert [by_row(request.read()) for request in requests] == expected


def test_a_forgotten_stream_keeps_no_other_requests_memory(cpu_core):
    session = open_session(cpu_core, varied.model(cpu_core))
    _forgotten = add(session, source([4]), FIELDS, "tokens")
    run(session, source([4]), FIELDS | {"beams": 100})
    assert session.memory.bytes < session.memory.peak / 4


def test_a_long_prompt_is_read_between_others_steps(cpu_core):
    session = open_session(cpu_core, varied.model(cpu_core))
    stream = add(session, source([4]), ENDLESS, "tokens")
    stream.read(0)
    _long, read = add(session, source(tokens(3000)), FIELDS), [0]
    short = add(session, source(PROMPTS[1]), FIELDS, "tokens")
    assert short.read(0)[0][1].ids == greedy(PROMPTS[1], 1)
    while read[-1] < 3000:
        assert stream.read(0)
        read.append(session.describe()["prompt_tokens"])
    assert max(np.diff(read)) <= 512


@pytest.mark.parametrize("has_encoder", [False, True])
def test_a_large_batch_does_not_hold_up_a_newcomer(cpu_core, has_encoder):
    model = models.translator(cpu_core, STATE, 4) if has_encoder else varied.model(cpu_core)
    session, fields = (
        open_session(cpu_core, model),
        FIELDS | {"start_id": 0 if has_encoder else None},
    )
    _large = add(session, source(*(tokens(32, seed) for seed in range(200))), fields)
    assert add(session, source(tokens(40)), fields, "tokens").read(0)
    assert session.describe()["runs"] <= 2


def test_whole_requests_are_returned_as_they_end(session):
    slow, quick = (
        add(session, source([4]), FIELDS | {"max_new_tokens": count}, "whole") for count in (40, 2)
    )
    assert [session.next_whole() for _ in range(3)] == [quick.number, slow.number, 0]
    assert ids_of(by_row(slow.read())) == [[greedy([4], 40)]]


def test_closing_gives_all_memory_back(core):
    session = open_session(core, varied.model(core))
    run(session, source(tokens(20)), FIELDS)
    memory = session.memory
    assert memory.blocks
    del session
    assert (memory.blocks, memory.faults) == ({}, [])
