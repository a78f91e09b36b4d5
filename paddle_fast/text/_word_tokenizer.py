"""The tokenizer of PaddleNLP's translation models: one word on each line of a vocabulary."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ..base._config import read_text
from ._tokenizer import Tokenizer

CODES = "bpe.codes"


class WordTokenizer(Tokenizer):
    """As in PaddleNLP's scripts, text comes and goes as BPE pieces, and <unk> shows by its name."""

    def __init__(
        self,
        source: Sequence[str],
        target: Sequence[str],
        bos_id: int,
        eos_id: int,
        unk_id: int,
        pad_id: int | None = None,
        language_pair: Sequence[str | None] = (None, None),
        codes: bytes | None = None,  # subword-nmt's merges, which only raw text needs
    ) -> None:
        self._source, self._target = source, target
        self.language_pair, self.codes = language_pair, codes
        self._bos_id, self._eos_id, self._unk_id, self.pad_id = bos_id, eos_id, unk_id, pad_id
        self._ids = {word: index for index, word in enumerate(source)}
        self._target_ids = {word: index for index, word in enumerate(target)}

    def words(self, is_source: bool) -> Collection[str]:
        return self._ids if is_source else self._target_ids

    def _encode(self, text: str, literal: bool, ids: Mapping[str, int]) -> list[int]:
        controls = (self._bos_id, self._eos_id, self.pad_id) if literal else ()
        found = (ids.get(word, self._unk_id) for word in text.split())
        return [self._unk_id if i in controls else i for i in found]

    def encode(self, text: str, literal: bool = False) -> list[int]:
        return [*self._encode(text, literal, self._ids), self._eos_id]

    def encode_output(self, text: str, literal: bool = False, whole: bool = False) -> list[int]:
        ids = self._encode(text, literal, self._target_ids)
        return [*ids, self._eos_id] if whole else ids

    def has_unknown(self, ids: Sequence[int]) -> bool:
        return self._unk_id in ids or max(ids, default=0) >= len(self._target)

    def source_has_unknown(self, source: Sequence[int]) -> bool:
        return self._unk_id in source

    def token_bytes(self, vocabulary: int) -> list[bytes]:
        words = (self.join([i]) for i in range(vocabulary))
        return [f" {word}".encode() if word else b"" for word in words]

    def join(self, ids: Sequence[int], special: bool = False) -> str:
        # A checkpoint's vocabulary may be padded beyond the file's.
        known = (i if i < len(self._target) else self._unk_id for i in ids)
        hidden = () if special else (self._bos_id, self._eos_id)
        return " ".join(self._target[i] for i in known if i not in hidden)

    def save(self, folder: Path) -> dict[str, object]:
        for side, words in [("src", self._source), ("trg", self._target)]:
            (folder / f"{side}_vocab.txt").write_text("\n".join(words), "utf-8")
        if self.codes is not None:
            (folder / CODES).write_bytes(self.codes)
        ids = {"bos_id": self._bos_id, "eos_id": self._eos_id, "unk_id": self._unk_id}
        return {"kind": "words", **ids, "pad_id": self.pad_id, "language_pair": self.language_pair}


def read_words(path: Path) -> list[str]:
    return [line.rstrip(" \t") for line in read_text(path).removesuffix("\n").split("\n")]
