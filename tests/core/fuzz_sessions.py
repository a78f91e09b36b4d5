"""Drives sessions at random: adds, steps, cancels, and memory that comes and goes."""

import collections
import itertools
import random

import numpy as np
import pytest

from tests.core import varied
from tests.support import reference
from tests.support.core import models
from tests.support.core.sessions import add, assert_holds_nothing, by_row, open_session, run
from tests.support.ids import padded


def random_request(rng, has_encoder):
    """Prompts often share their start, at any length."""

    def row():
        start = np.random.default_rng(rng.randrange(2)).integers(2, 23, rng.choice([0, 7, 17, 40]))
        return [*start, *rng.choices(range(2, 23), k=rng.randint(1, 9))]

    rows = [row() for _ in range(rng.choice([1, 1, 1, 3]))]
    fields = {"rule": "v1", "fill_id": 1, "pad_id": 0, "end_ids": rng.choice([None, 1])}
    fields |= {"max_new_tokens": rng.choice([1, 4, 12, 30]), "start_id": 0 if has_encoder else None}
    fields |= rng.choice(
        [
            {},
            {"repetition_penalty": 1.3},
            {"sample": True, "seeds": np.array([rng.randrange(99)]), "top_p": 0.9},
            {"beams": 3},
            {"rule": rng.choice(["v2", "hugging_face"]), "beams": rng.randint(1, 3)},
            {"rule": "hugging_face", "beams": 2, "force_words": [1, 5]},
        ]
    )
    if not has_encoder and rng.random() < 0.1:
        fields["bidirectional_lengths"] = np.array([rng.randint(0, len(r)) for r in rows])
    return {"source": padded(rows)}, fields


class Caller:
    """One request, which is read a little at a time and compared with the same request alone."""

    def __init__(self, session, rng, inputs, fields, expected):
        streams = fields["rule"] == "v1" and "beams" not in fields and rng.random() < 0.6
        more = {"hold": rng.random() < 0.2, "live_beams": rng.choice([None, 2])}
        more["timeout_ms"] = rng.choice([None] * 9 + [1])
        self.request = add(session, inputs, fields | more, "tokens" if streams else "rows")
        self._streams, self._expected, self._found = streams, expected, []

    def read(self):
        """Returns whether the request has ended."""
        self._found += self.request.read(0)
        ended = sum(hypothesis.finish_reason is not None for _, hypothesis in self._found)
        if ended < sum(map(len, self._expected)):
            return False
        rows = by_row(self._found)
        if self._streams:
            rows = [[_joined(parts)] for parts in rows]
        assert rows == self._expected
        return True


def _joined(parts):
    ids = list(itertools.chain(*(part.ids for part in parts)))
    values = list(itertools.chain(*(part.log_probabilities for part in parts)))
    return parts[-1]._replace(ids=ids, log_probabilities=values)


def prepare(core, rng, has_encoder, count):
    """Returns a model, and requests with what each gives in a session of its own."""
    if has_encoder:
        model = models.translator(core, reference.random_state(0, 23, 24, 40, positions=64), 4)
    else:
        model = varied.model(core, records=varied.DENSE)
    requests = [random_request(rng, has_encoder) for _ in range(count)]
    return model, [(*each, run(open_session(core, model), *each)) for each in requests]


def refused(session, rng, inputs, fields):
    """Half of these fail only once they run, among the others."""
    every_token = [number for token in range(23) for number in (1, token)]
    wrong = rng.choice([{"bad_words": every_token, "force_words": None}, {"temperature": 0}])
    with pytest.raises((ValueError, FloatingPointError, MemoryError)):
        request = add(session, inputs, fields | wrong)
        try:
            request.read()
        finally:
            request.release()


def act(session, rng, requests, actions, squeezes):
    """Counts how the requests end."""
    callers, outcomes = [], collections.Counter()
    for left in range(actions, -(10**9), -1):
        if left <= 0 and not callers:
            break
        choice = rng.random() if left > 0 else 1
        if choice < 0.025:
            refused(session, rng, *rng.choice(requests)[:2])
            outcomes["invalid"] += 1
        elif choice < 0.25 or not callers:
            callers.append(Caller(session, rng, *rng.choice(requests)))
        elif choice < 0.28:
            callers.pop(rng.randrange(len(callers))).request.release()
            outcomes["released"] += 1
        elif choice < 0.3:
            rng.choice(callers).request.cancel()
        elif choice < 0.35 and squeezes:
            session.memory.limit = rng.choice([np.inf, 250000, 120000, 60000, 30000])
        else:
            caller = rng.choice(callers)
            try:
                outcome = "equal" if caller.read() else None
            except (MemoryError, TimeoutError, InterruptedError) as error:
                outcome = type(error).__name__
            if outcome:
                outcomes[outcome] += 1
                callers.remove(caller)
                caller.request.release()
    return outcomes


def fuzz(core, seed, has_encoder, actions):
    rng = random.Random(seed)
    model, requests = prepare(core, rng, has_encoder, 40)
    session = open_session(core, model, copy_decoder=True)
    outcomes = act(session, rng, requests, actions, squeezes=True)
    assert_holds_nothing(session)
    outcomes["preempted"], memory = session.describe()["preemptions"], session.memory
    session._close()
    assert (memory.blocks, memory.faults) == ({}, [])
    return outcomes
