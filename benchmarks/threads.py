"""What it costs to ask for more threads than there are cores, or to share them among callers."""

from __future__ import annotations

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import paddle_fast as pf

from .common import T5_PREFIX, TRANSLATOR, medians_in_turn, print_table, processor

CALLS, TURNS, TARGET = 8, 3, 2
TEXT = f"{T5_PREFIX}The house at the end of the street has been empty for years."


def call_from_threads(model: pf.Model, callers: int) -> None:
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(model.generate, [TEXT] * CALLS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TRANSLATOR)
    name, cores = parser.parse_args().model, len(os.sched_getaffinity(0))
    models = {threads: pf.load(name, device="cpu", threads=threads) for threads in (cores, 64)}
    settings = [(cores, 1), (64, 1), (64, CALLS)]
    jobs = [partial(call_from_threads, models[threads], callers) for threads, callers in settings]
    medians = dict(zip(settings, medians_in_turn(jobs, TURNS), strict=True))
    print(f"{name}, {CALLS} greedy calls of one sentence; {processor()}, {cores} cores")
    print_table(
        ["threads=", "Callers", "Time", "Time over the first row's"],
        [[*key, f"{s:.2f} s", f"{s / medians[cores, 1]:.2f}x"] for key, s in medians.items()],
        f"Lower is faster. The target is at most {TARGET}x.",
    )


if __name__ == "__main__":
    main()
