"""One engine with a decoder-only model, in a process of its own. It goes from ids to ids.

A request is a JSON line with the name of a method of `Service`, and its arguments.
"""

from __future__ import annotations

import itertools
import json
import pkgutil
import sys
import time
from collections.abc import Iterator
from typing import Any

from .common import share_prefixes, timed, use_drafts


class Decoder:
    """Ours. A peer's class has the same arguments and the same `stream`."""

    def __init__(self, folder: str, name: str, threads: int, **options: Any) -> None:
        from paddle_fast import load

        use_drafts(False)
        share_prefixes(False)
        self._model = load(folder, device="cpu", threads=threads, **options)

    def generate(self, prompts: list[list[int]], steps: int) -> None:
        self._model.generate(prompts, min_new_tokens=steps, max_new_tokens=steps)

    def stream(self, prompts: list[list[int]], steps: int) -> Iterator[list[int]]:
        """Yields each step's greedy tokens, one for each row. No row ends early."""
        tokens = self._model.stream(prompts, min_new_tokens=steps, max_new_tokens=steps)
        for _ in range(steps):
            yield [token.id for token in itertools.islice(tokens, len(prompts))]

    def log_probabilities(self, ids: list[int]) -> list[float]:
        """Those of all the tokens but the first."""
        return self._model.score([ids[:1]], [ids[1:]], [[1]])[0]

    def weight_bytes(self) -> int:
        return sum(
            int(weight.size) * weight.element_size() for weight in self._model._loaded.weights
        )


class Service:
    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def generate(self, prompts: list[list[int]], steps: int) -> float:
        """Returns the seconds of a whole generation."""
        if isinstance(self._decoder, Decoder):
            return timed(self._decoder.generate, prompts, steps)
        return timed(list, self._decoder.stream(prompts, steps))

    def start(self, prompts: list[list[int]], steps: int) -> float:
        """Returns the seconds until the first token of a generation, which `resume` goes on with.

        Our stream hands its first token over at once, so it has made no other by then.
        """
        self._stream = self._decoder.stream(prompts, steps)
        return self.resume(1)

    def resume(self, steps: int) -> float:
        return timed(lambda: [next(self._stream) for _ in range(steps)])

    def quality(self, passages: list[list[int]]) -> tuple[list[float], int]:
        """Returns the log-probabilities of the passages' tokens, and the bytes of all weights."""
        values = [value for ids in passages for value in self._decoder.log_probabilities(ids)]
        return values, self._decoder.weight_bytes()


def main() -> None:
    arguments, settings = json.loads(sys.argv[2])
    started = time.perf_counter()
    service = Service(pkgutil.resolve_name(f"benchmarks.{sys.argv[1]}")(*arguments, **settings))
    print(time.perf_counter() - started, flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(service, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
