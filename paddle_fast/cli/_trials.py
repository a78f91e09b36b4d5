"""Doctor's trials of a device against the CPU. Each returns a finding or raises an error."""

from __future__ import annotations

import functools
import json
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import inference, nn
from safetensors.numpy import save_file

import paddle_fast as pf

from ..base._config import Config
from ..engine._description import serialise
from ..families import _t5
from ..families._spelling import Spelling


@dataclass(frozen=True)
class Size:
    width: int
    heads: int
    layers: int
    vocabulary: int
    batch: int
    length: int  # of the longest source, and of each output


# A batch of five at four beams has over 16 tokens in a step, so cuBLAS does the products.
TINY = Size(width=32, heads=2, layers=1, vocabulary=96, batch=5, length=6)
SMALL = Size(width=512, heads=8, layers=6, vocabulary=32128, batch=32, length=32)  # as t5-small

# A device that reaches this many tokens a second, which is TINY's batch in 10 ms, goes on to SMALL.
_FAST = TINY.batch * TINY.length / 0.010
_TIMING_SECONDS = 0.4  # for each speed

# This is the tolerance for a value of about 1. With every weight of SMALL moved by as much as
# float16 rounds, the worst row's log-probability used a quarter of it.
_TOLERANCE = 0.02

# A beam search's worst row, and the mean of the others, may lie this far per token below the CPU's
# score. A near tie can cost a row its best beam, but helps as often as it harms. Greedy search
# loses 0.1 to 0.2 on average, and arbitrary tokens about 1 at TINY and 5 at SMALL.
_WORST_DEFICIT, _MEAN_DEFICIT = 0.4, 0.04

Speeds = dict[str, float]
Answer = tuple[list[list[int]], list[float]]  # Each row's best ids, and their log-probability.


def _require_close(
    what: str, found: ArrayLike, expected: ArrayLike, tolerance: float = _TOLERANCE
) -> None:
    if not (error := np.abs(np.subtract(found, expected)).max()) <= tolerance:  # NaN too
        raise RuntimeError(
            f"{what} differ from the CPU's by {error:.3g}; rounding explains {tolerance:.2g}"
        )


def _speed(call: Callable[[], object], tokens: int) -> float:
    """Returns tokens a second. `call` must have run before, and must wait for its result."""
    started, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _TIMING_SECONDS:
        call()
        calls += 1
    return calls * tokens / seconds


def _random(shape: tuple[int, ...], spread: float, draw: np.random.Generator) -> np.ndarray:
    """Draws a matrix about 0, or a vector, which is a gain or a bias, about 1."""
    values = draw.standard_normal(shape, np.float32)
    return 1 + values / 8 if len(shape) == 1 else values * np.float32(spread)


def _write_model(size: Size, folder: Path) -> None:
    """Writes a T5 with float16 weights, which every device holds without loss."""
    head = size.width // size.heads
    settings = {"model_type": "t5", "tie_word_embeddings": False, "pad_token_id": 0}
    settings |= {"d_model": size.width, "d_ff": 4 * size.width, "d_kv": head}
    settings |= {"num_heads": size.heads, "num_layers": size.layers, "vocab_size": size.vocabulary}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    draw, tensors = np.random.default_rng(0), {}
    for weight in serialise(
        _t5.describe(Config(folder / "config.json"), Spelling(paddle_layout=False))
    )[1]:
        for name, shape in zip(weight.names, weight.shapes, strict=True):
            # T5 does not scale its attention, and a sharp one would magnify the rounding.
            inputs = shape[-1] * (head if name.endswith(".q.weight") else 1)
            spread = 1 if name == "shared.weight" else inputs**-0.5
            tensors[name] = _random(shape, spread, draw).astype(np.float16)
    tensors["lm_head.weight"][:2] = 0  # The pad and the end token never win, so lengths are fixed.
    save_file(tensors, folder / "model.safetensors")


