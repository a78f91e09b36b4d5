"""What the tokenizers with a chat template share: literal text, continuations and token bytes."""

from __future__ import annotations

import abc
import functools
import re
from collections.abc import Collection, Mapping, Sequence

from ._chat import ChatTemplate
from ._control_tokens import ControlTokens
from ._tokenizer import REPLACEMENT, Tokenizer

# Byte-level vocabularies write each byte as a character: itself if that is visible in Latin-1,
# and otherwise the next free one from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}

# A continuation is encoded after this many of the prompt's last tokens. Usually one is enough.
_CONTEXT = 16


class SubwordTokenizer(Tokenizer):
    chat: ChatTemplate | None
    _special: Mapping[int, str]
    _unknown: int | None

    @abc.abstractmethod
    def token_id(self, name: str) -> int | None: ...

    @abc.abstractmethod
    def _name(self, token: int) -> str | None: ...

    @abc.abstractmethod
    def added_names(self) -> Collection[str]:
        """Returns the tokens that a chat template may write by name."""

    @abc.abstractmethod
    def _ids(self, text: str, whole: bool = False) -> list[int]:
        """Encodes a text in which a control token's name stands for that token."""

    @abc.abstractmethod
    def _literal_ids(self, parts: Sequence[str], whole: bool) -> list[int]:
        """Does the work of `encode_parts` when some text looks like a control token."""

    @abc.abstractmethod
    def _in_the_middle(self, ids: Sequence[int]) -> str:
        """Returns the text that the ids have after a word."""

    @functools.cached_property
    def controls(self) -> ControlTokens:
        added = self.added_names()
        named = [name for name in self.chat.control_tokens if name in added] if self.chat else []
        special = [*self._special.values(), *named]
        return ControlTokens(special, added, self.chat.written_text() if self.chat else "")

    @functools.cached_property
    def _control_ids(self) -> set[int | None]:
        """Leaves out the unknown token, which any text may have."""
        return set(map(self.token_id, self.controls.names)) - {self._unknown}

    def encode_parts(self, parts: Sequence[str], whole: bool = False) -> list[int]:
        """Encodes a list in which literal texts and control tokens alternate."""
        if all(len(self.controls.split(text)) == 1 for text in parts[::2]):
            # A normaliser can still make a control token, as from full-width brackets.
            ids, known = self._ids("".join(parts), whole), self._control_ids
            meant = [*self._ids("", whole), *map(self.token_id, parts[1::2])]
            if sum(i in known for i in ids) <= sum(i in known for i in meant):
                return ids
        return self._literal_ids(parts, whole)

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
        return token == self._unknown or self._name(token) is None

    def has_unknown(self, ids: Sequence[int]) -> bool:
        return any(map(self._is_unknown, ids))

    def token_bytes(self, vocabulary: int) -> list[bytes]:
        def bytes_of(token: int) -> bytes:
            if (piece := self._name(token)) is None:
                return b""
            if REPLACEMENT not in (text := self._in_the_middle([token])) or REPLACEMENT in piece:
                return text.encode()
            # The token holds part of a character, as a fallback byte or in the byte-level alphabet.
            fallback = re.fullmatch("<0x(..)>", piece)
            return (
                bytes.fromhex(fallback[1]) if fallback else bytes(map(BYTE_OF.__getitem__, piece))
            )

        return list(map(bytes_of, range(vocabulary)))
