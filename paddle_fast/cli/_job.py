"""Translates a file: shared among the launcher's ranks, and resumed after a kill."""

from __future__ import annotations

import hashlib
import json
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..base import _digests
from ..engine import _collectives, _ranks
from ..generation._loaded import Loaded
from ..generation._texts import require_tokenizer
from . import _files
from ._journal import Journal
from ._translate import PROBLEMS, Translation, translate


@dataclass(frozen=True)
class Report:
    resumed: int  # lines that an earlier job had finished
    tokens: int  # made by this one
    seconds: float
    problems: dict[str, list[int]]  # the numbers of the lines that have each


def _identity(model: Loaded) -> str:
    """Tells a model from another, and from its own next checkpoint."""
    weights = [_digests.of_tensor(weight) for weight in model.weights]
    return hashlib.sha256(f"{model.description}{model.profile}{weights}".encode()).hexdigest()


def _tokenizer_identity(model: Loaded) -> str:
    tokenizer = require_tokenizer(model.tokenizer, "it cannot read text")
    with tempfile.TemporaryDirectory() as folder:
        digest = hashlib.sha256(repr(tokenizer.save(Path(folder))).encode())
        for path in sorted(Path(folder).iterdir()):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _of_all_ranks(own: dict[str, Any], world: int) -> dict[str, Any]:
    if world == 1:
        return own
    parts = _collectives.gather(np.frombuffer(json.dumps(own).encode(), np.uint8))
    return {key: entry for part in parts for key, entry in json.loads(part.tobytes()).items()}


def _warn_of_unkept_progress(journal: Journal, output: Path | None, rank: int, world: int) -> None:
    """Only the first rank's machine needs the output's folder, so it is easy to miss elsewhere."""
    keeps = _of_all_ranks({str(rank): journal.is_kept}, world)
    if keeps["0"] and (others := [number for number in keeps if not keeps[number]]):
        warnings.warn(
            f"rank(s) {', '.join(others)} cannot keep progress beside {output}, so a resumed job "
            "would do their lines again; each machine needs that folder, and it must be writable",
            stacklevel=1,
        )


def run(
    model: Loaded,
    lines: Sequence[str],
    prefix: str,
    options: Mapping[str, Any],
    output: Path | None,
) -> Report:
    """Every rank has all the lines, and the first writes all the output."""
    rank, world = _ranks.join()
    journal = Journal(output, rank)
    settings: dict[str, Any] = {}
    if journal.is_kept or world > 1:  # Otherwise nothing is compared, and reading all is a waste.
        settings = {"the model": _identity(model), "the tokenizer": _tokenizer_identity(model)}
    settings |= {"the task prefix": prefix, **options}
    if world > 1:
        _collectives.agree({"the input": lines, **settings})
    # An entry serves only the line that it was made from, under the same settings.
    job = json.dumps(settings, sort_keys=True)
    texts = dict(enumerate(lines, 1))
    keys = {n: hashlib.sha256(f"{job}{n} {texts[n]!a}".encode()).hexdigest()[:24] for n in texts}

    with _files.open_output(output if rank == 0 else None) as stream:
        _warn_of_unkept_progress(journal, output, rank, world)
        done = _of_all_ranks(journal.read(), world)
        # Dealt by length, so that the ranks finish together.
        waiting = sorted((n for n in texts if keys[n] not in done), key=lambda n: len(texts[n]))
        share = {n: texts[n] for n in sorted(waiting[rank::world])}
        made: dict[str, Any] = {}
        started = time.perf_counter()
        with tqdm(total=len(share), unit="line", leave=False, disable=None) as progress:
            for finished in translate(model, share, prefix, options):
                entries = {keys[n]: astuple(line) for n, line in finished.items()}
                journal.add(entries)
                made |= entries
                progress.update(len(entries))
                if world > 1:
                    _collectives.require_all_ranks()
        done |= _of_all_ranks(made, world)
        seconds = time.perf_counter() - started
        found = {n: Translation(*done[keys[n]]) for n in texts}
        if rank == 0:
            stream.write("".join(f"{t}\n" for line in found.values() for t in line.texts).encode())
    _of_all_ranks({}, world)  # No journal may go before the output is there.
    journal.remove()
    tokens = sum(found[n].tokens for n in waiting)
    problems = {key: [n for n in found if key in found[n].problems] for key in PROBLEMS}
    return Report(len(texts) - len(waiting), tokens, seconds, problems)
