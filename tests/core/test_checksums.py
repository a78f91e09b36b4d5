"""The whole fingerprint of a weight, through the C interface."""

import numpy as np
import pytest


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_any_change_alters_the_checksums(core, dtype):
    values = np.random.default_rng(0).normal(size=64 * 70 + 3).astype(dtype)
    changed = np.tile(values, (144, 1))
    for row, at in enumerate([*range(70), *range(-70, 0)]):
        changed[row, at] = np.nextafter(values[at], dtype(np.inf))
    changed[140, [3, 35]] *= -1
    changed[141, [3, 4]] = values[[4, 3]]
    weights = [*changed, values[:5], values[:0]]
    (taken,) = core.call("pf_fingerprint", "", weights, "fingerprint whole=1", [])
    sums = list(map(bytes, taken.read()))
    assert sums[142] == sums[143]
    assert len(set(sums)) == len(sums) - 1
