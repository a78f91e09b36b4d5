"""The time until t5-small is ready, a call's time in Python, and the memory of a first token."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from typing import Any
from unittest import mock

import paddle_fast as pf
from paddle_fast.engine._session import Session

from .common import LANGUAGE_MODEL, T5_PREFIX, TRANSLATOR, megabytes_in_use, print_table, processor

TEXT = T5_PREFIX + "The committee will publish its report at the end of next week."
READY = """
import sys, time, paddle
started = time.perf_counter()
import paddle_fast
paddle_fast.load(sys.argv[1], device="cpu").generate(sys.argv[2], max_new_tokens=1)
print(time.perf_counter() - started)
"""


def seconds_until_ready(name: str) -> float:
    """From the end of `import paddle` to the first token, in a new process."""
    line = [sys.executable, "-c", READY, name, TEXT]
    return float(subprocess.run(line, capture_output=True, check=True).stdout.split()[-1])


def python_seconds(model: pf.Model, batch: int) -> tuple[float, float]:
    """A call's time outside the batch, the tokenizer included, and its whole time."""
    wait, inside = Session.wait, []

    def timed(*arguments: Any) -> Any:
        started = time.perf_counter()
        outputs = wait(*arguments)
        inside.append(time.perf_counter() - started)
        return outputs

    with mock.patch.object(Session, "wait", timed):
        started = time.perf_counter()
        model.generate([TEXT] * batch)
        whole = time.perf_counter() - started
    return whole - sum(inside), whole


def first_token_megabytes() -> float:
    """What caches for SmolLM2's whole context take once they hold one token."""
    model = pf.load(LANGUAGE_MODEL, device="cpu")
    before = megabytes_in_use()
    model.setup_caches(1)
    model([[1]], input_pos=[0])
    return megabytes_in_use() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TRANSLATOR)
    name = parser.parse_args().model
    model = pf.load(name, device="cpu")  # Fills the caches.
    ready = statistics.median(seconds_until_ready(name) for _ in range(5))
    print(f"{name} on {processor()}: first token {ready:.2f} s after Paddle's import (target: 2 s)")
    rows = []
    for batch in (1, 32):
        turns = [python_seconds(model, batch) for _ in range(9)]
        python, whole = map(statistics.median, zip(*turns, strict=True))
        rows.append([batch, f"{1e3 * whole:.1f}", f"{1e3 * python:.2f}", f"{python / whole:.1%}"])
    print_table(["Batch", "Call, ms", "Outside the batch, ms", "Its share of the call"], rows)
    print(f"{LANGUAGE_MODEL}: one token in the own loop takes {first_token_megabytes():.0f} MB")


if __name__ == "__main__":
    main()
