"""Translates a file: shared among the launcher's ranks, and resumed after a kill."""

from __future__ import annotations

import hashlib
import itertools
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

from ..base import _digests
from ..engine import _collectives, _ranks
from ..generation._assembly import Translation
from ..generation._loaded import Loaded
from ..generation._texts import require_tokenizer
from ..generation._translation import LINES_AT_ONCE, Translator
from ._code_blocks import CodeBlocks
from ._input import Input
from ._journal import Journal
from ._output import is_replaced

_FIRST_LINES = 64


def _identity(model: Loaded) -> str:
    """Returns a digest of the model that changes with any of its weights."""
    weights = [_digests.of_tensor(weight) for weight in model.weights]
    return hashlib.sha256(f"{model.description}{model.profile}{weights}".encode()).hexdigest()


def _tokenizer_identity(model: Loaded) -> str:
    tokenizer = require_tokenizer(model.tokenizer, "it cannot read text")
    with tempfile.TemporaryDirectory() as folder:
        digest = hashlib.sha256(repr(tokenizer.save(Path(folder))).encode())
        for path in sorted(Path(folder).iterdir()):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _merge_ranks(own: dict[str, Any], world: int) -> dict[str, Any]:
    """Returns the union of every rank's entries, which must be JSON values."""
    if world == 1:
        return own
    parts = _collectives.gather(np.frombuffer(json.dumps(own).encode(), np.uint8))
    return {key: entry for part in parts for key, entry in json.loads(part.tobytes()).items()}


def _warn_of_unkept_progress(journal: Journal, output: Path | None, rank: int, world: int) -> None:
    """Warns of a machine without the output's folder, which would otherwise go unnoticed."""
    keeps = _merge_ranks({str(rank): journal.is_kept}, world)
    if keeps["0"] and (others := [number for number in keeps if not keeps[number]]):
        warnings.warn(
            f"rank(s) {', '.join(others)} cannot keep progress beside {output}, so a resumed job "
            "would do their lines again; each machine needs that folder, and it must be writable",
            stacklevel=1,
        )


class Job:
    """Every rank reads all the lines, and gets all their translations."""

    def __init__(self, model: Loaded, settings: Mapping[str, object], output: Path | None) -> None:
        self.rank, self.world = _ranks.join()
        self.blocks = CodeBlocks()
        self.resumed = 0  # lines that an earlier job had finished
        self.tokens, self.seconds = 0, 0.0  # of this job's own work
        self._output, self._journal = output, Journal(output, self.rank)
        if self._journal.is_kept or self.world > 1:  # Only then are the slow digests compared.
            digests = {"the model": _identity(model), "the tokenizer": _tokenizer_identity(model)}
            settings = {**digests, **settings}
        if self.world > 1:
            _collectives.agree(settings)
        self._digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    def _key(self, number: int, line: str) -> str:
        """An entry serves only the line that it was made from, under the same settings."""
        return hashlib.sha256(f"{self._digest}{number} {line!a}".encode()).hexdigest()[:24]

    def _run_chunk(
        self, translator: Translator, lines: dict[int, str], progress: tqdm[NoReturn]
    ) -> dict[int, Translation]:
        keys = {number: self._key(number, line) for number, line in lines.items()}
        bounds = min(lines), max(lines)
        done = _merge_ranks(self._journal.read(*bounds), self.world)
        # The ranks take turns in order of length, so that they finish together.
        waiting = sorted((n for n in lines if keys[n] not in done), key=lambda n: len(lines[n]))
        share = {n: lines[n] for n in sorted(waiting[self.rank :: self.world])}
        made: dict[str, object] = {}
        started = time.perf_counter()
        for finished in translator.translate(share):
            entries = {keys[n]: list(vars(line).values()) for n, line in finished.items()}
            self._journal.add(*bounds, entries)
            made |= entries
            progress.update(len(entries))
            if self.world > 1:
                _collectives.require_all_ranks()
        done |= _merge_ranks(made, self.world)
        found = {n: Translation(*done[keys[n]]) for n in lines}
        progress.update(len(lines) - len(share))
        self.seconds += time.perf_counter() - started
        self.tokens += sum(found[n].tokens for n in waiting)
        self.resumed += len(lines) - len(waiting)
        return found

    def _run_around_code(
        self, translator: Translator, chunk: dict[int, str], progress: tqdm[NoReturn]
    ) -> dict[int, Translation]:
        code, lines = dict.fromkeys(chunk, ""), {n: s.replace("\r", " ") for n, s in chunk.items()}
        for n in chunk if translator.splits else ():
            code[n], lines[n] = self.blocks.split(n, lines[n])
        found = self._run_chunk(translator, lines, progress)
        return {n: replace(t, texts=[code[n] + s for s in t.texts]) for n, t in found.items()}

    def run(self, translator: Translator, source: Input) -> Iterator[dict[int, Translation]]:
        """Yields the translations in order, a chunk of lines at a time."""
        _warn_of_unkept_progress(self._journal, self._output, self.rank, self.world)
        most = LINES_AT_ONCE * self.world
        # Nobody waits for the first lines of a file that appears only when it is whole.
        least = most if is_replaced(self._output) or self.world > 1 else _FIRST_LINES
        chunks = source.chunks(least, most, prompt=self.world == 1)
        # A bar would get between the lines on a terminal.
        hidden = not self._output and (sys.stdout.isatty() or source.count is None)
        with tqdm(total=source.count, unit="line", leave=False, disable=hidden or None) as progress:
            for chunk in itertools.chain(chunks, [{}]):  # The ranks agree on the end as well.
                if self.world > 1:
                    _collectives.agree({"the input": (source.count, chunk)})
                if chunk:
                    yield self._run_around_code(translator, chunk, progress)

    def finish(self) -> None:
        _merge_ranks({}, self.world)  # No rank may delete its journal before the output is written.
        self._journal.remove()
