"""The least time that a model's matrix products can take on this machine."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from custom_ops import build
from paddle_fast.engine import _core
from paddle_fast.engine._description import Linear
from paddle_fast.families._registry import read_checkpoint

from .common import BYTES_PER_WEIGHT
from .engines import PEERS, Comparison, Engine, take_turns


def count_weights(folder: Path) -> tuple[int, int]:
    """Returns the number of weights that a source token meets, and that a new token meets."""
    stacks: list[Counter[str]] = []
    for kind, fields in read_checkpoint(folder).records:
        if kind == "stack":
            stacks.append(Counter())
        for key, part in fields.items():
            if isinstance(part, Linear):
                role = "memory" if kind == "cross_attention" and key in ("k", "v") else kind
                stacks[-1][role] += part.weight.inputs * sum(part.weight.outputs)
    first, last = stacks[0], stacks[-1]
    return first.total() - first["head"] + last["memory"], last.total() - last["memory"]


class Ceilings:
    def __init__(self, folder: Path, threads: int) -> None:
        self._source, self._step = count_weights(folder)
        self._bytes = {name: int(self._step * size) for name, size in BYTES_PER_WEIGHT.items()}
        sizes = sorted(set(self._bytes.values()), reverse=True)
        isa = _core.describe()["isa"].replace("bf16", "vnni")  # Those two are one build.
        command = build.cpp_command(build.isa_flags(isa))
        with tempfile.TemporaryDirectory() as temporary:
            program = f"{temporary}/ceilings"
            build.run([*command, str(Path(__file__).with_suffix(".cc")), "-pthread", "-o", program])
            figures = build.run([program, str(threads), *map(str, sizes)])
        self._floats, self._integers, *seconds = map(float, figures.split())
        self._read = dict(zip(sizes, seconds, strict=True))
        # VNNI takes four 8-bit inputs in the time of two 16-bit ones.
        dynamic = self._integers * (2 if isa.endswith("vnni") else 1)
        self._rates = {"int8": self._integers, "int8_dynamic": dynamic}

    def seconds(
        self, precision: str, sources: int, tokens: int, batch: int = 1, beams: int = 1
    ) -> float:
        """Returns the least time if each token takes a step that reads and uses every weight."""
        rate = self._rates.get(precision, self._floats)
        per_token = max(self._read[self._bytes[precision]] / batch, beams * self._step / rate)
        return sources * self._source / rate + tokens * per_token

    def __str__(self) -> str:
        reads = ", ".join(
            f"{size / 1e6:.0f} MB at {size / seconds / 1e9:.0f} GB/s"
            for size, seconds in self._read.items()
        )
        return (
            f"Ceilings: {self._floats / 5e8:.0f} GFLOP/s, {self._integers / 5e8:.0f} in 16-bit "
            f"integers; a step's weights are read bare, {reads}."
        )


def shares_of_ceiling(
    comparison: Comparison,
    engines: Sequence[Engine],
    lines: list[str],
    sources: int,
    batch: int,
    beams: int,
    limit: int,
) -> dict[str, float]:
    """Returns our speed divided by the ceiling's, for each precision, on `sources` input tokens.

    Drafts are off, since with them one read of the weights makes several tokens. The bare loops run
    before and after, and the faster counts, since other load can only lower a measured ceiling.
    """
    before = Ceilings(comparison.folder, comparison.threads)
    results = take_turns(engines[: len(PEERS)], lines, batch, beams, limit, drafts=False)
    after = Ceilings(comparison.folder, comparison.threads)
    print(before, after, sep="\n")
    shares = {}
    for precision, result in zip(PEERS, results.values(), strict=True):
        work = precision, sources, result.tokens, batch, beams
        shares[precision] = min(before.seconds(*work), after.seconds(*work)) / result.seconds
    return shares
