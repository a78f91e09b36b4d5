"""The `paddle-fast` command."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import paddle_fast

from ..base._dtypes import DTYPES
from ..weights._formats import PRECISIONS
from . import _doctor, _flags, _input, _terminal
from ._terminal import say

# These keywords of `load` are flags too. Each has its placeholder and its help.
_TRAINING_RUN_FLAGS = {
    "vocab_file": ("F", "the vocabulary of both languages"),
    "src_vocab": ("F", "the source's vocabulary"),
    "trg_vocab": ("F", "the target's vocabulary"),
    "bpe_codes": ("F", "the merges that --raw applies; default: the folder's bpe.codes"),
    "init_from_params": ("PATH", "the checkpoint or its folder; default: the YAML's"),
    "bos_token": ("TOKEN", "default: <s>"),
    "eos_token": ("TOKEN", "default: <e> or </s>"),
    "unk_token": ("TOKEN", "default: <unk>"),
    "pad_token": ("TOKEN", "as in training; needed if the files do not show it"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _load(arguments: argparse.Namespace) -> paddle_fast.Model:
    threads = getattr(arguments, "threads", None)
    names = ("cache_precision", "revision", "adapter", *_TRAINING_RUN_FLAGS)
    keywords = {name: getattr(arguments, name) for name in names}
    keywords["draft"] = getattr(arguments, "draft", None)
    return paddle_fast.load(
        arguments.model, arguments.precision, arguments.device, threads, **keywords
    )


def _run_translate(arguments: argparse.Namespace) -> None:
    paddle_fast._require_paddle()
    from . import _translate

    _translate.run(arguments, lambda: _load(arguments))


def _run_score(arguments: argparse.Namespace) -> None:
    paddle_fast._require_paddle()
    from . import _score

    _score.run(arguments, lambda: _load(arguments))


def _run_generate(arguments: argparse.Namespace) -> None:
    if arguments.system is not None and not arguments.chat:
        raise ValueError("--system would have no effect: it needs --chat")
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    prompt, options = arguments.prompt, _flags.options(arguments)
    if prompt is None and arguments.chat:
        _terminal.chat(_load(arguments), opening, options, arguments.encoding)
        return
    if prompt is None:
        prompt = "\n".join(_input.read_lines(None, arguments.encoding))
    _terminal.reply(_load(arguments), opening if arguments.chat else None, prompt, options)


def _run_build(arguments: argparse.Namespace) -> None:
    paddle_fast._require_paddle()
    from ..engine import _library

    print(_library.copy_library(arguments.output) if arguments.output else _library.build())


def _run_export(arguments: argparse.Namespace) -> None:
    paddle_fast.export(_load(arguments), arguments.folder, **_flags.options(arguments))


def _run_doctor(arguments: argparse.Namespace) -> None:
    if failed := _doctor.examine(arguments.gpu):
        raise RuntimeError(f"there are problems with: {', '.join(failed)}")


def _add_model_arguments(parser: argparse.ArgumentParser, runs: bool = True) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a model's folder, or its YAML")
    add("--revision", metavar="R", help="a branch, tag or commit on the hub; default: main")
    add("--adapter", metavar="A", help="a LoRA adapter's folder or Hugging Face name")
    add("--precision", choices=PRECISIONS, default="auto", help="default: auto, which is lossless")
    add("--cache-precision", choices=list(DTYPES), help="of keys and values; default: float32")
    add("--device", help="cpu, gpu or gpu:N; default: Paddle's")
    if runs:
        add("--threads", type=_flags.positive, metavar="N", help="default: the cores, up to 16")
        add("--encoding", default="utf-8", help="of the input; default: utf-8")
    group = parser.add_argument_group("a PaddleNLP model's files and tokens")
    for name, (metavar, meaning) in _TRAINING_RUN_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=meaning)


def _add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, metavar="F", help="written as UTF-8; default: standard output")
    add("--format", choices=["text", "jsonl"], default="text", help="jsonl gives more detail")
    add("--prefix", metavar="TEXT", help="goes before each sentence, in place of a language's")
    add("--raw", action="store_true", help="for a PaddleNLP model: the text is not BPE text")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="paddle-fast", description="Fast Transformer generation for Paddle.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    translate = commands.add_parser("translate", help="translate text, one line for each line")
    translate.set_defaults(run=_run_translate)
    _add_model_arguments(translate)
    _flags.add_options(translate)
    add = translate.add_argument
    add("--input", type=Path, metavar="F", help="default: standard input")
    _add_text_arguments(translate)
    add("--split", choices=["sentences", "none"], help="default: sentences, except in BPE text")
    add("--glossary", type=Path, metavar="F", help="two columns: terms and their translations")
    add("--glossary-encoding", default="utf-8", metavar="E", help="default: utf-8")
    add("--avoid-unknown", action="store_true", help="never write the unknown token")
    add("--strict", action="store_true", help="fail if a line has a problem")
    add("--speed", action="store_true", help="report the output tokens per second")

    score = commands.add_parser("score", help="give the log-probability of each translation")
    score.set_defaults(run=_run_score)
    _add_model_arguments(score)
    _flags.add_languages(score)
    add = score.add_argument
    meaning = "a source, a tab and a target on each line; default: standard input"
    add("--input", "--source", type=Path, metavar="F", help=meaning)
    add("--target", type=Path, metavar="F", help="the targets, if the input has only the sources")
    _add_text_arguments(score)

    generate = commands.add_parser("generate", help="continue a prompt, or chat")
    generate.set_defaults(run=_run_generate)
    _add_model_arguments(generate)
    _flags.add_options(generate)
    add = generate.add_argument
    # With nargs="?", argparse would not find a prompt that follows a flag.
    add("prompt", metavar="[PROMPT]", help="default: standard input").required = False
    add("--draft", metavar="MODEL", help="a smaller model that proposes tokens, for speed")
    add("--chat", action="store_true", help="use the chat template; without PROMPT, a turn a line")
    add("--system", metavar="TEXT", help="the chat's system message; default: the template's")

    export = commands.add_parser("export", help="write a static graph with all that it needs")
    export.set_defaults(run=_run_export)
    _add_model_arguments(export, runs=False)
    _flags.add_options(export, one_call=False)
    add = export.add_argument
    add("folder", type=Path, metavar="FOLDER", help="new, empty, or an earlier export")

    doctor = commands.add_parser("doctor", help="check the installation, and name each cure")
    doctor.set_defaults(run=_run_doctor)
    add = doctor.add_argument
    add("--gpu", action="store_true", help="also check the GPU's answers, and report its speeds")

    build = commands.add_parser("build", help="compile the op library and print its path")
    build.set_defaults(run=_run_build)
    build.add_argument("--output", type=Path, metavar="FOLDER", help="also copy it there")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    # Importing Paddle warns about ccache and turns on every library's progress log.
    warnings.filterwarnings("ignore", module="paddle[.]")
    warnings.showwarning = lambda message, *_, **__: say(str(message))
    logging.disable(logging.WARNING)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        say("interrupted")
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        say(str(error) or type(error).__name__)
        sys.exit(1)
