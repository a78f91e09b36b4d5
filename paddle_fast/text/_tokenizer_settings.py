"""The files that lie beside a tokenizer's vocabulary: its settings, and its added tokens."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..base._config import Config
from ._chat import SETTINGS, ChatTemplate, read_chat_template

Added = dict[str, Any]  # an entry of a tokenizer.json's added_tokens


def added_token(token: str | Mapping[str, Any], special: bool = True, **flags: bool) -> Added:
    given: Mapping[str, Any] = {"content": token, **flags} if isinstance(token, str) else token
    special = special or given.get("special", False)
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    kept = {key: given.get(key, value) for key, value in usual.items()}
    return {"content": given["content"], **kept, "special": special}


def values_in(path: Path) -> dict[str, Any]:
    return Config(path).values if path.exists() else {}


class TokenizerSettings(Config):
    """Reads tokenizer_config.json and, if that has no added_tokens_decoder, the older files."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / SETTINGS
        self.values = values_in(self.path)
        self._is_old = "added_tokens_decoder" not in self.values
        if self._is_old:
            self.values |= values_in(folder / "special_tokens_map.json")
        if isinstance(self.values.get("extra_special_tokens"), dict):
            self.values |= self.values.pop("extra_special_tokens")

    def named(self) -> dict[str, Any]:
        """Returns bos_token and the similar settings, each a string or a token with its flags."""
        return {
            key: token
            for key, token in self.values.items()
            if key.endswith("_token") and token and isinstance(token, str | dict)
        }

    def names(self) -> dict[str, str]:
        """Returns the tokens that bos_token and the similar settings name."""
        return {key: added_token(token)["content"] for key, token in self.named().items()}

    def added(
        self, stored: Iterable[Added], more: Iterable[Added] = (), **flags: bool
    ) -> list[Added]:
        """Lists the added tokens in the order in which they get ids.

        `stored` are the tokenizer.json's, and `more` are added unless they are there already.
        `flags` apply to a token that the settings give as a bare string.
        """
        extra = self.get("extra_special_tokens", None) or self.get("additional_special_tokens", [])
        special = [added_token(token, **flags) for token in self.named().values()]
        special += map(added_token, extra)
        contents = {token["content"] for token in special}
        numbered = {int(i): token for i, token in self.get("added_tokens_decoder", {}).items()}
        if self._is_old:
            listed = self.stored_ids()
            numbered = {i: added_token(word, word in contents) for word, i in listed.items()}
            numbered |= {token["id"]: token for token in stored}
        named, tokens = set(self.names().values()), dict[str, Added]()
        for _, token in sorted(numbered.items()):
            tokens[token["content"]] = own = added_token(token, special=False)
            own["special"] |= token["content"] in named
        for token in [*special, *more]:
            tokens.setdefault(token["content"], token)
        return list(tokens.values())

    def stored_ids(self) -> dict[str, int]:
        """Returns the ids that the files give the added tokens."""
        if self._is_old:
            return values_in(self.path.with_name("added_tokens.json"))
        return {t["content"]: int(i) for i, t in self.get("added_tokens_decoder", {}).items()}

    def unknown(self, own: str | None, added: Collection[str]) -> str:
        """Finds the unknown token, but not an end token that only fills that role here."""
        names = filter(None, [own, self.names().get("unk_token")])
        return next((name for name in names if "unk" in name.lower() or name not in added), "<unk>")

    def chat(self) -> ChatTemplate | None:
        return read_chat_template(self, self.names())


def number_tokens(
    vocabulary: dict[str, int] | list[tuple[str, float]], tokens: Iterable[Added]
) -> list[Added]:
    """Gives each token the vocabulary's id or the next free one, whatever id its file says.

    A Unigram model's vocabulary is a list of pieces with their scores.
    """
    numbered, free = [], len(vocabulary)
    if isinstance(vocabulary, list):
        vocabulary = {piece: i for i, (piece, _) in enumerate(vocabulary)}
    for token in tokens:
        numbered.append({**token, "id": vocabulary.get(token["content"], free)})
        free += token["content"] not in vocabulary
    return numbered
