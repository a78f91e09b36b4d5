"""The swap beside the original decoder, in a user's own Python loop, at Transformer-base size."""

from __future__ import annotations

import os
import statistics
import time
from typing import Any

import paddle
from paddle import nn

import paddle_fast as pf

from .common import parser_with_threads, print_table, processor

WIDTH, SOURCE_LENGTH, PRECISIONS = 512, 32, (None, "float16", "int8")


@paddle.no_grad()
def run(
    decoder: Any, inputs: list[Any], memory: Any, gather: bool, dense: bool
) -> tuple[float, Any]:
    """Returns the seconds per step and the last output. `gather` reorders the cache as beams do."""
    keep = paddle.ones([memory.shape[0], 1, 1, SOURCE_LENGTH], "bool")
    order = paddle.arange(memory.shape[0]).flip(0)
    cache = decoder.gen_cache(memory)
    if dense:
        cache = [(own, static._make(t.contiguous() for t in static)) for own, static in cache]
    time.sleep(0.25)  # Lets idle threads stop spinning.
    started = time.perf_counter()
    for x in inputs:
        output, cache = decoder(x, memory, None, keep, cache)
        if gather:
            cache = [(own._make(t.gather(order) for t in own), static) for own, static in cache]
    return (time.perf_counter() - started) / len(inputs), output


def main() -> None:
    threads = parser_with_threads(__doc__).parse_args().threads
    os.environ["PADDLE_FAST_THREADS"] = str(threads)
    paddle.set_device("cpu")
    paddle.seed(0)
    layer = nn.TransformerDecoderLayer(WIDTH, 8, 2048, normalize_before=True)
    plain = nn.TransformerDecoder(layer, 6, nn.LayerNorm(WIDTH))
    plain.eval()

    # Paddle starts with one thread; the original gets whichever count serves it better.
    # It copies gen_cache's transposed views at every step, so it is also timed without that.
    engines = [(plain, count, dense) for dense in (False, True) for count in (1, threads)]
    engines += [(pf.accelerate(plain, precision), 1, False) for precision in PRECISIONS]
    rows = []
    for batch, steps, gather, turns in [(1, 32, False, 7), (4, 16, True, 3), (32, 6, False, 3)]:
        memory = paddle.randn([batch, SOURCE_LENGTH, WIDTH])
        inputs = [paddle.randn([batch, 1, WIDTH]) for _ in range(steps)]
        seconds: list[list[float]] = [[] for _ in engines]
        for _ in range(1 + turns):
            outputs = []
            for times, (decoder, paddle_threads, dense) in zip(seconds, engines, strict=True):
                paddle.base.core.set_num_threads(paddle_threads)
                step, output = run(decoder, inputs, memory, gather, dense)
                times.append(step)
                outputs.append(output)
        # The first turn packs the weights.
        step_ms = [1e3 * statistics.median(times[1:]) for times in seconds]
        original, dense_ms = min(step_ms[:2]), min(step_ms[2:4])
        label = f"{batch}, cache gathered" if gather else batch
        for precision, ours, output in zip(PRECISIONS, step_ms[4:], outputs[4:], strict=True):
            error = ((output - outputs[0]).abs().max() / outputs[0].abs().max()).item()
            figures = [f"{ms:.1f}" for ms in (original, dense_ms, ours)]
            rows.append([label, precision, *figures, f"{original / ours:.2f}x", f"{error:.0e}"])
    print(f"Transformer-base; {processor()}, {threads} threads; Paddle {paddle.__version__}")
    columns = ["Original, ms/step", "With a contiguous memory cache", "Swap", "Speed-up"]
    caption = "A speed-up is the original's time divided by the swap's; higher is faster."
    print_table(["Batch", "Precision", *columns, "Relative error"], rows, caption)


if __name__ == "__main__":
    main()
