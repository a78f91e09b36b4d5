"""A model split across two ranks of one thread, beside one such rank: speed and memory."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_fast as pf
from paddle_fast.engine import _library, _ranks

from .common import median_seconds, megabytes, print_table, processor, reset_peak, use_drafts
from .launcher import launch

MODEL, WIDTH, STEPS = "google-t5/t5-small", 512, 24
SPLITS = {"One rank": (1, 1), "Tensor 2": (2, 1), "Pipeline 2": (1, 2)}
WORKLOADS = [(1, 1), (32, 4)]  # rows and beams


def speed(model: pf.Model, rows: int, beams: int) -> float:
    ids = np.random.default_rng(0).integers(2, 32000, (rows, 32))
    options: dict[str, Any] = {"num_beams": beams, "min_new_tokens": STEPS, "max_new_tokens": STEPS}
    seconds = median_seconds(lambda: model.generate(ids, **options), 5 if rows == 1 else 1)
    return rows * STEPS / seconds


def collective_microseconds(tensor: int) -> float:
    """Times the split's most frequent collective, on one token's hidden state."""
    row, rank = paddle.zeros([WIDTH]), dist.get_rank()
    if tensor > 1:
        return 1e6 * median_seconds(lambda: dist.all_reduce(row), 200)
    return 1e6 * median_seconds(lambda: dist.recv(row, 0) if rank else dist.send(row, 1), 200)


def measure(tensor: int, stages: int) -> None:
    rank, world = _ranks.join()
    _library.load_ops()
    pf.load(MODEL)  # Imports and downloads are not the model's memory.
    before = reset_peak()
    model = pf.load(MODEL, "auto", "cpu", 1, tensor_parallel=tensor, pipeline_parallel=stages)
    peak = megabytes("VmHWM") - before
    weights = sum(int(w.size) * w.element_size() for w in model._loaded.weights) / 2**20
    figures = {
        "memory": [weights, peak],
        "speeds": [speed(model, *workload) for workload in WORKLOADS],
        "collective": f"{collective_microseconds(tensor):.0f}" if world > 1 else "",
    }
    if rank == 0:
        Path("figures").write_text(json.dumps(figures))


def run(tensor: int, stages: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder, call = Path(name), f"measure({tensor}, {stages})"
        (folder / "rank.py").write_text(f"from benchmarks.split_model import measure\n{call}\n")
        done = launch(folder, "rank.py", ranks=tensor * stages)
        if done.returncode != 0:
            raise RuntimeError(done.stdout)
        return json.loads((folder / "figures").read_text())


def main() -> None:
    use_drafts(False)
    found = {name: run(*split) for name, split in SPLITS.items()}

    def beside_one_rank(figures: dict[str, Any], key: str) -> list[str]:
        pairs = zip(figures[key], found["One rank"][key], strict=True)
        return [f"{value:.0f} ({value / alone:.2f}x)" for value, alone in pairs]

    print(f"{MODEL}, one thread a rank, gloo on the loopback address, {processor()}")
    speeds = [f"Tokens/s, batch {rows}, beam {beams}" for rows, beams in WORKLOADS]
    print_table(
        ["Split", *speeds, "Rank 0's weights, MB", "Its peak in loading, MB", "A collective, us"],
        [
            [name, *beside_one_rank(f, "speeds"), *beside_one_rank(f, "memory"), f["collective"]]
            for name, f in found.items()
        ],
        "A ratio is the figure divided by one rank's: higher is faster, or more memory.",
    )


if __name__ == "__main__":
    main()
