"""t5-small on real sentences: paddle_fast beside CTranslate2.

The engines take turns on a few sentences at a time, so that a noisy machine slows all alike.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from paddle_fast.models._locate import find_folder
from paddle_fast.ops import _core

from .common import T5_PREFIX, print_table, processor, sample_lines

MODEL = "google-t5/t5-small"
CONVERTED = Path("build/t5-small-ctranslate2")
BASELINE = "CTranslate2 float32"

# Batch and beam. Batch 1 comes first, because peak memory never falls.
WORKLOADS = [(1, 1), (1, 4), (32, 4)]


@dataclass
class Tally:
    texts: list[str] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0
    peak: float = 0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Engine:
    def __init__(self, python: str, *arguments: object) -> None:
        command = [python, "-W", "ignore", "-m", "benchmarks.translator", *map(str, arguments)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.run([[f"{T5_PREFIX}This sentence warms it up."]], 1, Tally())

    def run(self, batches: list[list[str]], beams: int, tally: Tally) -> None:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([batches, beams]), file=self._process.stdin, flush=True)
        outputs, seconds, tally.peak = json.loads(self._process.stdout.readline())
        tally.texts += [text for text, _ in outputs]
        tally.tokens += sum(count for _, count in outputs)
        tally.seconds += seconds
        time.sleep(0.25)  # Lets its idle threads stop spinning.

    def close(self) -> None:
        self._process.communicate()


def prepare_peer(python: str) -> str:
    """Converts the checkpoint if need be, and returns CTranslate2's version."""
    if not (CONVERTED / "tokenizer.json").exists():
        options = ["--model", MODEL, "--output_dir", str(CONVERTED), "--force"]
        converter = [python, "-m", "ctranslate2.converters.transformers"]
        subprocess.run([*converter, *options, "--copy_files", "tokenizer.json"], check=True)
    code = "import importlib.metadata as m; print(m.version('ctranslate2'))"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def measure(
    engines: dict[str, Engine], lines: list[str], batch: int, beams: int
) -> list[list[str]]:
    ordered = sorted(lines, key=len)
    batches = [ordered[first : first + batch] for first in range(0, len(ordered), batch)]
    tallies = {name: Tally() for name in engines}
    per_turn = max(1, 8 // batch)
    for first in range(0, len(batches), per_turn):
        for name, engine in engines.items():
            engine.run(batches[first : first + per_turn], beams, tallies[name])
    base = tallies[BASELINE]
    return [
        [
            f"batch {batch}, " + ("greedy" if beams == 1 else f"beam {beams}"),
            name,
            f"{tally.speed:.0f}",
            f"{tally.speed / base.speed:.2f}",
            f"{sum(map(str.__eq__, tally.texts, base.texts))} of {len(lines)}",
            f"{tally.peak:.0f}",
        ]
        for name, tally in tallies.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="English sentences, one per line")
    parser.add_argument("--peer-python", required=True, help="a Python that has ctranslate2")
    parser.add_argument("--sentences", type=int, default=32, help="of the first 1,000")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    lines = [T5_PREFIX + line for line in sample_lines(arguments.text, arguments.sentences)]
    version = prepare_peer(arguments.peer_python)
    ours = sys.executable, "paddle_fast", find_folder(MODEL)
    peer = arguments.peer_python, "ctranslate2", CONVERTED
    engines = {
        "paddle_fast auto": Engine(*ours, "auto", arguments.threads),
        "paddle_fast float32": Engine(*ours, "float32", arguments.threads),
        BASELINE: Engine(*peer, "float32", arguments.threads),
        "CTranslate2 int8": Engine(*peer, "int8", arguments.threads),
    }
    rows = [row for workload in WORKLOADS for row in measure(engines, lines, *workload)]
    for engine in engines.values():
        engine.close()
    print(
        f"{MODEL}; {processor()}, {_core.describe()['isa']}, {arguments.threads} threads; "
        f"CTranslate2 {version}"
    )
    columns = ["Tokens/s", f"x {BASELINE}", "Same text as it", "Peak MB above import"]
    print_table(["Workload", "Engine", *columns], rows)


if __name__ == "__main__":
    main()
