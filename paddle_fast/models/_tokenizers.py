"""Between text and ids."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import tokenizers

from ._config import read_text


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]:
        """A source's ids, special tokens included."""

    def decode(self, ids: Sequence[int]) -> str:
        """An output's text, without special tokens."""


class JsonTokenizer:
    """A Hugging Face tokenizer.json."""

    def __init__(self, path: Path) -> None:
        self.definition = read_text(path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
        # A saved tokenizer may carry the settings of its last use in training.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        # From version 1.0, only a compiled tokenizer encodes.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)


class WordTokenizer:
    """PaddleNLP's scripts: text is already split into BPE pieces, and stays so."""

    def __init__(
        self, source: Sequence[str], target: Sequence[str], bos_id: int, eos_id: int, unk_id: int
    ) -> None:
        self.source, self.target = source, target
        self.bos_id, self.eos_id, self.unk_id = bos_id, eos_id, unk_id
        self._ids = {word: index for index, word in enumerate(source)}

    def encode(self, text: str) -> list[int]:
        return [*(self._ids.get(word, self.unk_id) for word in text.split()), self.eos_id]

    def decode(self, ids: Sequence[int]) -> str:
        # A checkpoint's vocabulary may be padded beyond the file's.
        known = (i if i < len(self.target) else self.unk_id for i in ids)
        return " ".join(self.target[i] for i in known if i not in (self.bos_id, self.eos_id))
