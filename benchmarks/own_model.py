"""The swap and FasterGenerator beside a user's cached loop, at Transformer-base size, batch 1."""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

import paddle_fast as pf

from .common import (
    BYTES_PER_WEIGHT,
    megabytes_in_use,
    parser_with_threads,
    print_table,
    processor,
    use_drafts,
)

WIDTH, VOCABULARY, SOURCE_LENGTH, STEPS, TURNS = 512, 30000, 32, 32, 7

Engine = Callable[[Tensor], list[int]]


class OwnModel(nn.Layer):
    """The decoding half of a translation model with a tied head. Its weights are random."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerDecoderLayer(WIDTH, 8, 2048, normalize_before=True)
        self.decoder = nn.TransformerDecoder(layer, 6, nn.LayerNorm(WIDTH))
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(256, WIDTH)

    @paddle.no_grad()
    def loop(self, decoder: Any, paddle_threads: int, memory: Tensor) -> list[int]:
        paddle.base.core.set_num_threads(paddle_threads)
        cache, token, made = decoder.gen_cache(memory), paddle.zeros([1, 1], "int64"), []
        for step in range(STEPS):
            x = self.words(token) * WIDTH**0.5 + self.positions.weight[step]
            hidden, cache = decoder(x, memory, cache=cache)
            token = paddle.matmul(hidden, self.words.weight, transpose_y=True).argmax(-1)
            made.append(token.item())
        return made

    def fused(self, precision: str) -> Engine:
        parts = self.decoder, self.words, self.words, self.positions
        search = pf.FasterGenerator(*parts, 0, None, WIDTH**0.5, precision=precision)
        return lambda memory: search.generate(memory, max_new_tokens=STEPS).sequences[0][0]


def main() -> None:
    use_drafts(False)
    threads = parser_with_threads(__doc__).parse_args().threads
    os.environ["PADDLE_FAST_THREADS"] = str(threads)
    paddle.set_device("cpu")
    paddle.seed(0)
    model = OwnModel()
    model.eval()
    memories = [paddle.randn([1, SOURCE_LENGTH, WIDTH]) for _ in range(TURNS)]

    # Paddle starts with one thread; the user's loop gets whichever count serves it better.
    loops: dict[str, Engine] = {
        f"plain, {n}": functools.partial(model.loop, model.decoder, n) for n in (1, threads)
    }
    for engine in (*loops.values(), model.fused("float32")):
        engine(memories[0])  # What a process needs only once is not counted as an engine's memory.
    engines: dict[str, Engine] = {**loops}
    memory_columns: dict[str, list[str]] = {}

    def add(name: str, engine: Engine, packed_bytes: float) -> None:
        before = megabytes_in_use()
        engine(memories[0])
        added = megabytes_in_use() - before
        engines[name] = engine
        memory_columns[name] = [f"{added:.0f}", f"{packed_bytes / 2**20:.0f}"]

    in_decoder = sum(p.size for p in model.decoder.parameters() if p.ndim == 2)
    for precision in (None, "float16"):
        swapped = functools.partial(model.loop, pf.accelerate(model.decoder, precision), threads)
        size = BYTES_PER_WEIGHT[precision] if precision else 0
        add(f"swap, {precision or 'in place'}", swapped, in_decoder * size)
    for precision in ("float32", "float16", "int8"):
        size = BYTES_PER_WEIGHT[precision]
        add(f"fused, {precision}", model.fused(precision), (in_decoder + VOCABULARY * WIDTH) * size)

    seconds: dict[str, list[float]] = {name: [] for name in engines}
    outputs: dict[str, list[list[int]]] = {name: [] for name in engines}
    for memory in memories:
        for name, engine in engines.items():
            time.sleep(0.25)  # Lets idle threads stop spinning.
            started = time.perf_counter()
            outputs[name].append(engine(memory))
            seconds[name].append(time.perf_counter() - started)
    speeds = {name: STEPS / statistics.median(times) for name, times in seconds.items()}
    plain = max(loops, key=lambda name: speeds[name])
    rows: list[list[object]] = [["plain Paddle, cached", f"{speeds[plain]:.0f}", "", "", "", ""]]
    for name, columns in memory_columns.items():
        same = f"{sum(map(list.__eq__, outputs[name], outputs[plain]))} of {TURNS}"
        speed_up = f"{speeds[name] / speeds[plain]:.2f}x"
        rows.append([name, f"{speeds[name]:.0f}", speed_up, same, *columns])
    print(f"Transformer-base; {processor()}, {threads} threads; Paddle {paddle.__version__}")
    header = ["Engine", "Tokens/s", "Speed-up", "Same ids", "MB added", "MB of packed matrices"]
    caption = "A speed-up is the engine's speed divided by plain Paddle's; higher is faster."
    print_table(header, rows, caption)


if __name__ == "__main__":
    main()