class _Task:
    """A model on the device and on the CPU, and sources of uneven lengths."""

    def __init__(self, device: str, size: Size, folder: Path) -> None:
        self.size, self.folder = size, folder / f"width {size.width}"
        _write_model(size, self.folder)
        self.model = pf.load(self.folder, device=device)
        self.on_cpu = pf.load(self.folder, device="cpu")
        lengths = size.length - np.arange(size.batch) % 3
        self.mask = (np.arange(size.length) < lengths[:, None]).astype(np.int64)
        self.ids = np.random.default_rng(1).integers(2, size.vocabulary, self.mask.shape)
        self.ids *= self.mask

    def options(self, beams: int) -> dict[str, Any]:
        ranking = {"length_penalty": 0.0} if beams > 1 else {}
        return {"num_beams": beams, "max_new_tokens": self.size.length, **ranking}

    def generate(self, model: pf.Model, beams: int, rows: int, **more: Any) -> Answer:
        found = model.generate(self.ids[:rows], self.mask[:rows], **self.options(beams), **more)
        return [row[0] for row in found.sequences], [row[0] for row in found.scores]

    def score(self, ids: list[list[int]]) -> np.ndarray:
        """Returns the CPU's log-probability of each token."""
        return np.array(self.on_cpu.score(self.ids[: len(ids)], ids, self.mask[: len(ids)]))

    def check(self, beams: int, rows: int, answer: Answer) -> None:
        """Checks an answer by scoring its ids on the CPU, since a near tie may fall either way."""
        (ids, scores), length = answer, self.size.length
        if (lengths := [*map(len, ids)]) != [length] * rows:
            raise RuntimeError(
                f"at beam {beams}, {rows} output(s) of {length} tokens are due, but the lengths "
                f"are {lengths}"
            )
        rescored, tolerance = self.score(ids), _TOLERANCE * math.sqrt(length)
        _require_close(f"the log-probabilities at beam {beams}", scores, rescored.sum(1), tolerance)
        if beams == 1:
            self._check_tokens(ids, rescored)
        else:
            self._check_deficits(beams, rescored.sum(1))

    def _check_tokens(self, ids: list[list[int]], rescored: np.ndarray) -> None:
        """Checks that wherever the CPU would choose another token, the two are nearly tied."""
        rows = len(ids)
        best = self.generate(self.on_cpu, 1, rows)[0]
        while (differs := np.not_equal(best, ids)).any():
            first = differs & (differs.cumsum(1) == 1)
            found, expected = rescored[first], self.score(best)[first]
            _require_close("the log-probabilities of greedy choices", found, expected)
            ends = np.where(differs.any(1), differs.argmax(1) + 1, self.size.length)
            prefixes = [row[:end] for row, end in zip(ids, ends, strict=True)]
            best = self.generate(self.on_cpu, 1, rows, prefix_ids=prefixes)[0]

    def _check_deficits(self, beams: int, rescored: np.ndarray) -> None:
        best = self.generate(self.on_cpu, beams, len(rescored))[1]
        *others, worst = np.sort(best - rescored) / self.size.length
        if worst > _WORST_DEFICIT or sum(others) > _MEAN_DEFICIT * len(others):
            raise RuntimeError(
                f"at beam {beams}, the outputs' log-probabilities are below the CPU's by up to "
                f"{worst:.2g} a token, and by {np.mean([*others, worst]):.2g} on average"
            )

    def measure(self, beams: int, rows: int, call: Callable[[], Answer]) -> Speeds:
        self.check(beams, rows, call())
        name = f"{f'beam {beams}' if beams > 1 else 'greedy'} x{rows}"
        return {name: _speed(call, rows * self.size.length)}

    def export(self) -> Path:
        pf.export(self.model, self.folder / "exported", **self.options(4))
        return self.folder / "exported"


def _timed(trial: Callable[[str, Size, Path], Speeds]) -> Callable[[str, Path], str]:
    """Runs a trial at each size that suits the device. Its first speed must be that of a batch."""

    def run(device: str, folder: Path) -> str:
        for size in (TINY, SMALL):
            speeds = trial(device, size, folder)
            if next(iter(speeds.values())) < _FAST:
                break
        listed = ", ".join(f"{name} {speed:.0f}" for name, speed in speeds.items())
        shape = f"{size.layers} layer(s) of width {size.width}, {size.length} tokens"
        return f"agrees with the CPU; tokens/s: {listed} ({shape})"

    return run


def first_ops(device: str, folder: Path) -> str:
    """Runs a product and a softmax, which need cuBLAS and cuDNN on a GPU, and then a model."""
    values = _random((8, 8), 0.5, np.random.default_rng(0))
    tensor, weights = paddle.to_tensor(values), np.exp(values @ values)
    found = nn.functional.softmax(paddle.matmul(tensor, tensor)).numpy()
    _require_close("Paddle's own results", found, weights / weights.sum(1, keepdims=True))
    task = _Task(device, TINY, folder)
    task.check(1, TINY.batch, task.generate(task.model, 1, TINY.batch))
    name = f" ({paddle.device.cuda.get_device_name()})" if device.startswith("gpu") else ""
    return f"{device}{name} runs Paddle's ops and ours"


