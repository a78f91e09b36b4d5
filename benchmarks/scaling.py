"""t5-small at ten times the batch, the source and the output, beside the growth of the work."""

from __future__ import annotations

import multiprocessing
import time

import numpy as np

import paddle_fast as pf
from paddle_fast.formats._locate import find_folder

from .ceilings import count_weights
from .common import TRANSLATOR, megabytes, parser_with_threads, print_table, processor, reset_peak

LAYERS, WIDTH, BEAMS, TURNS = 6, 512, 4, 5

# Batch, source length and output length.
BASE = (4, 32, 24)
LARGER = {"batch": (40, 32, 24), "source": (4, 320, 24), "output": (4, 32, 240)}


def measure(threads: int, batch: int, source: int, output: int) -> tuple[float, float]:
    """Seconds, and the peak memory above the loaded model's."""
    model = pf.load(TRANSLATOR, device="cpu", threads=threads)
    model.generate([[5, 1]], max_new_tokens=1)
    ids = np.random.default_rng(0).integers(3, 32000, (batch, source))
    loaded, started = reset_peak(), time.perf_counter()
    model.generate(ids, num_beams=BEAMS, min_new_tokens=output, max_new_tokens=output)
    return time.perf_counter() - started, megabytes("VmHWM") - loaded


def work(weights: tuple[int, int], batch: int, source: int, output: int) -> tuple[float, float]:
    """Multiply-adds, and the megabytes of the key and value caches."""
    per_key = 2 * LAYERS * WIDTH
    encoder = source * (weights[0] + source * per_key)
    decoder = BEAMS * output * (weights[1] + (source + output / 2) * per_key)
    return batch * (encoder + decoder), batch * (source + BEAMS * output) * per_key * 4 / 2**20


def main() -> None:
    threads = parser_with_threads(__doc__).parse_args().threads
    weights, rows = count_weights(find_folder(TRANSLATOR)), []
    # A new process for each, so that none inherits freed memory.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        cases = {"base": BASE, **{f"10x {name}": sizes for name, sizes in LARGER.items()}}
        turns = [
            {name: pool.apply(measure, (threads, *sizes)) for name, sizes in cases.items()}
            for _ in range(TURNS)
        ]
        pool.close()
        pool.join()  # Paddle prints a trace if the pool terminates it.
    measured = {name: sorted(turn[name] for turn in turns)[TURNS // 2] for name in cases}
    for name, sizes in cases.items():
        (seconds, memory), (products, cache) = measured[name], work(weights, *sizes)
        growth = seconds / measured["base"][0], products / work(weights, *BASE)[0]
        figures = [f"{seconds:.2f}", *(f"{factor:.1f}" for factor in growth)]
        rows.append([name, " x ".join(map(str, sizes)), *figures, f"{memory:.0f}", f"{cache:.0f}"])
    print(f"{TRANSLATOR}, beam {BEAMS}; {processor()}, {threads} threads")
    caption = "A growth in time below that in arithmetic is better than linear."
    columns = ["Seconds", "Time over base", "Arithmetic over base", "Peak MB above the model"]
    print_table(["Case", "Batch x source x output", *columns, "Cache MB"], rows, caption)


if __name__ == "__main__":
    main()
