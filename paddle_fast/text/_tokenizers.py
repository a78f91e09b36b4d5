"""The tokenizers that have no tokenizer.json, and reading any that `export` saved."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from ..base._config import Config, read_text
from ._control_tokens import any_of
from ._json_tokenizer import DEFINITION, JsonTokenizer
from ._tokenizer import REPLACEMENT, Tokenizer
from ._tokenizer_classes import SPACE
from ._tokenizer_settings import TokenizerSettings, number_tokens


class MarianTokenizer(Tokenizer):
    """A SentencePiece model for each language, whose pieces a vocab.json numbers."""

    def __init__(
        self,
        folder: Path,
        added: Mapping[str, int] | None = None,
        special: Collection[str] = ("</s>", "<unk>", "<pad>"),
        clean_up: bool = False,
        end: str = "</s>",
        unknown: str = "<unk>",
        separate_vocabs: bool = True,
    ) -> None:
        self._source, self._target = (
            read_pieces(folder / f"{s}.spm") for s in ("source", "target")
        )
        self._ids, own = Config(folder / "vocab.json").values, folder / "target_vocab.json"
        self._target_ids = Config(own).values if separate_vocabs and own.exists() else self._ids
        self._added = dict(
            added or {name: self._ids[name] for name in special if name in self._ids}
        )
        if missing := {end, unknown} - set(self._added):
            raise ValueError(f"{folder / 'vocab.json'} lacks the token {missing.pop()}")
        self._special, self.clean_up = sorted(special), clean_up
        self._end, self._unknown, self.pad_id = end, unknown, self._ids.get("<pad>")
        pieces = {**self._added, **self._target_ids}
        self._words = {i: piece for piece, i in pieces.items() if piece != unknown}

    @classmethod
    def of_checkpoint(cls, folder: Path) -> MarianTokenizer:
        settings = TokenizerSettings(folder)
        settings.assume(eos_token="</s>", unk_token="<unk>", pad_token="<pad>")
        tokens = number_tokens(Config(folder / "vocab.json").values, settings.added([]))
        return cls(
            folder,
            {token["content"]: token["id"] for token in tokens},
            [token["content"] for token in tokens if token["special"]],
            settings.flag("clean_up_tokenization_spaces", False),
            settings.names().get("eos_token", "</s>"),
            settings.names().get("unk_token", "<unk>"),
            settings.flag("separate_vocabs", True),
        )

    def _read(self, text: str, literal: bool, model: Any, ids: Mapping[str, int]) -> list[int]:
        whole = [word for word in self._added if not (literal and word in self._special)]
        found = []
        for index, part in enumerate(re.split(f"({any_of(whole)})", text)):
            if index % 2:
                found.append(ids.get(part, self._added[part]))
                continue
            # A model with several target languages is told which by a token such as >>fr<<.
            language = re.match(r">>.*?<<", part, re.DOTALL)
            pieces = [language[0]] if language else []
            pieces += model.encode(part[language.end() if language else 0 :], out_type=str)
            found += [ids.get(piece, self._added[self._unknown]) for piece in pieces]
        return found

    def encode(self, text: str, literal: bool = False) -> list[int]:
        return [*self._read(text, literal, self._source, self._ids), self._added[self._end]]

    def encode_output(self, text: str, literal: bool = False, whole: bool = False) -> list[int]:
        ids = self._read(text, literal, self._target, self._target_ids)
        return [*ids, self._target_ids.get(self._end, self._added[self._end])] if whole else ids

    def has_unknown(self, ids: Sequence[int]) -> bool:
        return any(i not in self._words for i in ids)

    def lost_text(self, source: Sequence[int]) -> bool:
        return self._added[self._unknown] in source

    def spell(self, vocabulary: int) -> list[bytes]:
        return [self._words.get(i, "").replace(SPACE, " ").encode() for i in range(vocabulary)]

    def join(self, ids: Sequence[int], special: bool = False) -> str:
        pieces = (self._words.get(i, REPLACEMENT) for i in ids)
        text = self._target.decode_pieces([p for p in pieces if special or p not in self._special])
        # A piece that only the source model knows keeps its mark for a space.
        return (text or "").replace(SPACE, " ").strip()

    def save(self, folder: Path) -> dict[str, Any]:
        for side, model in [("source", self._source), ("target", self._target)]:
            (folder / f"{side}.spm").write_bytes(model.serialized_model_proto())
        for name, ids in [("vocab.json", self._ids), ("target_vocab.json", self._target_ids)]:
            (folder / name).write_text(json.dumps(ids))
        settings = {"added": self._added, "special": self._special, "clean_up": self.clean_up}
        return {"kind": "marian", **settings, "end": self._end, "unknown": self._unknown}


def read_pieces(path: Path) -> Any:
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError as error:
        raise ValueError(f"{path} is not a SentencePiece model: {error}") from None


class WordTokenizer(Tokenizer):
    """PaddleNLP's scripts: text is already split into BPE pieces, and stays so.

    As there, the unknown token shows by its name.
    """

    def __init__(
        self,
        source: Sequence[str],
        target: Sequence[str],
        bos_id: int,
        eos_id: int,
        unk_id: int,
        pad_id: int | None = None,
    ) -> None:
        self._source, self._target = source, target
        self._bos_id, self._eos_id, self._unk_id, self.pad_id = bos_id, eos_id, unk_id, pad_id
        self._ids = {word: index for index, word in enumerate(source)}
        self._target_ids = {word: index for index, word in enumerate(target)}

    def _read(self, text: str, literal: bool, ids: Mapping[str, int]) -> list[int]:
        controls = (self._bos_id, self._eos_id, self.pad_id) if literal else ()
        found = (ids.get(word, self._unk_id) for word in text.split())
        return [self._unk_id if i in controls else i for i in found]

    def encode(self, text: str, literal: bool = False) -> list[int]:
        return [*self._read(text, literal, self._ids), self._eos_id]

    def encode_output(self, text: str, literal: bool = False, whole: bool = False) -> list[int]:
        ids = self._read(text, literal, self._target_ids)
        return [*ids, self._eos_id] if whole else ids

    def has_unknown(self, ids: Sequence[int]) -> bool:
        return self._unk_id in ids or max(ids, default=0) >= len(self._target)

    def lost_text(self, source: Sequence[int]) -> bool:
        return self._unk_id in source

    def spell(self, vocabulary: int) -> list[bytes]:
        words = (self.join([i]) for i in range(vocabulary))
        return [f" {word}".encode() if word else b"" for word in words]

    def join(self, ids: Sequence[int], special: bool = False) -> str:
        # A checkpoint's vocabulary may be padded beyond the file's.
        known = (i if i < len(self._target) else self._unk_id for i in ids)
        hidden = () if special else (self._bos_id, self._eos_id)
        return " ".join(self._target[i] for i in known if i not in hidden)

    def save(self, folder: Path) -> dict[str, Any]:
        for side, words in [("src", self._source), ("trg", self._target)]:
            (folder / f"{side}_vocab.txt").write_text("".join(f"{w}\n" for w in words), "utf-8")
        ids = {"bos_id": self._bos_id, "eos_id": self._eos_id, "unk_id": self._unk_id}
        return {"kind": "words", **ids, "pad_id": self.pad_id}


def read_words(path: Path) -> list[str]:
    return [line.rstrip(" \t") for line in read_text(path).removesuffix("\n").split("\n")]


def read_tokenizer(folder: Path, kind: str, **settings: Any) -> Tokenizer:
    if kind == "words":
        source, target = (read_words(folder / f"{side}_vocab.txt") for side in ("src", "trg"))
        return WordTokenizer(source, target, **settings)
    if kind == "marian":
        return MarianTokenizer(folder, **settings)
    definition, chat = read_text(folder / DEFINITION).encode(), TokenizerSettings(folder).chat()
    try:
        return JsonTokenizer(definition, chat, **settings)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{folder / DEFINITION} is not a valid tokenizer: {error}") from None
