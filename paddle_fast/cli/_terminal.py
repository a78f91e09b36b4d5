"""`paddle-fast generate`: replies on standard output, as they are made."""

from __future__ import annotations

import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..generation import _options, _texts

if TYPE_CHECKING:
    from ..generation._model import Model
    from ..generation._stream import Token


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def say(message: str) -> None:
    print(f"paddle-fast: {' '.join(message.split())}", file=sys.stderr)


def _report(model: Model, text: str, made: Iterable[int], reasons: Iterable[str | None]) -> None:
    """Warns of unknown tokens in the prompt or the reply, and of a reply that was cut off."""
    tokenizer = _texts.require_tokenizer(model._loaded.tokenizer, "it cannot read text")
    if tokenizer.source_has_unknown(tokenizer.encode(text)):
        say("the model cannot read some characters of the prompt")
    if tokenizer.has_unknown(list(made)):
        say("the model wrote an unknown token")
    if "length" in reasons:
        say("the length limit cut off the reply; raise it with --max-new-tokens")


def _show(model: Model, text: str, tokens: Iterable[Token]) -> None:
    shown = []
    try:
        for token in tokens:
            _write(token.text or "")
            shown.append(token)
    finally:
        _write("\n")
    _report(model, text, (token.id for token in shown), (token.finish_reason for token in shown))


def reply(
    model: Model, opening: list[dict[str, str]] | None, text: str, options: Mapping[str, Any]
) -> None:
    """Continues `text`, or with `opening` messages answers it as the user's next message.

    Several hypotheses cannot be streamed, so they are shown at the end.
    """
    _texts.require_tokenizer(model._loaded.tokenizer, "it cannot read text")
    inputs = text if opening is None else [*opening, {"role": "user", "content": text}]
    resolved = _options.resolve(model._loaded.profile, options)
    if resolved.copies == resolved.search.num_beams == 1:
        _show(model, text, model.stream(inputs, **options))
        return
    result = model.generate(inputs, **options)
    assert result.texts is not None
    _write("\n\n".join(result.texts[0]) + "\n")
    _report(model, text, itertools.chain(*result.sequences[0]), result.finish_reasons[0])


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
        _show(model, turn, conversation.stream(turn, **options))
