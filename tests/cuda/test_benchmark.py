"""The GPU benchmark's two engines, at a small size, and a machine that has no Paddle."""

import numpy as np
import pytest
import torch

from benchmarks import gpu
from benchmarks.driver import packed
from benchmarks.torch_baseline import TorchModel
from tests.support.core import libraries
from tests.support.processes import python


@pytest.mark.parametrize("family", [gpu.t5, gpu.transformer])
def test_both_engines_find_the_same_scores(family):
    records = family(heads=2, layers=2, vocabulary=100)
    core = gpu.CachingCore(*libraries.paths("emulated"))
    tensors, source = gpu.random_tensors(records), np.random.default_rng(0).integers(2, 99, (2, 9))
    model = packed(core, records, tensors, "float16")
    _, expected = TorchModel(records, tensors, "cpu").search(torch.tensor(source), gpu.BEAMS, 4)
    for _ in range(2):  # The second call reuses the first one's memory.
        np.testing.assert_allclose(core.search(model, source, 4), expected, rtol=0.01, atol=0.01)


def test_benchmark_and_conformance_suite_need_no_paddle(pytestconfig):
    code = """
import sys
sys.modules["paddle"] = None
import benchmarks.gpu, pytest
sys.exit(pytest.main(["tests/core", "--backend", "gpu", "--collect-only"]))
"""
    python(code, cwd=pytestconfig.rootpath)
