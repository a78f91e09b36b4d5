"""A checkpoint's chat template: from messages to the text of a prompt."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ._config import Config, read_text

_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"

Message = Mapping[str, Any]


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens

    @functools.cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # Most calls have no chat.

        # A template is a stranger's code.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        # transformers' generation block only marks text for training.
        return sandbox.from_string(
            re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", self._source)
        )

    def render(self, messages: Sequence[Message]) -> str:
        """The messages, and then the opening of the assistant's reply."""
        try:
            return self._compiled.render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special_tokens,
            )
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"the model's chat template failed: {error}") from None

    def save(self, folder: Path) -> None:
        settings = {"chat_template": self._source, **self._special_tokens}
        (folder / _SETTINGS).write_text(json.dumps(settings, indent=1) + "\n")


def read_chat_template(folder: Path) -> ChatTemplate | None:
    settings = Config(folder / _SETTINGS).values if (folder / _SETTINGS).exists() else {}
    own = folder / _TEMPLATE
    source = read_text(own) if own.exists() else settings.get("chat_template")
    if isinstance(source, list):
        source = next((one["template"] for one in source if one["name"] == "default"), None)
    if not source:
        return None
    tokens = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    return ChatTemplate(source, tokens)
