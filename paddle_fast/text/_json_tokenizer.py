"""A tokenizer of the tokenizers library, from the text of its tokenizer.json."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from ._chat import ChatTemplate
from ._control_tokens import ControlTokens, rename_tokens, secret_word
from ._tokenizer import REPLACEMENT, Tokenizer

DEFINITION = "tokenizer.json"

# Byte-level vocabularies write each byte as a character: itself if that is visible in Latin-1,
# and otherwise the next free one from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}

# A continuation is encoded after this many of the prompt's last tokens. Usually one is enough.
_CONTEXT = 16


def _compiled(definition: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    # A saved tokenizer may carry the truncation and padding of its last use in training.
    if hasattr(tokenizer, "compile"):  # From version 1.0, only a compiled tokenizer encodes.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class JsonTokenizer(Tokenizer):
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
        self._tokenizer = _compiled(definition.decode())
        self.pad_id = self._tokenizer.token_to_id(pad_token) if pad_token else None
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {i for i, token in added.items() if token.special}
        self._unknown = self._tokenizer.token_to_id(unk_token)

    @functools.cached_property
    def controls(self) -> ControlTokens:
        added = self._tokenizer.get_added_tokens_decoder().values()
        named = self.chat.control_tokens if self.chat else ()
        special = [token.content for token in added if token.special or token.content in named]
        written = self.chat.written_text() if self.chat else ""
        return ControlTokens(special, [token.content for token in added], written)

    @functools.cached_property
    def _control_ids(self) -> set[int]:
        """Leaves out the unknown token, which any text may have."""
        return set(map(self._tokenizer.token_to_id, self.controls.names)) - {self._unknown}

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
        return _compiled(json.dumps(definition)), aliases

    def _ids(self, text: str, whole: bool = False) -> list[int]:
        ids = list(self._tokenizer.encode(text, add_special_tokens=whole).ids)
        return ids[:-1] if whole and self._ends_once and ids[-2:-1] == ids[-1:] else ids

    def encode_parts(self, parts: Sequence[str], whole: bool = False) -> list[int]:
        """Encodes a list in which literal texts and control tokens alternate."""
        if all(len(self.controls.split(text)) == 1 for text in parts[::2]):
            # A normaliser can still make a control token, as from full-width brackets.
            ids, known = self._ids("".join(parts), whole), self._control_ids
            meant = [*self._ids("", whole), *map(self._tokenizer.token_to_id, parts[1::2])]
            if sum(i in known for i in ids) <= sum(i in known for i in meant):
                return ids
        aliased, aliases = self._aliased
        text = "".join(aliases[part] if i % 2 else part for i, part in enumerate(parts))
        return list(aliased.encode(text, add_special_tokens=whole).ids)

    def encode(self, text: str, literal: bool = False) -> list[int]:
        return self.encode_output(text, literal, whole=True)

    def encode_output(self, text: str, literal: bool = False, whole: bool = False) -> list[int]:
        return self.encode_parts([text], whole) if literal else self._ids(text, whole)

    def encode_after(self, prompt: Sequence[int], text: str, literal: bool) -> list[int]:
        empty = list(prompt) == self._ids("", whole=True)
        ending = "" if empty else self.join(prompt[-_CONTEXT:], special=True)
        # Many tokenizers add a space at the start of a text, so something must come before it. If
        # the text merges with the prompt's last token, other characters are tried instead.
        for before in (ending, "\n", "0", "."):
            *parts, last = self.controls.split(before)
            both = self.encode_parts([*parts, last + text]) if literal else self._ids(before + text)
            if both[: len(first := self._ids(before))] == first:
                return both[len(first) :]
        return self.encode_output(text, literal)

    def _is_unknown(self, token: int) -> bool:
        """Includes ids beyond the tokenizer's, since a model's vocabulary may be padded."""
        return token == self._unknown or self._tokenizer.id_to_token(token) is None

    def has_unknown(self, ids: Sequence[int]) -> bool:
        return any(map(self._is_unknown, ids))

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], int]:
        """Decoders trim a text's start, so these ids go first. Their text has this length."""
        ids = self._ids("a")
        return ids, len(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _in_the_middle(self, ids: Sequence[int]) -> str:
        anchor, start = self._anchor
        return self._tokenizer.decode([*anchor, *ids], skip_special_tokens=False)[start:]

    def token_bytes(self, vocabulary: int) -> list[bytes]:
        def bytes_of(token: int) -> bytes:
            if (piece := self._tokenizer.id_to_token(token)) is None:
                return b""
            if REPLACEMENT not in (text := self._in_the_middle([token])) or REPLACEMENT in piece:
                return text.encode()
            # The token holds part of a character, as a fallback byte or in the byte-level alphabet.
            fallback = re.fullmatch("<0x(..)>", piece)
            return (
                bytes.fromhex(fallback[1]) if fallback else bytes(map(_BYTE_OF.__getitem__, piece))
            )

        return list(map(bytes_of, range(vocabulary)))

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
