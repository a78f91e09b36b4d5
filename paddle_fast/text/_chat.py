"""A checkpoint's chat template: from messages to the text of a prompt."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..base._config import Config, read_text
from ._control_tokens import secret_word

if TYPE_CHECKING:
    from jinja2 import Template

SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_CONTROLS = "chat_control_tokens"

Message = Mapping[str, Any]


def _raise_exception(reason: str) -> NoReturn:
    raise ValueError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Replaces Jinja's tojson filter, which escapes HTML, unlike any model's training text."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache
def _compiled(source: str) -> Template:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # Most programs never need Jinja.

    # A template is untrusted code, so it runs in a sandbox.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    # transformers' generation block only marks text for training.
    return sandbox.from_string(
        re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    )


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], control_tokens: Sequence[str]
    ) -> None:
        self._source, self._special_tokens = source, special_tokens
        self.control_tokens = control_tokens  # any that the settings name besides the special ones

    def written_text(self) -> str:
        """Returns the source and sample renderings, which also show tags built from pieces."""
        texts = [self._source]
        for roles in ("user assistant user", "system user", "user assistant tool"):
            with contextlib.suppress(ValueError):  # A template may refuse a role.
                texts.append(self.render([{"role": r, "content": "a"} for r in roles.split()]))
        return " ".join(texts)

    def render(self, messages: Sequence[Message]) -> str:
        """Returns the text of the messages, followed by the opening of the assistant's reply."""
        try:
            return _compiled(self._source).render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special_tokens,
            )
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template failed: {error}") from None

    def report_left_out(self, messages: Sequence[Message], prompt: str) -> None:
        """Warns if the template skipped a message, as it may for a role that it does not know."""
        texts = {
            i: m["content"] for i, m in enumerate(messages) if isinstance(m.get("content"), str)
        }
        marks = {i: secret_word() for i, text in texts.items() if text.strip() not in prompt}
        if not marks:
            return
        # The template may only have changed a missing text, so a second rendering looks for a mark.
        marked = list(messages)
        for index, mark in marks.items():
            marked[index] = {**messages[index], "content": texts[index] + mark}
        again = self.render(marked)
        for role in {messages[index]["role"] for index, mark in marks.items() if mark not in again}:
            what = f"the model's chat template leaves out a message of the role {role!r}"
            warnings.warn(what, stacklevel=2)

    def save(self, folder: Path) -> None:
        settings = {
            "chat_template": self._source,
            _CONTROLS: self.control_tokens,
            **self._special_tokens,
        }
        (folder / SETTINGS).write_text(json.dumps(settings, indent=1))


def read_chat_template(settings: Config, special_tokens: Mapping[str, str]) -> ChatTemplate | None:
    own = settings.path.with_name(_TEMPLATE)
    source = read_text(own) if own.exists() else settings.get("chat_template", None)
    if isinstance(source, list):
        source = {one["name"]: one["template"] for one in source}
    if isinstance(source, dict):
        source = source.get("default")
    return ChatTemplate(source, special_tokens, settings.get(_CONTROLS, [])) if source else None
