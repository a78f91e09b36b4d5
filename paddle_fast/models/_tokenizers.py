"""Between text and ids."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers

from ._chat import ChatTemplate, read_chat_template
from ._config import Config, read_text

# Byte-level vocabularies spell each byte as a character: itself if that is visible in Latin-1,
# and otherwise the next free one from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}

# All that any tokenizer's `save` may write.
SAVED_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "source.spm",
    "target.spm",
    "vocab.json",
    "target_vocab.json",
    "src_vocab.txt",
    "trg_vocab.txt",
)


class Tokenizer(Protocol):
    chat: ChatTemplate | None

    def encode(self, text: str) -> list[int]:
        """A source's ids, special tokens included."""

    def encode_output(self, text: str, continues: bool) -> list[int]:
        """An output's ids. Text that `continues` other text gains no special tokens."""

    def spell(self, vocabulary: int) -> list[bytes]:
        """The UTF-8 bytes that each id adds in the middle of an output."""

    def decode(self, ids: Sequence[int]) -> str:
        """An output's text, without special tokens."""

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes its files, and returns the arguments with which `read_tokenizer` reads them."""


class JsonTokenizer:
    """A Hugging Face tokenizer.json."""

    def __init__(self, path: Path) -> None:
        definition = read_text(path)
        self._definition = definition.encode()  # As a string it takes up to five times the memory.
        try:
            tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
        # A saved tokenizer may carry the truncation and padding of its last use in training.
        if hasattr(tokenizer, "compile"):  # From version 1.0, only a compiled tokenizer encodes.
            tokenizer.truncation = tokenizer.padding = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.chat = read_chat_template(path.parent)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_output(self, text: str, continues: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=not continues).ids)

    def spell(self, vocabulary: int) -> list[bytes]:
        # Decoders trim the start of a text, so each token is decoded after another.
        anchor = self.encode_output("a", continues=True)
        start = len(self._tokenizer.decode(anchor, skip_special_tokens=False))

        def spelling(token: int) -> bytes:
            if (piece := self._tokenizer.id_to_token(token)) is None:
                return b""  # The model's vocabulary is padded beyond the tokenizer's.
            text = self._tokenizer.decode([*anchor, token], skip_special_tokens=False)[start:]
            if "\ufffd" not in text or "\ufffd" in piece:
                return text.encode()
            # It holds part of a character, as a fallback byte or in the byte-level alphabet.
            fallback = re.fullmatch("<0x(..)>", piece)
            return (
                bytes.fromhex(fallback[1]) if fallback else bytes(map(_BYTE_OF.__getitem__, piece))
            )

        return list(map(spelling, range(vocabulary)))

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def save(self, folder: Path) -> dict[str, Any]:
        (folder / "tokenizer.json").write_bytes(self._definition)
        if self.chat:
            self.chat.save(folder)
        return {"kind": "json"}


class MarianTokenizer:
    """A SentencePiece model for each language, whose pieces a vocab.json numbers."""

    _SPECIAL = ("</s>", "<unk>", "<pad>")
    chat: ChatTemplate | None = None

    def __init__(self, folder: Path) -> None:
        self._source, self._target = (_pieces(folder / f"{s}.spm") for s in ("source", "target"))
        self._ids, own = Config(folder / "vocab.json").values, folder / "target_vocab.json"
        self._target_ids = Config(own).values if own.exists() else self._ids
        if missing := {"</s>", "<unk>"} - set(self._ids):
            raise ValueError(f"{folder / 'vocab.json'} lacks the token {missing.pop()}")
        self._words = {
            i: piece for piece, i in self._target_ids.items() if piece not in self._SPECIAL
        }

    def encode(self, text: str) -> list[int]:
        # A model with several target languages is told which by a token such as >>fr<<.
        language = re.match(r">>.*?<<", text)
        pieces = [language[0]] if language else []
        pieces += self._source.encode(text[language.end() if language else 0 :], out_type=str)
        return [self._ids.get(piece, self._ids["<unk>"]) for piece in [*pieces, "</s>"]]

    def encode_output(self, text: str, continues: bool) -> list[int]:
        pieces = self._target.encode(text, out_type=str) + ([] if continues else ["</s>"])
        return [self._target_ids.get(piece, self._ids["<unk>"]) for piece in pieces]

    def spell(self, vocabulary: int) -> list[bytes]:
        return [self._words.get(i, "").replace("\u2581", " ").encode() for i in range(vocabulary)]

    def decode(self, ids: Sequence[int]) -> str:
        text = self._target.decode_pieces([self._words[i] for i in ids if i in self._words])
        # A piece that only the source model knows keeps its mark for a space.
        return (text or "").replace("\u2581", " ").strip()

    def save(self, folder: Path) -> dict[str, Any]:
        for side, model in [("source", self._source), ("target", self._target)]:
            (folder / f"{side}.spm").write_bytes(model.serialized_model_proto())
        for name, ids in [("vocab.json", self._ids), ("target_vocab.json", self._target_ids)]:
            (folder / name).write_text(json.dumps(ids))
        return {"kind": "marian"}


def _pieces(path: Path) -> Any:
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError as error:
        raise ValueError(f"{path} is not a SentencePiece model: {error}") from None


class WordTokenizer:
    """PaddleNLP's scripts: text is already split into BPE pieces, and stays so."""

    chat: ChatTemplate | None = None

    def __init__(
        self, source: Sequence[str], target: Sequence[str], bos_id: int, eos_id: int, unk_id: int
    ) -> None:
        self._source, self._target = source, target
        self._bos_id, self._eos_id, self._unk_id = bos_id, eos_id, unk_id
        self._ids = {word: index for index, word in enumerate(source)}
        self._target_ids = {word: index for index, word in enumerate(target)}

    def encode(self, text: str) -> list[int]:
        return [*(self._ids.get(word, self._unk_id) for word in text.split()), self._eos_id]

    def encode_output(self, text: str, continues: bool) -> list[int]:
        ids = [self._target_ids.get(word, self._unk_id) for word in text.split()]
        return ids if continues else [*ids, self._eos_id]

    def spell(self, vocabulary: int) -> list[bytes]:
        words = (self.decode([i]) for i in range(vocabulary))
        return [f" {word}".encode() if word else b"" for word in words]

    def decode(self, ids: Sequence[int]) -> str:
        # A checkpoint's vocabulary may be padded beyond the file's.
        known = (i if i < len(self._target) else self._unk_id for i in ids)
        return " ".join(self._target[i] for i in known if i not in (self._bos_id, self._eos_id))

    def save(self, folder: Path) -> dict[str, Any]:
        for side, words in [("src", self._source), ("trg", self._target)]:
            (folder / f"{side}_vocab.txt").write_text("".join(f"{w}\n" for w in words), "utf-8")
        return {
            "kind": "words",
            "bos_id": self._bos_id,
            "eos_id": self._eos_id,
            "unk_id": self._unk_id,
        }


def read_words(path: Path) -> list[str]:
    return [line.rstrip(" \t") for line in read_text(path).removesuffix("\n").split("\n")]


def read_tokenizer(folder: Path, kind: str, **ids: int) -> Tokenizer:
    if kind == "words":
        source, target = (read_words(folder / f"{side}_vocab.txt") for side in ("src", "trg"))
        return WordTokenizer(source, target, **ids)
    return MarianTokenizer(folder) if kind == "marian" else JsonTokenizer(folder / "tokenizer.json")
