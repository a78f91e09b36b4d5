"""What only the emulated runtime can show: planted faults, and how the loop uses the device."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

from custom_ops import build

from .. import reference
from ..core import models
from . import libraries

NORMALIZE = """
import sys
from tests.core.driver import Core
from tests.core.test_linear import test_normalize
test_normalize(Core(sys.argv[1], sys.argv[1]), 2, 1031, "layer")
"""

LINEAR = NORMALIZE.replace("test_normalize", "check_linear").replace(
    '2, 1031, "layer"', '(4, 200, 136), "float16", True'
)


@pytest.fixture(autouse=True)
def only_in_emulation(request):
    if request.config.getoption("backend") != "emulated":
        pytest.skip("needs --backend emulated")


def run_check(code, library):
    return subprocess.run([sys.executable, "-c", code, library], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "old", "new", "check", "symptom"),
    [
        (
            "linear_few.cu",
            "__syncthreads();\n  if (!output.y)",
            "if (!output.y)",
            LINEAR,
            "AssertionError",
        ),
        (
            "rows.cu",
            "x{a.x[blockIdx.x], 0}",
            "x{a.x[blockIdx.x + 1], 0}",
            NORMALIZE,
            "out-of-bounds",
        ),
        ("rows.cu", "kWarp * sizeof(float), a)", "sizeof(float), a)", NORMALIZE, "shared memory"),
        ("rows.cu", "threads_for(a.width)", "round_up(a.width, 32)", NORMALIZE, "configuration"),
    ],
    ids=["removed barrier", "index past the end", "too little shared memory", "too many threads"],
)
def test_planted_fault_is_caught(tmp_path, source, old, new, check, symptom):
    assert run_check(check, libraries.paths("emulated")[0]).returncode == 0
    text = (build.SOURCES / "cuda" / source).read_text()
    assert text.count(old) == 1
    (tmp_path / source).write_text(text.replace(old, new))
    faulty = libraries.emulated_library(tmp_path / "libemulated.so", tmp_path / source)
    done = run_check(check, faulty)
    assert done.returncode != 0
    assert symptom in done.stderr


@pytest.fixture
def decode():
    core = libraries.cuda_core("emulated")
    model = models.translator(core, reference.random_state(0, 9, 8, 8), 1)
    return lambda rows, steps: models.search(
        core, model, np.full((rows, 2), 3), max_new_tokens=steps, end_ids=None
    )


def counter(name):
    return getattr(ctypes.CDLL(libraries.paths("emulated")[0]), name)()


def test_host_waits_no_more_often_for_more_steps(decode):
    waits = []
    for steps in (2, 20):
        before = counter("emulatedWaits")
        assert len(decode(1, steps)[0][0][0]) == steps
        waits.append(counter("emulatedWaits") - before)
    assert waits[0] == waits[1] > 0


def test_graph_cache_is_bounded(decode):
    for rows in range(1, 13):
        decode(rows, 2)
    assert counter("emulatedExecutables") == 8
