"""Damages valid calls at random. Each must give whole outputs or an exception of ours."""

import collections
import itertools
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.driver import POISON
from paddle_fast.engine._session import Request
from tests.core import corpus
from tests.support.core.sessions import assert_holds_nothing, open_session

_EDGES = [*range(-2, 4), 7, 18, 19, 63, 64, 65, 513, 2**30, 2**31 - 1, 2**32, -(2**31), -(2**63)]
_WORDS = ["", "nan", "inf", "1e38", "-1e38", "1e-45", "0.5", "-0", "1,", ",", "=", "é", "%s%n"]
_DTYPES = [np.float32, np.float16, np.int32, np.int64, np.uint8]


class TextMutator:
    """Damages records, with fields and values that it takes from these texts."""

    def __init__(self, rng, texts):
        self.random = rng
        self._fields, self._values = collections.defaultdict(list), collections.defaultdict(list)
        self._lines = [line for text in texts for line in text.split("\n")]
        for kind, *fields in map(str.split, filter(None, self._lines)):
            self._fields[kind] += fields
            for key, _, value in (one.partition("=") for one in fields):
                self._values[key].append(value)

    def _value(self, key, old):
        pick = self.random.choice
        if "," in old and pick([True, True, False]):
            items = old.split(",")
            at = self.random.randrange(len(items))
            items[at : at + 1] = pick([[], [items[at]] * 2, [self._value(key, items[at])]])
            return ",".join(items)
        near = int(old) + pick([-2, -1, 1, 2]) if re.fullmatch(r"-?\d+", old) else old
        return str(pick([near, pick(_EDGES), pick(_WORDS), pick(self._values[key] or [""])]))

    def damage(self, text):
        pick, lines = self.random.choice, text.split("\n")
        at, action = self.random.randrange(len(lines)), self.random.randrange(12)
        kind, *fields = lines[at].split(" ")
        if action == 0:
            return text[: self.random.randrange(len(text) + 1)], "cut short"
        if action == 1:
            lines[at : at + 1] = pick(
                [[], [lines[at], pick(lines)], [lines[at], pick(self._lines)]]
            )
            return "\n".join(lines), f"line {at} dropped or followed"
        if action == 2:
            lines.insert(self.random.randrange(len(lines)), lines.pop(at))
            return "\n".join(lines), f"line {at} moved"
        if action < 5 or not fields:
            fields.append(change := pick(self._fields[kind] or [""]))
        else:
            key, _, old = fields.pop(self.random.randrange(len(fields))).partition("=")
            change = f"no {key}" if action == 5 else f"{key}={self._value(key, old)}"
            fields += [] if action == 5 else [change]
        lines[at] = " ".join([kind, *fields])
        return "\n".join(lines), f"line {at}: {change}"


class Mutator:
    def __init__(self, seed):
        self.cases, self.random = corpus.cases(seed), random.Random(seed)
        self._texts = TextMutator(self.random, [f"{c.model}\n{c.request}" for c in self.cases])

    def _tensor(self, array):
        pick, action, shape = self.random.choice, self.random.randrange(6), list(array.shape)
        if action == 0:
            return array.astype(dtype := pick(_DTYPES)), dtype.__name__
        if action < 3 or array.size == 0:
            if shape and pick([True, True, False]):
                axis = self.random.randrange(len(shape))
                shape[axis] = pick(
                    [0, 1, max(shape[axis] - 1, 0), shape[axis] + 1, 2 * shape[axis]]
                )
            else:
                shape = pick([shape[1:], [1, *shape], [*shape, 1], shape[::-1], [array.size]])
            return np.resize(array, shape), f"shape {shape}"
        value = pick(_EDGES if array.dtype.kind in "iu" else [np.nan, np.inf, -np.inf, 3e38, 0])
        flat, at = array.flatten(), pick([slice(None), self.random.randrange(array.size)])
        flat[at] = np.array(value).astype(array.dtype)
        return flat.reshape(array.shape), f"[{at}] = {value}"

    def damaged(self):
        """Yields cases without end. In every fourth round, models and requests lack some parts."""
        for turn in itertools.count():
            if turn % 4:
                cases = (self._damage(case, [1, 1, 1, 2, 2, 4]) for case in self.cases)
            else:
                thin = corpus.cases(self.random.getrandbits(32), self.random.choice([0.1, 0.3]))
                cases = (self._damage(case, [0, 0, 1]) for case in thin)
            yield from enumerate(cases)

    def _damage(self, valid, counts):
        case = replace(valid, weights=list(valid.weights), inputs=list(valid.inputs), changes=[])
        for _ in range(self.random.choice(counts)):
            part = self.random.choice(
                ["model", "request", "request", "weights", "inputs", "inputs"]
                + ["opening"] * bool(case.opening)
            )
            value = getattr(case, part)
            if isinstance(value, str):
                value, change = self._texts.damage(value)
                setattr(case, part, value)
            elif value:
                at = self.random.randrange(len(value))
                with np.errstate(all="ignore"):
                    value[at], change = self._tensor(value[at])
                part = f"{part}[{at}]"
            else:
                continue
            case.changes.append(f"{part}: {change}")
        return case


def call_in_session(core, case):
    """It runs twice, since a session's second request finds a prefix, and a copy that drafts."""
    opening, draft = case.opening, ("", case.draft_weights)
    session = open_session(core, (case.model, case.weights), draft, opening=opening)
    for _ in range(2):
        request = Request(session, case.request, case.inputs)
        try:
            while found := request.read():
                assert all(0 <= i < corpus.VOCABULARY + 64 for _, h in found for i in h.ids)
                assert not any(np.isnan([h.score, *h.log_probabilities]).any() for _, h in found)
        finally:
            request.release()
            assert_holds_nothing(session)


def call(core, case):
    if case.opening:
        return core.paths[0] and call_in_session(core, case)  # qemu's server keeps no session.
    buffers = core.call(case.function, case.model, case.weights, case.request, case.inputs)
    outputs = [buffer.read() for buffer in buffers]
    if case.function == "pf_generate":
        ids, lengths, scores, running, _, steps = outputs
        assert ((ids >= 0) & (ids < corpus.VOCABULARY + 64)).all()
        assert ((lengths >= 0) & (lengths <= ids.shape[2])).all()
        assert not np.isnan(scores).any()
        assert not np.isnan(steps).any()
        assert (running.view(np.uint8) != POISON).all()


def fuzz(core, seed, calls, note):
    """Counts the outcomes. Should the process die, the file `note` says in which call."""
    mutator, outcomes = Mutator(seed), collections.Counter()
    for case in mutator.cases:
        call(core, case)
    with Path(note).open("w") as file:
        for number, (index, case) in zip(range(calls), mutator.damaged(), strict=False):
            label = f"seed {seed}, call {number}, case {index}: {case.changes}"
            file.seek(0)
            print(label.ljust(1000), file=file, flush=True)
            try:
                call(core, case)
                outcomes["answered"] += 1
            except (ValueError, MemoryError, FloatingPointError, TimeoutError) as error:
                outcomes[type(error).__name__] += 1
            except Exception as error:
                raise AssertionError(label) from error
    return outcomes
