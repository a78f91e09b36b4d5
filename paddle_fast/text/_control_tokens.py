"""Tells the control tokens that a template wrote from text that only looks like them."""

from __future__ import annotations

import numbers
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def secret_word() -> str:
    """Makes a word that no text holds. Digits pass unchanged through normalisers and filters."""
    return str(10**30 + secrets.randbelow(10**30))


def any_of(words: Iterable[str]) -> str:
    """Returns a pattern that matches the longest of the words that fits."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


def _with_strings(value: object, change: Callable[[str], str]) -> Any:
    """Applies `change` to every string within a message."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_with_strings(k, change): _with_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(item, change) for item in value]
    if value is None or isinstance(value, numbers.Number):
        return value
    # A template would print it, and its text could not be kept from being read as tokens.
    raise TypeError(
        f"a message holds {value!r}; it may hold only strings, numbers, lists and dicts, so "
        "convert it, as with str() or model_dump()"
    )


class ControlTokens:
    """The special tokens, and any other added token that the chat template writes as a tag."""

    def __init__(self, special: Collection[str], added: Collection[str], written: str) -> None:
        tags = set(_TAG.findall(written))
        self.names = {*special, *(tags & set(added))}
        self._any = re.compile(f"({any_of(self.names)})")
        # A template may join two texts, so each sign that could open a token is hidden too.
        signs = {name[0] for name in self.names if re.match(r"[^\w\s]", name)}
        risky = f"({any_of(self.names)}|{any_of(signs)})"
        # A template must see the tags that it looks for, such as those of a reply's reasoning.
        visible = tags - self.names
        self._in_others = re.compile(f"{any_of(visible)}|{risky}")
        self._in_a_reply = re.compile(f"{any_of({*visible, '<think>', '</think>'})}|{risky}")
        self._secret = secret_word()
        self._hidden = re.compile(rf"{self._secret}(\d{{6}})")

    def split(self, text: str) -> list[str]:
        """Returns a list in which texts and control tokens alternate."""
        return self._any.split(text)

    def split_rendered(
        self, render: Callable[[list[Any]], str], messages: Iterable[Mapping[str, object]]
    ) -> list[str]:
        """Renders and splits. A control token's name that comes from a message stays in a text."""
        hidden: dict[str, int] = {}

        def hide(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0]
            return f"{self._secret}{hidden.setdefault(match[1], len(hidden)):06}"

        def guarded(message: Mapping[str, object]) -> object:
            pattern = self._in_a_reply if message["role"] == "assistant" else self._in_others
            return _with_strings(message, lambda text: pattern.sub(hide, text))

        parts = self.split(render([guarded(message) for message in messages]))
        originals = list(hidden)
        return [self._hidden.sub(lambda m: originals[int(m[1])], part) for part in parts]


def rename_tokens(definition: dict[str, Any], aliases: Mapping[str, str]) -> None:
    """Renames tokens in a tokenizer.json, keeping their ids, so that only an alias encodes to each.

    The library's encode_special_tokens is not enough, since T5's model also has </s> as a piece.
    """
    for token in definition["added_tokens"]:
        if token["content"] in aliases:
            token.update(content=aliases[token["content"]], normalized=False, single_word=False)
    model = definition["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {aliases.get(piece, piece): i for piece, i in model["vocab"].items()}
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [p for p in pairs if aliases.keys().isdisjoint([*p, "".join(p)])]
