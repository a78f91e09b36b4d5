"""`paddle-fast generate`: replies on standard output, as they are made."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..generation import _inputs, _options

if TYPE_CHECKING:
    from .._model import Model
    from ..generation._stream import Token


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _show(tokens: Iterable[Token]) -> None:
    try:
        for token in tokens:
            _write(token.text or "")
    finally:
        _write("\n")


def reply(model: Model, inputs: Any, options: Mapping[str, Any]) -> None:
    """Several hypotheses cannot be streamed, so they are shown at the end."""
    tokenizer = _inputs.require_tokenizer(model._loaded.tokenizer, "it cannot read text")
    search = _options.resolve(model._loaded.profile, options)
    if search.copies == search.fields["beams"] == 1:
        _show(model.stream(inputs, **options))
    else:
        (hypotheses,) = model.generate(inputs, **options).sequences
        _write("\n\n".join(map(tokenizer.decode, hypotheses)) + "\n")


def _turns(encoding: str) -> Iterator[str]:
    lines = io.TextIOWrapper(sys.stdin.buffer, encoding)
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := lines.readline()):
            return
        if turn := line.removeprefix("\ufeff").strip():
            yield turn


def chat(
    model: Model, opening: list[dict[str, str]], options: Mapping[str, Any], encoding: str
) -> None:
    """Each line of standard input is a turn."""
    conversation = model.conversation(opening)
    for turn in _turns(encoding):
        _show(conversation.stream(turn, **options))
