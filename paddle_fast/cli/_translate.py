"""`paddle-fast translate`."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from ..engine import _ranks
from ..generation._assembly import Translation
from ..generation._model import Model
from ..generation._task import Task
from ..generation._translation import Translator
from . import _flags, _report
from ._glossary_file import read_glossary
from ._input import open_input
from ._job import Job
from ._output import open_output
from ._terminal import say


def _as_text(_: int, line: Translation) -> str:
    return "".join(f"{text}\n" for text in line.texts)


def _as_json(number: int, line: Translation) -> str:
    pairs = zip(line.texts, map(_report.number, line.scores), strict=True)
    n_best = [{"text": text, "score": score} for text, score in pairs]
    return _report.json_line(line=number, **n_best[0], n_best=n_best, problems=line.problems)


def run(arguments: argparse.Namespace, load: Callable[[], Model]) -> None:
    rank, world = _ranks.join()
    if world > 1 and not (arguments.input and arguments.output):
        raise ValueError(f"a job of {world} ranks needs --input and --output")
    options, show = _flags.options(arguments), {"text": _as_text, "jsonl": _as_json}
    with open_input(arguments.input, arguments.encoding) as source:
        model = load()._loaded
        task, glossary = Task(model, options, arguments.prefix, arguments.raw), None
        if arguments.glossary:
            glossary = read_glossary(arguments.glossary, arguments.glossary_encoding, task.language)
        translator = Translator(task, glossary, arguments.split, arguments.avoid_unknown)
        own = {name: getattr(arguments, name) for name in ("split", "raw", "avoid_unknown")}
        settings = {"the task prefix": task.prefix, "the glossary": glossary, **own, **options}
        job, summary = Job(model, settings, arguments.output), _report.Summary()
        with open_output(arguments.output if rank == 0 else None) as write:
            for chunk in job.run(translator, source):
                for number, line in chunk.items():
                    summary.add(number, line.problems)
                if rank == 0:
                    write("".join(map(show[arguments.format], chunk, chunk.values())))
            if rank == 0:
                _tell(job, summary, arguments.speed)
            if arguments.strict and summary.lines_with_problems:
                raise ValueError(
                    f"{summary.lines_with_problems} of the {summary.lines} lines have problems, "
                    "which --strict makes a failure"
                )
            if arguments.strict and job.blocks.opened_at:
                raise ValueError("a block of code never ends, which --strict makes a failure")
    job.finish()


def _tell(job: Job, summary: _report.Summary, speed: bool) -> None:
    if job.resumed:
        say(f"{job.resumed} of the {summary.lines} lines were finished by an earlier run")
    summary.show()
    if job.blocks.opened_at:
        say(
            f"line {job.blocks.opened_at} opens a block of code that never ends, so the rest was "
            "copied; close it, or give --split none"
        )
    if speed:
        rate = job.tokens and job.tokens / job.seconds
        say(f"{job.tokens} tokens in {job.seconds:.2f} s, {rate:.0f} tokens/s")
