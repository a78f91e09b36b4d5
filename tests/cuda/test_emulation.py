"""What only the emulated runtime can show: how the back end uses the device."""

import ctypes

import numpy as np
import pytest

from tests.support import reference
from tests.support.core import libraries, models
from tests.support.core.kernels import check_linear


@pytest.fixture
def decode():
    core = libraries.cuda_core("emulated")
    model = models.translator(core, reference.random_state(0, 9, 8, 8), 1)
    return lambda rows, steps: models.search(
        core, model, np.full((rows, 2), 3), max_new_tokens=steps, end_ids=None
    )


def runtime():
    return ctypes.CDLL(libraries.paths("emulated")[0])


def test_host_waits_no_more_often_for_more_steps(decode):
    waits = []
    for steps in (2, 20):
        before = runtime().emulatedWaits()
        assert len(decode(1, steps)[0][0][0]) == steps
        waits.append(runtime().emulatedWaits() - before)
    assert waits[0] == waits[1] > 0


def test_graph_cache_is_bounded(decode):
    for rows in range(1, 13):
        decode(rows, 2)
    assert runtime().emulatedExecutables() == 8


def test_logits_of_many_rows_are_held_once(monkeypatch):
    core, rows, vocabulary = libraries.cuda_core("emulated"), 20, 2001
    model = models.translator(core, reference.random_state(0, vocabulary, 8, 8), 1, "float16")
    sizes, empty = [], core.empty

    def watched(shape, dtype):
        sizes.append((buffer := empty(shape, dtype)).size)
        return buffer

    monkeypatch.setattr(core, "empty", watched)
    models.search(core, model, np.full((rows, 2), 3), max_new_tokens=2)
    logits, workspace = rows * vocabulary * 4, 4 << 20
    assert logits < sum(sizes) - workspace < 2 * logits


def test_bfloat16_products_avoid_cublas_before_capability_8():
    runtime().emulateCapability(7)
    try:
        check_linear(libraries.cuda_core("emulated"), (19, 70, 72), "bfloat16", True)
    finally:
        runtime().emulateCapability(9)
