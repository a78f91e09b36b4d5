"""A model behind a service: callers who share its steps, cancel, wait, and repeat a prefix."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import paddle_fast as pf

from .common import (
    CHAT,
    LANGUAGE_MODEL,
    T5_PREFIX,
    TRANSLATOR,
    medians_in_turn,
    parser_with_threads,
    print_table,
    processor,
    sample_lines,
    share_prefixes,
    timed,
)

CALLERS, ROWS, TURNS = 16, 64, 3
LONG, SYSTEM = 4096, 1000
_rng = np.random.default_rng(0)


def random_ids(count: int) -> list[int]:
    """No two calls get the same, so nothing is shared unless a benchmark means it."""
    return _rng.integers(100, 30000, count).tolist()


def forced(tokens: int) -> dict[str, Any]:
    return {"min_new_tokens": tokens, "max_new_tokens": tokens}


def sharing(model: pf.Model, texts: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    def in_batches() -> list[list[list[int]]]:
        batches = (texts[first : first + CALLERS] for first in range(0, len(texts), CALLERS))
        return [row for batch in batches for row in model.generate(batch, **options).sequences]

    def in_threads() -> list[list[list[int]]]:
        with ThreadPoolExecutor(CALLERS) as pool:
            return [
                each.sequences[0] for each in pool.map(partial(model.generate, **options), texts)
            ]

    found = in_batches()
    same, tokens = sum(map(list.__eq__, found, in_threads())), sum(len(row[0]) for row in found)
    batches, threads = medians_in_turn([in_batches, in_threads], TURNS)
    speeds = [f"{tokens / seconds:.0f}" for seconds in (batches, threads)]
    return [*speeds, f"{batches / threads:.2f}", f"{same} of {len(texts)}"]


def seconds_to_stop(model: pf.Model, ids: list[int], options: Mapping[str, Any]) -> float:
    """From `cancel` until the first 10 ms in which the process uses next to no CPU."""
    future = model.submit([ids], **options)
    time.sleep(_rng.uniform(0.3, 0.6))
    cancelled = time.perf_counter()
    if not future.cancel():
        raise RuntimeError("the request ended before it could be cancelled")
    while True:
        now, used = time.perf_counter(), time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return now - cancelled


def longest_wait(model: pf.Model) -> float:
    """For a token of short streams that follow each other, the first of each included."""
    long, times = model.submit([random_ids(LONG)], **forced(1)), []
    time.sleep(0.2)
    times.append(time.perf_counter())
    while not long.done():
        times += (time.perf_counter() for _ in model.stream([random_ids(20)], **forced(8)))
    return max(b - a for a, b in itertools.pairwise(times))


def first_tokens(model: pf.Model) -> list[float]:
    """The seconds to the first token of two requests with one system prompt."""
    system = random_ids(SYSTEM)
    return [timed(lambda: next(model.stream([system + random_ids(20)]))) for _ in range(2)]


def main() -> None:
    parser = parser_with_threads(__doc__)
    parser.add_argument("text", type=Path, help="English sentences, one per line")
    flags = parser.parse_args()
    lines = list(itertools.islice(itertools.cycle(sample_lines(flags.text, ROWS)), ROWS))
    llama, t5 = (
        pf.load(name, device="cpu", threads=flags.threads) for name in (LANGUAGE_MODEL, TRANSLATOR)
    )
    chats, sources = list(map(CHAT.format, lines)), [T5_PREFIX + line for line in lines]
    share_prefixes(False)
    print(f"{processor()}, {flags.threads} threads")
    print_table(
        ["Model", f"Batches of {CALLERS}", f"{CALLERS} callers", "Ratio", "Same ids"],
        [
            ["SmolLM2, up to 64 tokens", *sharing(llama, chats, {"max_new_tokens": 64})],
            ["SmolLM2, 64 tokens each", *sharing(llama, chats, forced(64))],
            ["t5-small, beam 4", *sharing(t5, sources, {"num_beams": 4})],
        ],
        f"Tokens per second over {ROWS} rows. The ratio's target is at least 0.85.",
    )
    work = {
        "SmolLM2, beam search": (llama, 20, {"num_beams": 8, **forced(2000)}),
        f"SmolLM2, a prompt of {LONG}": (llama, LONG, forced(1)),
        "t5-small, beam search": (t5, 20, {"num_beams": 8, **forced(2000)}),
        f"t5-small, a source of {LONG}": (t5, LONG, forced(2000)),
    }
    rows = [
        [
            f"Stopping after cancel: {name}",
            max(seconds_to_stop(model, random_ids(n), options) for _ in range(5)),
            0.1,
        ]
        for name, (model, n, options) in work.items()
    ]
    rows += [
        [
            f"A stream's wait beside {LONG} tokens: {name}",
            max(longest_wait(model) for _ in range(TURNS)),
            0.5,
        ]
        for name, model in [("SmolLM2", llama), ("t5-small", t5)]
    ]
    print_table(["Longest", "Seconds", "Target"], [[a, f"{b:.3f}", c] for a, b, c in rows])
    share_prefixes(True)
    first, second = map(
        statistics.median, zip(*(first_tokens(llama) for _ in range(5)), strict=True)
    )
    print(
        f"With a system prompt of {SYSTEM} tokens, SmolLM2's first token takes {first:.3f} s. In "
        f"the second request it takes {second:.3f} s: {first / second:.0f}x sooner (target: 10x)."
    )


if __name__ == "__main__":
    main()
