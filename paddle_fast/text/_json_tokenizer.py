"""A tokenizer of the tokenizers library, from the text of its tokenizer.json."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Sequence
from pathlib import Path

import tokenizers

from ._chat import ChatTemplate
from ._control_tokens import rename_tokens, secret_word
from ._subword_tokenizer import SubwordTokenizer
from ._tokenizer import REPLACEMENT

DEFINITION = "tokenizer.json"


def compiled(definition: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    # A saved tokenizer may carry the truncation and padding of its last use in training.
    if hasattr(tokenizer, "compile"):  # From version 1.0, only a compiled tokenizer encodes.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class JsonTokenizer(SubwordTokenizer):
    def __init__(
        self,
        definition: bytes,  # A str would take up to five times the memory.
        chat: ChatTemplate | None = None,
        pad_token: str | None = None,
        unk_token: str = "<unk>",
        clean_up: bool = False,
        split_special_tokens: bool = False,
        ends_once: bool = False,  # A text that ends with the end token gains no other.
    ) -> None:
        self._definition, self.chat = definition, chat
        self._pad_token, self._unk_token = pad_token, unk_token
        self.clean_up, self.split_special_tokens = clean_up, split_special_tokens
        self._ends_once = ends_once
        self._tokenizer = compiled(definition.decode())
        self.pad_id = self._tokenizer.token_to_id(pad_token) if pad_token else None
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {i: token.content for i, token in added.items() if token.special}
        self._unknown = self._tokenizer.token_to_id(unk_token)

    def token_id(self, name: str) -> int | None:
        return self._tokenizer.token_to_id(name)

    def _name(self, token: int) -> str | None:
        return self._tokenizer.id_to_token(token)

    def added_names(self) -> Collection[str]:
        return {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}

    def __reduce__(self) -> tuple[object, ...]:
        return JsonTokenizer, (self._definition, self.chat, *self._settings().values())

    def _settings(self) -> dict[str, object]:
        return {
            "pad_token": self._pad_token,
            "unk_token": self._unk_token,
            "clean_up": self.clean_up,
            "split_special_tokens": self.split_special_tokens,
            "ends_once": self._ends_once,
        }

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
        """A tokenizer in which control tokens go by secret names, and those names."""
        aliases = {name: secret_word() for name in self.controls.names}
        definition = json.loads(self._definition)
        rename_tokens(definition, aliases)
        return compiled(json.dumps(definition)), aliases

    def _ids(self, text: str, whole: bool = False) -> list[int]:
        ids = list(self._tokenizer.encode(text, add_special_tokens=whole).ids)
        return ids[:-1] if whole and self._ends_once and ids[-2:-1] == ids[-1:] else ids

    def _literal_ids(self, parts: Sequence[str], whole: bool) -> list[int]:
        aliased, aliases = self._aliased
        text = "".join(aliases[part] if i % 2 else part for i, part in enumerate(parts))
        return list(aliased.encode(text, add_special_tokens=whole).ids)

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """Decoders trim a text's start, so these ids go first. Their text has this length."""
        ids = self._ids("a")
        return ids, len(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _in_the_middle(self, ids: Sequence[int]) -> str:
        anchor, start = self._anchor
        return self._tokenizer.decode([*anchor, *ids], skip_special_tokens=False)[start:]

    def join(self, ids: Sequence[int], special: bool = False) -> str:
        # The library would drop an unknown token, so it gets the runs between them.
        runs: list[list[int]] = [[]]
        for token in ids:
            if self._is_unknown(token):
                runs.append([])
            elif special or token not in self._special:
                runs[-1].append(token)
        first = self._tokenizer.decode(runs[0], skip_special_tokens=False)
        return REPLACEMENT.join([first, *map(self._in_the_middle, runs[1:])])

    def save(self, folder: Path) -> dict[str, object]:
        (folder / DEFINITION).write_bytes(self._definition)
        if self.chat:
            self.chat.save(folder)
        return {"kind": "json", **self._settings()}
