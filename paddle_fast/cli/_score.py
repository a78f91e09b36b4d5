"""`paddle-fast score`: the log-probability of each target of a parallel file, given its source."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

from ..generation import _problems, _texts
from ..generation._model import Model
from ..generation._task import Task
from ..generation._translation import LINES_AT_ONCE
from . import _flags, _report
from ._input import Input, open_input
from ._output import open_output

_BATCH = 32  # pairs of similar length

Pairs = Mapping[int, tuple[str, str]]  # by line


def _columns(number: int, line: str) -> tuple[str, str]:
    cells = line.split("\t") if line.strip() else ["", ""]
    if len(cells) != 2:
        raise ValueError(
            f"line {number} has {len(cells) - 1} tabs; it needs one, between its source and its "
            "target, unless --target names a file of the targets"
        )
    return cells[0], cells[1]


def _pairs(source: Input, target: Input | None) -> Iterator[Pairs]:
    chunks = source.chunks(_BATCH, LINES_AT_ONCE)
    if target is None:
        yield from ({n: _columns(n, line) for n, line in chunk.items()} for chunk in chunks)
        return
    rule = "the files must have a line for each pair"
    if None not in (source.count, target.count) and source.count != target.count:
        raise ValueError(
            f"{source.name} has {source.count} lines and {target.name} has {target.count}; {rule}"
        )
    targets = target.lines()
    for chunk in chunks:
        pairs = {n: (line, other) for (n, line), other in zip(chunk.items(), targets, strict=False)}
        if len(pairs) < len(chunk):
            raise ValueError(f"{target.name} lacks line {min(chunk) + len(pairs)}; {rule}")
        yield pairs
    if next(targets, None) is not None:
        raise ValueError(f"{target.name} has more lines than {source.name}; {rule}")


def _prepare(task: Task, number: int, pair: tuple[str, str]) -> tuple[str, str, list[str]]:
    """Returns the texts that the model reads, and the pair's problems."""
    name, tokenizer = f"line {number}", task.tokenizer
    task.check_line(name, pair[0])
    task.check_line(f"the target of {name}", pair[1], is_source=False)
    source, target = task.prefix + task.prepared(pair[0]), task.prepared(pair[1], is_source=False)
    ids = tokenizer.encode(source, literal=True)
    prompt = ids if task.model.profile.decoder_only else None
    target_ids = _texts.read_target(name, target, prompt, tokenizer, split=True)
    task.check_length(name, ids)
    task.check_length(f"the target of {name}", [*(prompt or []), *target_ids], "OUTPUT")
    is_lossy = tokenizer.source_has_unknown(ids) or tokenizer.has_unknown(target_ids)
    return source, target, [_problems.said(_problems.UNREAD)] * is_lossy


def _score(
    model: Model, task: Task, pairs: Pairs, summary: _report.Summary, as_json: bool
) -> Iterator[str]:
    prepared = {number: _prepare(task, number, pair) for number, pair in pairs.items()}
    order = sorted(pairs, key=lambda number: sum(map(len, pairs[number])))
    values: dict[int, list[float]] = {}
    for first in range(0, len(order), _BATCH):
        numbers = order[first : first + _BATCH]
        sources, targets, _ = zip(*map(prepared.__getitem__, numbers), strict=True)
        found = model.score(sources, targets, split_special_tokens=True, **task.keywords)
        values |= zip(numbers, found, strict=True)
    for number, (_, _, problems) in prepared.items():
        summary.add(number, problems)
        total, each = math.fsum(values[number]), list(map(_report.number, values[number]))
        details = {"score": _report.number(total), "log_probabilities": each, "problems": problems}
        yield _report.json_line(line=number, **details) if as_json else f"{total:.6f}\n"


def run(arguments: argparse.Namespace, load: Callable[[], Model]) -> None:
    with contextlib.ExitStack() as files:
        source = files.enter_context(open_input(arguments.input, arguments.encoding))
        target = None
        if arguments.target:
            target = files.enter_context(open_input(arguments.target, arguments.encoding))
        model, summary = load(), _report.Summary()
        task = Task(model._loaded, _flags.options(arguments), arguments.prefix, arguments.raw)
        write = files.enter_context(open_output(arguments.output))
        for pairs in _pairs(source, target):
            write("".join(_score(model, task, pairs, summary, arguments.format == "jsonl")))
    summary.show()
