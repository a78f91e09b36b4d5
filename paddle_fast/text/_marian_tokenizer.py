"""The tokenizer of Marian (OPUS-MT) models, which have no tokenizer.json."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..base._config import Config
from ._control_tokens import any_of
from ._piece_tokenizer import piece_model
from ._tokenizer import REPLACEMENT, Tokenizer
from ._tokenizer_classes import SPACE
from ._tokenizer_settings import TokenizerSettings, number_tokens

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor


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
        language_pair: Sequence[str | None] = (None, None),
    ) -> None:
        self.language_pair = language_pair
        self._source, self._target = (
            read_pieces(folder / f"{s}.spm") for s in ("source", "target")
        )
        self._ids, own = Config(folder / "vocab.json").values, folder / "target_vocab.json"
        self._target_ids = Config(own).values if separate_vocabs and own.exists() else self._ids
        tokens = filter(re.compile(">>.+<<").fullmatch, self._ids)
        self.task_prefixes = {token[2:-2]: f"{token} " for token in tokens}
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
            [settings.get(f"{side}_lang", None) for side in ("source", "target")],
        )

    def _encode(
        self, text: str, literal: bool, model: SentencePieceProcessor, ids: Mapping[str, int]
    ) -> list[int]:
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
        return [*self._encode(text, literal, self._source, self._ids), self._added[self._end]]

    def encode_output(self, text: str, literal: bool = False, whole: bool = False) -> list[int]:
        ids = self._encode(text, literal, self._target, self._target_ids)
        return [*ids, self._target_ids.get(self._end, self._added[self._end])] if whole else ids

    def has_unknown(self, ids: Sequence[int]) -> bool:
        return any(i not in self._words for i in ids)

    def source_has_unknown(self, source: Sequence[int]) -> bool:
        return self._added[self._unknown] in source

    def token_bytes(self, vocabulary: int) -> list[bytes]:
        return [self._words.get(i, "").replace(SPACE, " ").encode() for i in range(vocabulary)]

    def join(self, ids: Sequence[int], special: bool = False) -> str:
        pieces = (self._words.get(i, REPLACEMENT) for i in ids)
        text = self._target.decode_pieces([p for p in pieces if special or p not in self._special])
        # A piece that only the source model knows keeps its mark for a space.
        return (text or "").replace(SPACE, " ").strip()

    def save(self, folder: Path) -> dict[str, object]:
        for side, model in [("source", self._source), ("target", self._target)]:
            (folder / f"{side}.spm").write_bytes(model.serialized_model_proto())
        for name, ids in [("vocab.json", self._ids), ("target_vocab.json", self._target_ids)]:
            (folder / name).write_text(json.dumps(ids))
        settings = {"added": self._added, "special": self._special, "clean_up": self.clean_up}
        settings |= {"end": self._end, "unknown": self._unknown}
        return {"kind": "marian", **settings, "language_pair": self.language_pair}


def read_pieces(path: Path) -> SentencePieceProcessor:
    try:
        return piece_model(path.read_bytes())
    except RuntimeError as error:
        raise ValueError(f"{path} is not a SentencePiece model: {error}") from None
