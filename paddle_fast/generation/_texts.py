"""The caller's strings and chat messages, as ids. `split` is the option split_special_tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base import _checks
from ..engine import _core
from ..text._subword_tokenizer import SubwordTokenizer
from ..text._tokenizer import Tokenizer


def require_tokenizer(tokenizer: Tokenizer | None, consequence: str) -> Tokenizer:
    if tokenizer is None:
        raise ValueError(
            f"this model has no tokenizer, so {consequence}; use ids or, if it comes from a "
            "checkpoint's folder, add its tokenizer.json or, for a PaddleNLP model, name the "
            "vocabulary as vocab_file, or with --vocab-file"
        )
    return tokenizer


def is_literal(split_special_tokens: object, usual: bool) -> bool:
    """Whether a special token's name is read as ordinary text. `usual` is the default."""
    if split_special_tokens is None:
        return usual
    return _checks.flag("split_special_tokens", split_special_tokens)


def read_messages(name: str, messages: object) -> list[dict[str, Any]]:
    rows = _checks.sequence(name, messages)
    for i, message in enumerate(rows):
        keys = message.keys() if isinstance(message, Mapping) else ()
        if "role" not in keys or not ("content" in keys or "tool_calls" in keys):
            raise TypeError(f"{name}[{i}] is {message!r}; a message has a 'role' and a 'content'")
    return [dict(message) for message in rows]


def _as_templates_expect(message: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, None is no value, and the reasoning goes by any of its names."""
    given = {key: value for key, value in message.items() if value is not None}
    for key in filter(given.__contains__, ("reasoning_content", "thinking", "reasoning")):
        return {"thinking": given[key], **given, "reasoning_content": given[key]}
    return given


def is_chat(row: object) -> bool:
    return isinstance(row, list | tuple) and bool(row) and isinstance(row[0], Mapping)


def read_chat(name: str, row: object, tokenizer: Tokenizer | None, split: object) -> list[int]:
    reader = require_tokenizer(tokenizer, "inputs must be ids, not messages")
    if not (isinstance(reader, SubwordTokenizer) and reader.chat):
        raise ValueError("this model's folder has no chat template, so it cannot read messages")
    messages = list(map(_as_templates_expect, read_messages(name, row)))
    prompt = _checks.text(name, _core.check_text("SOURCE", name, reader.chat.render(messages)))
    reader.chat.report_left_out(messages, prompt)
    if not is_literal(split, usual=True):
        return reader.encode_output(prompt)
    return reader.encode_parts(reader.controls.split_rendered(reader.chat.render, messages))


def read_text(name: str, row: object, tokenizer: Tokenizer | None, split: object) -> list[int]:
    """The ids of a string or of a list of messages."""
    if is_chat(row):
        return read_chat(name, row, tokenizer, split)
    reader = require_tokenizer(tokenizer, "inputs must be ids, not text")
    text = _checks.text(name, _core.check_text("SOURCE", name, str(row)))
    return reader.encode(text, is_literal(split, reader.split_special_tokens))


def read_target(
    name: str, text: str, prompt: list[int] | None, tokenizer: Tokenizer | None, split: object
) -> list[int]:
    """The ids of a target, which continues the `prompt` or, without one, is a whole output."""
    reader = require_tokenizer(tokenizer, "targets must be ids, not text")
    _checks.text(name, _core.check_text("OUTPUT", name, text))
    literal = is_literal(split, reader.split_special_tokens)
    if prompt is None:
        return reader.encode_output(text, literal, whole=True)
    return reader.encode_after(prompt, text, literal)
