"""The swap beside the original decoder, in a user's own Python loop, at Transformer-base size."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from typing import Any

import paddle
from paddle import nn

import paddle_fast as pf

from .common import print_table, processor

WIDTH, SOURCE_LENGTH, STEPS, TURNS = 512, 32, 32, 3


@paddle.no_grad()
def run(decoder: Any, inputs: list[Any], memory: Any, gather: bool) -> tuple[float, Any]:
    """Seconds per step, and the last output. With `gather`, as a beam search reorders its cache."""
    keep = paddle.ones([memory.shape[0], 1, 1, SOURCE_LENGTH], "bool")
    order = paddle.arange(memory.shape[0]).flip(0)
    cache = decoder.gen_cache(memory)
    time.sleep(0.25)  # Lets idle threads stop spinning.
    started = time.perf_counter()
    for x in inputs:
        output, cache = decoder(x, memory, None, keep, cache)
        if gather:
            cache = [(own._make(t.gather(order) for t in own), static) for own, static in cache]
    return (time.perf_counter() - started) / len(inputs), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    os.environ["PADDLE_FAST_THREADS"] = str(threads)
    paddle.set_device("cpu")
    paddle.seed(0)
    layer = nn.TransformerDecoderLayer(WIDTH, 8, 2048, normalize_before=True)
    plain = nn.TransformerDecoder(layer, 6, nn.LayerNorm(WIDTH))
    plain.eval()
    fast = pf.accelerate(plain)

    # Paddle starts with one thread; the original gets whichever count serves it better.
    engines = [(plain, 1), (plain, threads), (fast, 1)]
    rows = []
    for batch, gather in [(1, False), (4, True), (32, False)]:
        memory = paddle.randn([batch, SOURCE_LENGTH, WIDTH])
        inputs = [paddle.randn([batch, 1, WIDTH]) for _ in range(STEPS)]
        seconds: list[list[float]] = [[] for _ in engines]
        for _ in range(TURNS):
            outputs = []
            for times, (decoder, paddle_threads) in zip(seconds, engines, strict=True):
                paddle.base.core.set_num_threads(paddle_threads)
                step, output = run(decoder, inputs, memory, gather)
                times.append(step)
                outputs.append(output)
        *originals, ours = (1e3 * statistics.median(times) for times in seconds)
        error = ((outputs[-1] - outputs[0]).abs().max() / outputs[0].abs().max()).item()
        label = f"{batch}, cache gathered" if gather else batch
        best = min(originals)
        rows.append([label, f"{best:.1f}", f"{ours:.1f}", f"{ours / best:.2f}", f"{error:.0e}"])
    print(f"Transformer-base; {processor()}, {threads} threads; Paddle {paddle.__version__}")
    print_table(["Batch", "Original, ms/step", "Swap, ms/step", "Ratio", "Relative error"], rows)


if __name__ == "__main__":
    main()
