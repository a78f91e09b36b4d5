"""PaddleNLP's t5-small object before and after `accelerate`, and the memory that its folders take.

It needs PaddleNLP on the path, as `make bench` puts it there.
"""

from __future__ import annotations

import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import paddle
import tokenizers

import paddle_fast as pf

from . import common
from .ceilings import Ceilings
from .paddlenlp_models import download, t5_small

TARGET = 8
# Each form's arguments of save_pretrained, and the most that its peak may be.
FORMS = {"safetensors": ({"safe_serialization": True}, 1.3), "pdparams": ({}, 2.1)}
SEARCHES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "4 beams": {"decode_strategy": "beam_search", "num_beams": 4},
}


def peak_of_load(folder: str) -> float:
    """Runs in a new process, whose heap has no free pages to hide the load in."""
    pf.load_ops()
    before = common.reset_peak()
    pf.load(folder, "float32")
    return common.megabytes("VmHWM") - before


def print_memory(model: Any) -> None:
    weights, rows = 4 * sum(int(p.size) for p in model.parameters()) / 2**20, []
    for form, (arguments, most) in FORMS.items():
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder, **arguments)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak = pool.submit(peak_of_load, folder).result()
        rows.append([form, f"{weights:.0f}", f"{peak:.0f}", f"{peak / weights:.2f}x", f"{most}x"])
    header = ["Folder", "Weights, MB", "Peak that load adds, MB", "Peak over weights", "Target"]
    common.print_table(header, rows)


def main() -> None:
    parser = common.parser_with_threads(__doc__)
    parser.add_argument("text", type=Path, help="English sentences, one a line")
    parser.add_argument("--lines", type=int, default=12)
    arguments = parser.parse_args()
    paddle.base.core.set_num_threads(arguments.threads)
    tokenizer = tokenizers.Tokenizer.from_file(str(download(common.TRANSLATOR) / "tokenizer.json"))
    lines = common.sample_lines(arguments.text, arguments.lines)
    sources = [paddle.to_tensor([tokenizer.encode(common.T5_PREFIX + s).ids]) for s in lines]
    models = [t5_small(), pf.accelerate(t5_small()), pf.accelerate(t5_small(), "float32")]

    def job(model: Any, search: dict[str, Any]) -> Callable[[], list[list[int]]]:
        return lambda: [
            model.generate(s, max_new_tokens=128, **search)[0][0].tolist() for s in sources
        ]

    ceilings, rows = Ceilings(download(common.TRANSLATOR), arguments.threads), []
    for name, search in SEARCHES.items():
        jobs = [job(model, search) for model in models]
        expected, *found = (run() for run in jobs)
        tokens, seconds = sum(map(len, expected)), common.medians_in_turn(jobs, 5)
        speeds = [f"{tokens / s:.0f} ({seconds[0] / s:.1f}x)" for s in seconds]
        read, beams = sum(s.shape[1] for s in sources), search.get("num_beams", 1)
        least = ceilings.seconds("auto", read, tokens, beams=beams)
        rows.append(
            [name, *speeds, f"{seconds[0] / least:.1f}x", all(ids == expected for ids in found)]
        )
    print(f"PaddleNLP's t5-small at batch 1, on {common.processor()}")
    header = ["Tokens/s", "PaddleNLP", "accelerate", "accelerate, float32", "Ceiling", "Same ids"]
    common.print_table(header, rows, f"The target for accelerate is {TARGET}x. {ceilings}")
    print_memory(models[0])


if __name__ == "__main__":
    main()
