"""What only the emulated runtime can show: how the back end uses the device."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.core import models
from tests.support.core.kernels import check_linear


@pytest.fixture
def decode(gpu):
    model = models.translator(gpu, reference.random_state(0, 9, 8, 8), 1)
    return lambda rows, steps: models.search(
        gpu, model, np.full((rows, 2), 3), max_new_tokens=steps, end_ids=None
    )


def test_host_waits_no_more_often_for_more_steps(decode, runtime):
    waits = []
    for steps in (2, 20):
        before = runtime.emulatedWaits()
        assert len(decode(1, steps)[0][0][0]) == steps
        waits.append(runtime.emulatedWaits() - before)
    assert waits[0] == waits[1] > 0


def test_graph_cache_is_bounded(decode, runtime):
    for rows in range(1, 13):
        decode(rows, 2)
    assert runtime.emulatedExecutables() == 8


def test_logits_of_many_rows_are_held_once(gpu, monkeypatch):
    rows, vocabulary = 20, 6001
    model = models.translator(gpu, reference.random_state(0, vocabulary, 8, 8), 1, "float16")
    sizes, empty = [], gpu.empty

    def watched(shape, dtype):
        sizes.append((buffer := empty(shape, dtype)).size)
        return buffer

    monkeypatch.setattr(gpu, "empty", watched)
    models.search(gpu, model, np.full((rows, 2), 3), max_new_tokens=2)
    logits, workspace = rows * vocabulary * 4, 4 << 20
    assert logits < sum(sizes) - workspace < 2 * logits


def test_bfloat16_products_avoid_cublas_before_capability_8(gpu, runtime):
    runtime.emulateCapability(7)
    try:
        check_linear(gpu, (19, 70, 72), "bfloat16", True)
    finally:
        runtime.emulateCapability(9)
