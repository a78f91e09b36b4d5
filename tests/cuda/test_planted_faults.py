"""The emulator stops at each kind of fault that it promises to find."""

import functools

import pytest

from custom_ops import build
from tests.support.core import libraries
from tests.support.processes import python

PRELUDE = """
import sys
import numpy as np
from benchmarks.driver import Core
from tests.support import reference
from tests.support.core import models
from tests.support.core.kernels import check_experts, check_linear, check_normalize
core = Core(sys.argv[1], sys.argv[1])
"""
NORMALIZE = 'check_normalize(core, 2, 1031, "layer")'
EXPERTS = "check_experts(core, [[0]] * 5, 1, (200, 8))"
CUBLAS = 'check_linear(core, (17, 24, 64), "float16", True)'
SEARCH = """
model = models.translator(core, reference.random_state(0, 9, 8, 8), 1)
models.search(core, model, np.full((2, 2), 3), max_new_tokens=3, beams=2, end_ids=None)
"""

# The source, its text before and after, what is run, and the emulator's message.
FAULTS = {
    "removed barrier": (
        "experts.cu",
        ("      __syncthreads();", ""),
        EXPERTS,
        "a race in shared memory",
    ),
    "removed warp barrier": (
        "attend_tile.cu",
        ("      __syncwarp();\n", "      from_lane(0, 0);\n"),
        SEARCH,
        "a race in shared memory",
    ),
    "removed barrier around device memory": (
        "search.cu",
        ("const { __syncthreads(); }", "const { from_lane(0, 0); }"),
        SEARCH,
        "a race in device memory",
    ),
    "two blocks store in one place": (
        "rows.cu",
        ("float& y = a.y[blockIdx.x][i]", "float& y = a.y[0][i]"),
        NORMALIZE,
        "a race in device memory",
    ),
    "index past the end": (
        "rows.cu",
        ("x{a.x[blockIdx.x], 0}", "x{a.x[blockIdx.x + 1], 0}"),
        NORMALIZE,
        "out-of-bounds",
    ),
    "unused read before the start": (
        "rows.cu",
        (
            "  const Rows x{",
            "  [[maybe_unused]] volatile float unused = a.x[0][-1];\n  const Rows x{",
        ),
        NORMALIZE,
        "out-of-bounds",
    ),
    "product beyond its output": (
        "blas.cc",
        ("columns, p.rows, w.in", "columns, p.rows + 99, w.in"),
        CUBLAS,
        "out-of-bounds operand of cuBLAS",
    ),
    "too little shared memory": (
        "rows.cu",
        ("kWarp * sizeof(float), a)", "sizeof(float), a)"),
        NORMALIZE,
        "out-of-bounds access to shared memory",
    ),
    "too many threads": (
        "rows.cu",
        ("threads_for(a.width)", "round_up(a.width, 32)"),
        NORMALIZE,
        "invalid launch configuration",
    ),
    "host reads device memory": (
        "replay.cc",
        ("*static_cast<volatile int32_t*>(running_)", "*loop.running"),
        SEARCH,
        "the host touched device memory",
    ),
    "kernel reads host memory": (
        "replay.cc",
        ("publish(loop.running,", "publish(&loop.max_steps,"),
        SEARCH,
        "in no device buffer",
    ),
    "result read too early": (
        "search.cu",
        (
            "  begin_kernel();\n  *to = *from;",
            "  const int32_t early = *from;\n  begin_kernel();\n  *to = early;",
        ),
        SEARCH,
        "an access to what kernels write, before the wait",
    ),
    "kernel that never waits": (
        "search.cu",
        ("  begin_kernel();\n  *to = *from;", "  (void)to, (void)from;"),
        SEARCH,
        "ended without the wait",
    ),
}


def run(check, library):
    return python(PRELUDE + check, library, check=False)


@functools.cache
def run_without_fault(check):
    return run(check, libraries.paths("emulated")[0])


@pytest.mark.parametrize(("source", "change", "check", "message"), FAULTS.values(), ids=FAULTS)
def test_planted_fault_is_caught(tmp_path, source, change, check, message):
    clean = run_without_fault(check)
    assert clean.returncode == 0, clean.stderr
    text = (build.SOURCES / "cuda" / source).read_text()
    assert text.count(change[0]) == 1
    (tmp_path / source).write_text(text.replace(*change))
    done = run(check, libraries.emulated_library(tmp_path / "libemulated.so", tmp_path / source))
    assert done.returncode != 0
    assert message in done.stderr
