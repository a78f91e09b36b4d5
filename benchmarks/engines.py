"""Engines side by side. They take turns on a few inputs, so that noise slows all alike."""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from paddle_fast.engine import _core, _library
from paddle_fast.formats._locate import find_folder

from .common import processor

# For each of our precisions, the one of CTranslate2 that it competes with.
RIVALS = {"float32": "float32", "auto": "float32", "int8": "int8", "int8_dynamic": "int8"}


@dataclass
class Tally:
    texts: list[str] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0
    peak: float = 0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def same_as(self, other: Tally) -> str:
        return f"{sum(map(str.__eq__, self.texts, other.texts))} of {len(self.texts)}"


class Engine:
    """A running worker. Engines of one name are one product under different settings."""

    def __init__(
        self,
        name: str,
        python: str,
        kind: str,
        *arguments: object,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        command = [python, "-W", "ignore", "-m", "benchmarks.worker", kind]
        self._process = subprocess.Popen(
            [*command, json.dumps(arguments, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(variables or {})},
        )
        assert self._process.stdout
        self.load_seconds = float(self._process.stdout.readline())
        self.run([["This sentence warms it up."]], 1, 4, Tally())

    def run(
        self, batches: list[list[str]], beams: int, limit: int, tally: Tally, drafts: bool = True
    ) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps([batches, beams, limit, drafts]), file=self._process.stdin, flush=True)
        outputs, seconds, tally.peak = json.loads(self._process.stdout.readline())
        tally.texts += [text for text, _ in outputs]
        tally.tokens += sum(count for _, count in outputs)
        tally.seconds += seconds
        self._process.send_signal(signal.SIGSTOP)  # Its idle threads may spin.

    def __del__(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        self._process.communicate()


def take_turns(
    engines: Sequence[Engine],
    lines: list[str],
    batch: int,
    beams: int,
    limit: int,
    drafts: bool = True,
) -> dict[str, Tally]:
    """For each name, the tally of its fastest settings, with the lowest peak of any."""
    batches = [lines[first : first + batch] for first in range(0, len(lines), batch)]
    tallies = {engine: Tally() for engine in engines}
    per_turn = max(1, 4 // batch)
    for first in range(0, len(batches), per_turn):
        for engine, tally in tallies.items():
            engine.run(batches[first : first + per_turn], beams, limit, tally, drafts)
    best = {}
    for name in dict.fromkeys(engine.name for engine in engines):
        own = [tally for engine, tally in tallies.items() if engine.name == name]
        best[name] = max(own, key=lambda tally: tally.speed)
        best[name].peak = min(tally.peak for tally in own)
    return best


def contest_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help="English sentences, one per line")
    parser.add_argument("--peer-python", required=True, help="a Python that has ctranslate2")
    parser.add_argument("--threads", type=int, default=2)
    return parser


class Contest:
    """Starts paddle_fast and CTranslate2 on one Hugging Face model."""

    def __init__(self, model: str, arguments: argparse.Namespace) -> None:
        self.folder, self._model = find_folder(model), model
        self._python, self.threads = arguments.peer_python, arguments.threads
        self._converted = Path("build", f"{Path(model).name}-ctranslate2")
        if not (self._converted / "tokenizer.json").exists():
            options = ["--model", model, "--output_dir", str(self._converted), "--force"]
            converter = [self._python, "-m", "ctranslate2.converters.transformers"]
            subprocess.run([*converter, *options, "--copy_files", "tokenizer.json"], check=True)
        _library.load_ops()  # Its first build is no part of any figure.

    def ours(self, precision: str) -> Engine:
        """With early stopping, which is the search that CTranslate2 makes."""
        arguments = self.folder, precision, self.threads, True
        return Engine(f"paddle_fast {precision}", sys.executable, "paddle_fast", *arguments)

    def peer(self, precision: str, workers: int = 1, spinning: bool = False) -> Engine:
        """With several workers, each thread takes its own part of a batch."""
        arguments = self._converted, precision, self.threads, workers
        variables = {"OMP_WAIT_POLICY": "active", "OMP_PROC_BIND": "true"} if spinning else {}
        name = f"CTranslate2 {precision}"
        return Engine(name, self._python, "ctranslate2", *arguments, variables=variables)

    def everyone(self) -> list[Engine]:
        """No one setting of CTranslate2 is its fastest for every workload."""
        settings = [(1, False), (1, True), (self.threads, False)]
        peers = [self.peer(p, *each) for p in ("float32", "int8") for each in settings]
        return [*map(self.ours, RIVALS), *peers]

    def __str__(self) -> str:
        code = "import importlib.metadata as m; print(m.version('ctranslate2'))"
        version = subprocess.check_output([self._python, "-c", code], text=True).strip()
        machine = f"{processor()}, {_core.describe()['isa']}, {self.threads} threads"
        return f"{self._model}; {machine}; CTranslate2 {version}"


RATIOS = ["Speed over CTranslate2", "Share of the ceiling"]
COLUMNS = ["Tokens/s", *RATIOS, "Same text as float32", "Peak MB"]
CAPTION = "In both ratios, higher is faster. The share is that of a second run, without drafts."


def result_rows(tallies: dict[str, Tally], shares: dict[str, float]) -> list[list[str]]:
    """A row for each engine. `shares` has the share of the ceiling for each of our precisions."""
    rows = []
    for name, tally in tallies.items():
        product, precision = name.split()
        versus = ["", ""]
        if product == "paddle_fast":
            rival = tallies[f"CTranslate2 {RIVALS[precision]}"]
            versus = [f"{tally.speed / rival.speed:.2f}", f"{shares[precision]:.0%}"]
        same = tally.same_as(tallies["CTranslate2 float32"])
        rows.append([name, f"{tally.speed:.0f}", *versus, same, f"{tally.peak:.0f}"])
    return rows
