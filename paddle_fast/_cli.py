"""The `paddle-fast` command."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import paddle_fast

from . import _doctor, _files, _translate
from .models._packing import PRECISIONS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _say(message: str) -> None:
    print(f"paddle-fast: {' '.join(message.split())}", file=sys.stderr)


def _run_translate(arguments: argparse.Namespace) -> None:
    lines = _files.read_lines(arguments.input, arguments.encoding)
    with _files.open_output(arguments.output) as output:
        model = paddle_fast.load(
            arguments.model, arguments.precision, arguments.device, arguments.threads
        )
        started = time.perf_counter()
        result = _translate.translate(
            model,
            lines,
            _translate.task_prefix(model, arguments.to),
            num_beams=arguments.beam_size,
            max_new_tokens=arguments.max_new_tokens,
        )
        seconds = time.perf_counter() - started
        output.write("".join(f"{line}\n" for line in result.lines).encode())
    if result.cut_off:
        numbers = ", ".join(map(str, result.cut_off))
        _say(f"the length limit cut off line(s) {numbers}; raise it with --max-new-tokens")
    if arguments.speed:
        _say(f"{result.tokens} tokens in {seconds:.2f} s, {result.tokens / seconds:.0f} tokens/s")


def _run_build(arguments: argparse.Namespace) -> None:
    paddle_fast._require_paddle()
    from .ops import _library

    print(_library.copy_library(arguments.output) if arguments.output else _library.build())


def _run_export(arguments: argparse.Namespace) -> None:
    model = paddle_fast.load(arguments.model, arguments.precision, arguments.device)
    paddle_fast.export(
        model,
        arguments.folder,
        num_beams=arguments.beam_size,
        max_new_tokens=arguments.max_new_tokens,
        num_return_sequences=arguments.n_best,
    )


def _run_doctor(arguments: argparse.Namespace) -> None:
    if failed := _doctor.examine():
        raise RuntimeError(f"there are problems with: {', '.join(failed)}")


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, or a model's folder")
    add("--beam-size", type=_positive, metavar="K", help="default: the model's")
    add("--max-new-tokens", type=_positive, metavar="N", help="default: the model's, or 256")
    add("--precision", choices=PRECISIONS, default="auto", help="default: auto, which is lossless")
    add("--device", help="cpu, gpu or gpu:N; default: Paddle's")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="paddle-fast", description="Fast Transformer generation for Paddle.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    translate = commands.add_parser("translate", help="translate text, one line for each line")
    translate.set_defaults(run=_run_translate)
    _add_model_arguments(translate)
    add = translate.add_argument
    add("--input", type=Path, metavar="F", help="default: standard input")
    add("--output", type=Path, metavar="F", help="written as UTF-8; default: standard output")
    add("--encoding", default="utf-8", help="of the input; default: utf-8")
    add("--to", metavar="LANGUAGE", help="T5's task prefix: de (default), fr, ro or none")
    add("--threads", type=_positive, metavar="N", help="default: the cores, up to 16")
    add("--speed", action="store_true", help="report the output tokens per second")

    export = commands.add_parser("export", help="write a static graph with all that it needs")
    export.set_defaults(run=_run_export)
    _add_model_arguments(export)
    add = export.add_argument
    add("folder", type=Path, metavar="FOLDER", help="new, empty, or an earlier export")
    add("--n-best", type=_positive, metavar="N", help="hypotheses to return; default: the model's")

    doctor = commands.add_parser("doctor", help="check the installation, and name each cure")
    doctor.set_defaults(run=_run_doctor)

    build = commands.add_parser("build", help="compile the op library and print its path")
    build.set_defaults(run=_run_build)
    build.add_argument("--output", type=Path, metavar="FOLDER", help="also copy it there")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    # Importing Paddle warns about ccache and turns on every library's progress log.
    warnings.filterwarnings("ignore", module="paddle[.]")
    logging.disable(logging.WARNING)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        _say("interrupted")
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        _say(str(error) or type(error).__name__)
        sys.exit(1)
