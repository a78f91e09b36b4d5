"""A greedy step at batch 1 with 8 experts in every decoder layer, beside the dense model's."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import numpy as np
import paddle

import paddle_fast as pf

from .common import medians_in_turn, parser_with_threads, print_table, processor, use_drafts

# These are the sizes of t5-small's decoder.
WIDTH, INNER, HEADS, LAYERS, VOCABULARY = 512, 2048, 8, 6, 32128
EXPERTS, STEPS, TURNS, TARGET = 8, 64, 9, 1.2


def decoder(chosen: int) -> Any:
    """Returns a random decoder that uses `chosen` experts for a token, or a dense one for 0."""
    rng, copies = np.random.default_rng(0), EXPERTS if chosen else 1

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * WIDTH**-0.5

    w = [np.zeros((1, 1), np.float32)] * 39
    w[0] = w[3] = w[8] = np.ones((LAYERS, WIDTH), np.float32)
    w[1], w[12] = normal(LAYERS, WIDTH, 3, WIDTH), w[0][0]
    for entry in (2, 4, 5, 6, 7):
        w[entry] = normal(LAYERS, WIDTH, WIDTH)
    w[9], w[11] = normal(LAYERS, copies, WIDTH, INNER), normal(LAYERS, copies, INNER, WIDTH)
    w[13], w[14] = normal(VOCABULARY, WIDTH) * WIDTH**0.5, normal(VOCABULARY, WIDTH)
    w[15] = normal(HEADS, 32)
    if chosen:
        w[30] = normal(LAYERS, WIDTH, EXPERTS)
    return pf.FTT5Decoding(
        *(w, None, HEADS, WIDTH // HEADS, INNER, WIDTH, WIDTH, LAYERS, 0, 1, VOCABULARY),
        num_expert=EXPERTS,
        moe_layer_index=list(range(LAYERS if chosen else 0)),
        moe_k=chosen,
    )


def main() -> None:
    use_drafts(False)
    arguments = parser_with_threads(__doc__).parse_args()
    os.environ["PADDLE_FAST_THREADS"] = str(arguments.threads)
    paddle.set_device("cpu")
    memory = paddle.to_tensor(np.random.default_rng(1).standard_normal((1, 24, WIDTH), np.float32))
    models = {"dense": decoder(0), **{f"{EXPERTS} experts, moe_k={k}": decoder(k) for k in (1, 2)}}
    # The penalty keeps the tokens, and with them the experts, changing.
    search = 1, STEPS, 0, 0, 0, 1, 0, None, 100.0, STEPS, 0, memory, [24], False, False
    jobs = [partial(model, *search) for model in models.values()]
    seconds = medians_in_turn(jobs, TURNS, warm_up=1)  # The first turn packs the weights.
    steps = {name: whole / STEPS for name, whole in zip(models, seconds, strict=True)}
    print(f"t5-small's decoder, random float32 weights; {processor()}, {arguments.threads} threads")
    rows = [[name, f"{1e3 * s:.2f} ms", f"{s / steps['dense']:.2f}x"] for name, s in steps.items()]
    caption = f"Lower is faster. The target for moe_k=1 is at most {TARGET}x."
    print_table(["Model", "Step", "Time over the dense model's"], rows, caption)


if __name__ == "__main__":
    main()