@_timed
def generation(device: str, size: Size, folder: Path) -> Speeds:
    task = _Task(device, size, folder)
    speeds: Speeds = {}
    for beams in (1, 4):
        for rows in (size.batch, 1):
            call = functools.partial(task.generate, task.model, beams, rows)
            speeds |= task.measure(beams, rows, call)
    return speeds


def _decode(
    decoder: nn.Layer, arrays: list[np.ndarray], place: paddle.base.libpaddle.Place | None = None
) -> np.ndarray:
    """Runs one step for each position of the target, with the inputs at `place`."""
    memory, mask, *steps = (paddle.to_tensor(array, place=place) for array in arrays)
    cache, outputs = decoder.gen_cache(memory), []
    for step in steps:
        hidden, cache = decoder(step, memory, None, mask, cache)
        outputs.append(hidden)
    return paddle.concat(outputs, 1).numpy()


@_timed
@paddle.no_grad()
def swap(device: str, size: Size, folder: Path) -> Speeds:
    paddle.set_device("cpu")
    draw, shape = np.random.default_rng(0), (size.batch, size.length, size.width)
    layer = nn.TransformerDecoderLayer(size.width, size.heads, 4 * size.width)
    decoder = nn.TransformerDecoder(layer, size.layers)
    decoder.eval()
    for weight in decoder.parameters():
        weight.set_value(_random(tuple(weight.shape), weight.shape[0] ** -0.5, draw))
    mask = np.where(draw.random((size.batch, 1, 1, size.length)) < 0.2, -1e4, 0).astype(np.float32)
    arrays = [_random(shape, 1, draw), mask, *np.split(_random(shape, 1, draw), size.length, 1)]
    expected = _decode(decoder, arrays)
    paddle.set_device(device)
    decoder.to(device)
    # A swap that left the work to Paddle would prove nothing.
    warnings.filterwarnings("error", ".*runs Paddle's own layers")
    swapped, speeds = pf.accelerate(decoder), {}
    # A DataLoader's batches are pinned.
    for place in [
        paddle.CPUPlace(),
        *([paddle.CUDAPinnedPlace()] if device.startswith("gpu") else []),
    ]:
        _require_close(
            f"the outputs for inputs at {place}", _decode(swapped, arrays, place), expected
        )
    for name, stack in {"swapped": swapped, "Paddle's own": decoder}.items():
        call = functools.partial(_decode, stack, arrays)
        _require_close(f"the {name} decoder's outputs", call(), expected)
        speeds[f"{name} x{size.batch}"] = _speed(call, size.batch * size.length)
    return speeds


def _best(ids: np.ndarray, lengths: np.ndarray, scores: np.ndarray) -> Answer:
    rows = zip(ids[:, 0].tolist(), lengths[:, 0], strict=True)
    return [row[:length] for row, length in rows], scores[:, 0].tolist()


@_timed
def jit_load(device: str, size: Size, folder: Path) -> Speeds:
    task = _Task(device, size, folder)
    graph = paddle.jit.load(str(task.export() / "model"))
    inputs = paddle.to_tensor(task.ids), paddle.to_tensor(task.mask)
    return task.measure(4, size.batch, lambda: _best(*(out.numpy() for out in graph(*inputs))))


@_timed
def predictor(device: str, size: Size, folder: Path) -> Speeds:
    task = _Task(device, size, folder)
    exported = task.export()
    (graph,) = (path for path in exported.glob("model.*") if path.suffix in (".json", ".pdmodel"))
    config = inference.Config(str(graph), str(exported / "model.pdiparams"))
    config.disable_glog_info()
    kind, _, number = device.partition(":")
    if kind == "gpu":
        config.enable_use_gpu(256, int(number))
    elif kind != "cpu":
        config.enable_custom_device(kind, int(number))
    engine = inference.create_predictor(config)

    def predict() -> Answer:
        engine.get_input_handle("input_ids").copy_from_cpu(task.ids)
        engine.get_input_handle("attention_mask").copy_from_cpu(task.mask)
        engine.run()
        outputs = map(engine.get_output_handle, engine.get_output_names())
        return _best(*(output.copy_to_cpu() for output in outputs))

    return task.measure(4, size.batch, predict)
