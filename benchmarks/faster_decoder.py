"""FasterDecoder beside a cached greedy loop in plain Paddle, at Transformer-base size, batch 1."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import paddle

import paddle_fast as pf

from .common import parser_with_threads, print_table, processor, timed, use_drafts

VOCABULARY, SOURCE_LENGTH, STEPS, SENTENCES = 30000, 32, 32, 6


@paddle.no_grad()
def plain_greedy(model: Any, source: Any) -> list[int]:
    """Decodes greedily with the model's parameters in Paddle's own layers."""
    decoder, table = model.transformer.decoder, model.trg_word_embedding.word_embedding.weight
    positions = model.src_pos_embedding(paddle.arange(source.shape[1]))
    memory = model.transformer.encoder(model.src_word_embedding(source) + positions)
    cache, token, made = decoder.gen_cache(memory), paddle.zeros([1, 1], "int64"), []
    for step in range(STEPS):
        position = paddle.full([1], step, "int64")
        x = model.trg_word_embedding(token) + model.trg_pos_embedding(position)
        hidden, cache = decoder(x, memory, cache=cache)
        token = paddle.matmul(hidden, table, transpose_y=True).argmax(-1)
        made.append(token.item())
        if made[-1] == model.eos_id:
            break
    return made


def main() -> None:
    use_drafts(False)
    threads = parser_with_threads(__doc__).parse_args().threads
    os.environ["PADDLE_FAST_THREADS"] = str(threads)
    paddle.base.core.set_num_threads(threads)
    paddle.set_device("cpu")
    paddle.seed(0)

    sizes = VOCABULARY, VOCABULARY, 256, 6, 6, 8, 512, 2048, 0.1, True
    model = pf.FasterDecoder(*sizes, max_out_len=STEPS)
    half = pf.FasterDecoder(*sizes, max_out_len=STEPS, use_fp16_decoder=True)
    half.set_state_dict(model.state_dict())
    model.eval()
    engines: dict[str, Callable[[Any], list[int]]] = {
        "plain Paddle, cached": lambda source: plain_greedy(model, source),
        "FasterDecoder": lambda source: model(source)[0][0, 0].tolist(),
        "FasterDecoder, float16 weights": lambda source: half(source)[0][0, 0].tolist(),
    }
    outputs: dict[str, list[list[int]]] = {name: [] for name in engines}
    seconds = dict.fromkeys(engines, 0.0)
    for turn in range(1 + SENTENCES):
        source = paddle.randint(3, VOCABULARY, [1, SOURCE_LENGTH])
        for name, engine in engines.items():
            started = time.perf_counter()
            made = engine(source)
            if turn > 0:  # The first turn packs the weights.
                seconds[name] += time.perf_counter() - started
                outputs[name].append(made)
            time.sleep(0.25)  # Lets idle threads stop spinning.

    checks = []
    for _ in range(SENTENCES):
        model(source)  # Leaves the processor's caches as a real call finds them.
        checks.append(timed(model._model))

    speeds = {name: sum(map(len, outputs[name])) / seconds[name] for name in engines}
    plain = next(iter(engines))
    print(f"Transformer-base; {processor()}, {threads} threads; Paddle {paddle.__version__}")
    rows = []
    for name, speed in speeds.items():
        same = f"{sum(map(list.__eq__, outputs[name], outputs[plain]))} of {SENTENCES}"
        rows.append([name, f"{speed:.0f}", f"{speed / speeds[plain]:.2f}", same])
    caption = "A ratio is the engine's speed divided by plain Paddle's; higher is faster."
    print_table(["Engine", "Tokens/s", "Speed over plain Paddle", "Same ids as it"], rows, caption)
    check, call = statistics.median(checks), seconds["FasterDecoder"] / SENTENCES
    print(f"Checking the weights for changes: {1e3 * check:.1f} ms, {check / call:.1%} of a call")


if __name__ == "__main__":
    main()
