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
from typing import Any

from paddle_fast.engine import _core, _library
from paddle_fast.formats._locate import find_folder

from .common import parser_with_threads, processor

# Each of our precisions is compared with this precision of CTranslate2.
PEERS = {"float32": "float32", "auto": "float32", "int8": "int8", "int8_dynamic": "int8"}


@dataclass
class Result:
    texts: list[str] = field(default_factory=list)
    ids: list[list[int]] = field(default_factory=list)
    seconds: float = 0
    peak: float = 0

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def same_as(self, other: Result) -> str:
        """Compares ids, since the engines write unknown tokens and spaces differently."""
        return f"{sum(map(list.__eq__, self.ids, other.ids))} of {len(self.ids)}"


class Worker:
    """A process that answers each JSON line with one, and is stopped between requests."""

    def __init__(
        self,
        python: str,
        module: str,
        kind: str,
        arguments: object,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        command = [python, "-W", "ignore", "-m", f"benchmarks.{module}", kind]
        self._process = subprocess.Popen(
            [*command, json.dumps(arguments, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(variables or {})},
        )
        self.load_seconds: float = self._answer()

    def ask(self, *request: object) -> Any:
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"the worker {self._process.args!r} ended without an answer")
        self._process.send_signal(signal.SIGSTOP)  # Its idle threads may spin.
        return json.loads(line)

    def __del__(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        self._process.communicate()


class Engine(Worker):
    """Goes from text to text. Engines that share a name differ only in their settings."""

    def __init__(
        self,
        name: str,
        python: str,
        kind: str,
        *arguments: object,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(python, "worker", kind, arguments, variables)
        self.name = name
        # Twice, since our second generation makes the copy that drafts.
        self.run([["This sentence warms it up."]] * 2, 1, 16, Result())

    def run(
        self, batches: list[list[str]], beams: int, limit: int, result: Result, drafts: bool = True
    ) -> None:
        outputs, seconds, result.peak = self.ask(batches, beams, limit, drafts)
        result.texts += [text for text, _ in outputs]
        result.ids += [ids for _, ids in outputs]
        result.seconds += seconds


def take_turns(
    engines: Sequence[Engine],
    lines: list[str],
    batch: int,
    beams: int,
    limit: int,
    drafts: bool = True,
    lines_per_turn: int = 4,
) -> dict[str, Result]:
    """Returns for each name the result of its fastest engine, with the lowest peak of any."""
    batches = [lines[first : first + batch] for first in range(0, len(lines), batch)]
    results = {engine: Result() for engine in engines}
    per_turn = max(1, lines_per_turn // batch)
    for first in range(0, len(batches), per_turn):
        for engine, result in results.items():
            engine.run(batches[first : first + per_turn], beams, limit, result, drafts)
    best = {}
    for name in dict.fromkeys(engine.name for engine in engines):
        own = [result for engine, result in results.items() if engine.name == name]
        best[name] = max(own, key=lambda result: result.speed)
        best[name].peak = min(result.peak for result in own)
    return best


def comparison_parser(description: str | None) -> argparse.ArgumentParser:
    parser = parser_with_threads(description)
    parser.add_argument("text", type=Path, help="English sentences, one per line")
    parser.add_argument("--peer-python", required=True, help="a Python that has ctranslate2")
    return parser


class Comparison:
    """Starts paddle_fast and CTranslate2 on one Hugging Face model."""

    def __init__(self, model: str, arguments: argparse.Namespace) -> None:
        self.folder, self._model = find_folder(model), model
        self._python, self.threads = arguments.peer_python, arguments.threads
        self._converted = Path("build", f"{Path(model).name}-ctranslate2")
        if not (self._converted / "tokenizer.json").exists():
            options = ["--model", model, "--output_dir", str(self._converted), "--force"]
            converter = [self._python, "-m", "ctranslate2.converters.transformers"]
            subprocess.run([*converter, *options, "--copy_files", "tokenizer.json"], check=True)
        _library.load_ops()  # The ops' first build must not count in any figure.

    def ours(self, precision: str) -> Engine:
        """Starts paddle_fast with early stopping, since CTranslate2's search stops early too."""
        arguments = self.folder, precision, self.threads, True
        return Engine(f"paddle_fast {precision}", sys.executable, "paddle_fast", *arguments)

    def peer(self, precision: str, workers: int = 1, spinning: bool = False) -> Engine:
        """With several workers, each thread takes its own part of a batch."""
        arguments = self._converted, precision, self.threads, workers
        variables = {"OMP_WAIT_POLICY": "active", "OMP_PROC_BIND": "true"} if spinning else {}
        name = f"CTranslate2 {precision}"
        return Engine(name, self._python, "ctranslate2", *arguments, variables=variables)

    def all_engines(self) -> list[Engine]:
        """CTranslate2 runs in three settings, since none is the fastest for every workload."""
        settings = [(1, False), (1, True), (self.threads, False)]
        peers = [self.peer(p, *each) for p in ("float32", "int8") for each in settings]
        return [*map(self.ours, PEERS), *peers]

    def __str__(self) -> str:
        code = "import importlib.metadata as m; print(m.version('ctranslate2'))"
        version = subprocess.check_output([self._python, "-c", code], text=True).strip()
        machine = f"{processor()}, {_core.describe()['isa']}, {self.threads} threads"
        return f"{self._model}; {machine}; CTranslate2 {version}"


RATIOS = ["Speed over CTranslate2", "Share of the ceiling"]
COLUMNS = ["Tokens/s", *RATIOS, "Same output as float32", "Peak MB"]
CAPTION = "In both ratios, higher is faster. The share is that of a second run, without drafts."


def result_rows(results: dict[str, Result], shares: dict[str, float]) -> list[list[str]]:
    """A row for each engine. `shares` has the share of the ceiling for each of our precisions."""
    rows = []
    for name, result in results.items():
        product, precision = name.split()
        versus = ["", ""]
        if product == "paddle_fast":
            peer = results[f"CTranslate2 {PEERS[precision]}"]
            versus = [f"{result.speed / peer.speed:.2f}", f"{shares[precision]:.0%}"]
        same = result.same_as(results["CTranslate2 float32"])
        rows.append([name, f"{result.speed:.0f}", *versus, same, f"{result.peak:.0f}"])
    return rows
