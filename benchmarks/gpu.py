"""The CUDA back end beside the same model in torch. Needs nvcc and torch, but no Paddle.

Weights are seeded random numbers and there is no end token, so every output has the full length.
"""

from __future__ import annotations

import argparse
import collections
import functools
import json
import re
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paddle_fast.base._config import Config
from paddle_fast.engine._description import Matrix, Record, serialise
from paddle_fast.families import _t5, _transformer
from paddle_fast.families._spelling import Spelling

from .common import median_seconds, print_table
from .driver import Core, build_for_gpu, packed
from .torch_baseline import TorchModel

BEAMS, LENGTH, HEAD_SIZE = 4, 32, 64


def t5(heads: int, layers: int, vocabulary: int) -> list[Record]:
    width = HEAD_SIZE * heads
    sizes = {"d_model": width, "d_kv": HEAD_SIZE, "d_ff": 4 * width, "vocab_size": vocabulary}
    sizes |= {"num_heads": heads, "num_layers": layers}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps({"model_type": "t5", **sizes}))
        return _t5.describe(Config(path), Spelling(paddle_layout=False))


def transformer(heads: int, layers: int, vocabulary: int) -> list[Record]:
    width = HEAD_SIZE * heads

    def stack(side: str, cross_heads: int | None) -> list[Record]:
        layer = _transformer.LayerSettings(width, heads, 4 * width, cross_heads=cross_heads)
        norm = _transformer.layer_norm(side, width, 1e-5)
        return _transformer.stack(f"{side}.", [layer] * layers, norm)

    stacks = stack("encoder", None), stack("decoder", heads)
    # The last id is the padding, which no input holds.
    return _transformer.translation_model(*stacks, (vocabulary,) * 2, 256, True, vocabulary - 1)


def random_tensors(records: list[Record]) -> dict[str, np.ndarray]:
    rng, tensors = np.random.default_rng(0), {}
    for weight in serialise(records, join_qkv=False)[1]:
        (name,), (shape,) = weight.names, weight.shapes
        spread = weight.inputs**-0.5 if isinstance(weight, Matrix) else 0.1
        if name.endswith(".q.weight"):  # T5 scales its attention scores only in this weight.
            spread /= 8
        is_gain = len(shape) == 1 and name.endswith("weight")
        values = is_gain + spread * rng.standard_normal(shape, np.float32)
        tensors[name] = values.astype(np.float16).astype(np.float32)
    return tensors


class CachingCore(Core):
    """Reuses a call's memory in the next, as Paddle's allocator does."""

    def __init__(self, library: Path, runtime: Path) -> None:
        super().__init__(library, runtime)
        self.buffers: dict[Any, Any] = {}
        self.requests = 0

    def empty(self, shape: Any, dtype: Any) -> Any:
        self.requests += 1
        key = self.requests, tuple(shape), dtype
        if key not in self.buffers:
            self.buffers[key] = super().empty(shape, dtype)
        return self.buffers[key]

    def search(self, model: Any, source: np.ndarray, steps: int) -> np.ndarray:
        """The summed log-probability of each row's best hypothesis."""
        self.requests = 0
        fields = {"rule": "hugging_face", "beams": BEAMS, "returned": 1, "max_new_tokens": steps}
        fields |= {"start_id": 0, "fill_id": 0}
        ids, _, scores, *_ = self.generate(model, {"source": source}, fields)
        assert ids.read().shape == (len(source), 1, steps)
        return scores.read()[:, 0]


def print_profile(work: Callable[[], Any]) -> None:
    """Kernels overlap, so each is charged the time from the previous one's end to its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    charged = collections.defaultdict(list)
    for before, event in zip(events, events[1:], strict=False):  # noqa: RUF007
        name = re.sub(r"void |pf::cuda::|\(anonymous namespace\)::", "", event.name)
        charged[name.split("(")[0][:48]].append(event.time_range.end - before.time_range.end)
    rows = sorted(charged.items(), key=lambda item: -sum(item[1]))
    print_table(
        ["Kernel", "Launches", "Median us", "Total ms"],
        [[n, len(t), f"{statistics.median(t):.1f}", f"{sum(t) / 1e3:.2f}"] for n, t in rows[:16]],
    )


def torch_speeds(model: TorchModel, source: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Returns the seconds in eager mode and as one CUDA graph, and the scores."""
    ids = torch.tensor(source, device="cuda")
    eager = median_seconds(lambda: model.search(ids, BEAMS, LENGTH)[0].cpu(), 3, warm_up=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        made, scores = model.search(ids, BEAMS, LENGTH)

    def replay() -> None:
        ids.copy_(torch.from_numpy(source))
        graph.replay()
        made.cpu()

    return eager, median_seconds(replay, 10, warm_up=2), scores.cpu().numpy()


def measure(records: list[Record], precision: str, profile: bool) -> list[list[object]]:
    tensors, core = random_tensors(records), CachingCore(*build_for_gpu())
    rows: list[list[object]] = []
    model = packed(core, records, tensors, precision)
    baseline = TorchModel(records, tensors, "cuda")
    for batch in (1, 32):
        source = np.random.default_rng(batch).integers(2, 29999, (batch, LENGTH))
        core.buffers.clear()
        generate = functools.partial(core.search, model, source, LENGTH)
        ours = median_seconds(generate, 20, warm_up=2)
        if profile:
            print_profile(generate)
        eager, graphed, expected = torch_speeds(baseline, source)
        # Float32 keys and values: the output once per beam, and the source once per sentence.
        widths = sum(
            f["heads"] * f["head_size"] for kind, f in records if kind == "cross_attention"
        )
        cache = 2 * 4 * widths * batch * LENGTH * (BEAMS + 1)
        stored = sum(buffer.size for buffer in model[1])
        used = stored + sum(buffer.size for buffer in core.buffers.values())
        speeds = [f"{batch * LENGTH / seconds:,.0f}" for seconds in (ours, graphed, eager)]
        gap = np.abs(generate() / expected - 1).max()
        rows.append(
            [batch, *speeds, f"{gap:.0e}", f"{used / 1e6:.0f}", f"{(stored + cache) / 1e6:.0f}"]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also list the kernels' times")
    parser.add_argument(
        "--precision", default="float16", help="of our weights; torch's are float16"
    )
    arguments = parser.parse_args()
    models = {"T5-base": t5(12, 12, 32128), "Transformer-base": transformer(8, 6, 30000)}
    rows = [
        [name, *row]
        for name, records in models.items()
        for row in measure(records, arguments.precision, arguments.profile)
    ]
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}; {arguments.precision}, "
        f"beam {BEAMS}, {LENGTH} tokens in and out; output tokens/s"
    )
    engines = ["paddle_fast", "torch, CUDA graph", "torch, eager"]
    print_table(
        ["Model", "Batch", *engines, "Score gap", "MB used", "MB of weights and cache"], rows
    )


if __name__ == "__main__":
    main()
