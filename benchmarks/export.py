"""An exported folder beside eager mode: speed under each way to run it, and its size."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import inference

import paddle_fast as pf

from .common import TRANSLATOR, medians_in_turn, parser_with_threads, print_table, processor

OPTIONS: dict[str, Any] = {"num_beams": 4, "min_new_tokens": 24, "max_new_tokens": 24}
SHAPES, TURNS = [(1, 3), (7, 19), (2, 1)], 21

Engine = Callable[[np.ndarray], list[Any]]


def on_tensors(run: Callable[[list[Any]], Any]) -> Engine:
    return lambda ids: run([paddle.to_tensor(ids), paddle.ones(ids.shape, "int64")])[0].tolist()


def predictor(folder: Path, optimise: bool) -> Engine:
    (graph,) = (path for path in folder.glob("model.*") if path.suffix in (".json", ".pdmodel"))
    config = inference.Config(str(graph), str(folder / "model.pdiparams"))
    config.switch_ir_optim(optimise)
    config.disable_glog_info()
    return on_tensors(inference.create_predictor(config).run)


def main() -> None:
    parser = parser_with_threads(__doc__)
    parser.add_argument("--model", default=TRANSLATOR)
    arguments = parser.parse_args()
    os.environ["PADDLE_FAST_THREADS"] = str(arguments.threads)
    paddle.set_device("cpu")
    model = pf.load(arguments.model)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pf.export(model, folder, **OPTIONS)
        stored = (folder / "model.pdiparams").stat().st_size
        layer, reloaded = paddle.jit.load(str(folder / "model")), pf.load(folder)
        engines: dict[str, Engine] = {
            "eager": lambda ids: model.generate(ids, **OPTIONS).sequences,
            "pf.load": lambda ids: reloaded.generate(ids).sequences,
            "paddle.jit.load": on_tensors(lambda inputs: layer(*inputs)),
            "Paddle Inference": predictor(folder, True),
            "the same, no IR passes": predictor(folder, False),
        }

    machine = f"{processor()}, {arguments.threads} threads"
    rng, rows = np.random.default_rng(0), []
    for shape in SHAPES:
        ids = rng.integers(3, 50, shape)
        jobs = [partial(engine, ids) for engine in engines.values()]
        eager, *others = medians_in_turn(jobs, TURNS)
        same = all(job() == jobs[0]() for job in jobs[1:])
        ratios = [f"{other / eager:.2f}x" for other in others]
        rows.append([f"{shape[0]}x{shape[1]}", f"{1e3 * eager:.0f} ms", *ratios, same])
    print(f"{arguments.model}; {machine}; Paddle {paddle.__version__}")
    caption = "A ratio is the time divided by eager mode's; lower is faster."
    print_table(["Shape", *engines, "Same ids"], rows, caption)
    held = sum(weight.size * weight.element_size() for weight in model._loaded.weights)
    print(f"Weights: {stored / 2**20:.1f} MB in the folder, {held / 2**20:.1f} MB in memory")


if __name__ == "__main__":
    main()
