"""The tokenizers that PaddleNLP and transformers write in Python, and that have no tokenizer.json.

All find the added tokens in a text, cut what lies between them into pieces, and look those up.
"""

from __future__ import annotations

import abc
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ._chat import ChatTemplate
from ._control_tokens import any_of
from ._subword_tokenizer import SubwordTokenizer
from ._tokenizer import REPLACEMENT
from ._tokenizer_classes import Around, asked_ends
from ._tokenizer_settings import Added, TokenizerSettings

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

USUAL_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
ADDS_END = {"add_eos_token": True}


def numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: i for i, name in enumerate(names)}


def piece_model(content: bytes) -> SentencePieceProcessor:
    from sentencepiece import SentencePieceProcessor  # A tokenizer.json does without its 2 MB.

    return SentencePieceProcessor(model_proto=content)


class Unsupported(Exception):
    """A tokenizer is valid, but its ids cannot be reproduced."""


class PieceTokenizer(SubwordTokenizer):
    """A subclass gives the rules of one of the libraries' classes."""

    kind: ClassVar[str]  # its name in an export
    files: ClassVar[tuple[str, ...]]
    tokens: ClassVar[Mapping[str, object]]  # the special tokens, unless the settings name others
    defaults: ClassVar[Mapping[str, object]] = {}  # of the settings that it reads
    fixed: ClassVar[Mapping[str, object]] = {}  # settings for which it knows only this value
    cleans: ClassVar[bool] = True  # the default of clean_up_tokenization_spaces
    gap: ClassVar[str | None] = " "  # Decoding puts this around an added token, unless it is None.
    trims: ClassVar[bool] = False  # whether decoding strips the text between added tokens

    def __init__(
        self,
        contents: Sequence[bytes],  # of its files
        chat: ChatTemplate | None,
        options: dict[str, Any],  # its `defaults`, and the names of its special tokens
        found: list[Added],  # the tokens that are looked for in a text
        added: dict[str, int],  # the ids that the folder gives added tokens
    ) -> None:
        self._contents, self.chat, self._options = contents, chat, options
        self._saved = {"options": options, "found": found, "added": added}
        self.clean_up = options["clean_up_tokenization_spaces"]
        self.split_special_tokens = options["split_special_tokens"]
        own = self._load(*contents)
        self._vocabulary = own | added
        self._found = {token["content"]: token for token in found}
        for name in self._found:
            self._vocabulary.setdefault(name, len(self._vocabulary))
        self._apart = set() if self.gap is None else {*added, *(self._found.keys() - own.keys())}
        self._names = {i: name for name, i in self._vocabulary.items()}
        special = (name for name, token in self._found.items() if token["special"])
        self._special = {self._vocabulary[name]: name for name in special}
        self._unknown = self.token_id(options["unknown"])
        self.pad_id = self.token_id(options.get("pad_token", ""))
        self._any_found = re.compile(f"({any_of(self._found)})")

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return all((folder / name).exists() for name in cls.files)

    @classmethod
    def read(cls, folder: Path, chat: ChatTemplate | None, **saved: Any) -> PieceTokenizer:
        return cls([(folder / name).read_bytes() for name in cls.files], chat, **saved)

    @classmethod
    def of_checkpoint(
        cls, settings: TokenizerSettings, found: list[Added], added: dict[str, int]
    ) -> PieceTokenizer:
        for key, value in cls.fixed.items():
            if (given := settings.get(key, value)) != value:
                raise Unsupported(f"{settings.name(key)} is {given!r}, and not {value!r}")
        usual = {"clean_up_tokenization_spaces": cls.cleans, "split_special_tokens": False}
        options = {
            key: settings.get(key, value) for key, value in {**usual, **cls.defaults}.items()
        }
        options |= settings.names()
        options["unknown"] = settings.unknown(None, [token["content"] for token in found])
        folder = settings.path.parent
        return cls.read(folder, settings.chat(), options=options, found=found, added=added)

    def save(self, folder: Path) -> dict[str, object]:
        for name, content in zip(self.files, self._contents, strict=True):
            (folder / name).write_bytes(content)
        if self.chat:
            self.chat.save(folder)
        return {"kind": self.kind, **self._saved}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._contents, self.chat, *self._saved.values())

    @abc.abstractmethod
    def _load(self, *contents: bytes) -> dict[str, int]:
        """Reads its files, and returns the vocabulary."""

    @abc.abstractmethod
    def _pieces(self, text: str) -> Iterable[str]:
        """Cuts a text that holds no added token."""

    @abc.abstractmethod
    def _text(self, pieces: list[str]) -> str:
        """Joins pieces, among which is no added token."""

    def _prepared(self, text: str, first: bool) -> str:
        """Changes a text, or a later part of it, before its added tokens are looked for."""
        if not self._options.get("do_lower_case"):
            return text
        return re.sub(f"{self._any_found.pattern}|.", lambda m: m[1] or m[0].lower(), text)

    def _around(self) -> Around:
        """By default, the settings add_bos_token and add_eos_token decide."""
        return asked_ends(self._options)

    def _id_of(self, role: str) -> int:
        return self._vocabulary[self._options[role]]

    def _whole(self, ids: list[int]) -> list[int]:
        before, after = self._around()
        return [*map(self._id_of, before), *ids, *map(self._id_of, after)]

    def token_id(self, name: str) -> int | None:
        return self._vocabulary.get(name)

    def _name(self, token: int) -> str | None:
        return self._names.get(token)

    def added_names(self) -> Collection[str]:
        return self._vocabulary.keys()  # SentencePiece keeps some pieces whole by itself.

    def _looked_up(self, text: str, literal: bool) -> list[int]:
        pieces = list(self._pieces(text))
        if literal:
            controls = self.controls.names - {self._options["unknown"]}
            pieces = [part for p in pieces for part in (p if p in controls else [p])]
        unknown = self._vocabulary.get(self._options["unknown"], 0)
        return [self._vocabulary.get(piece, unknown) for piece in pieces]

    def _encode(self, parts: list[str], literal: bool, whole: bool) -> list[int]:
        """Takes a list in which texts and whole tokens alternate."""
        ids = []
        for i in range(0, len(parts), 2):
            text, after = parts[i], parts[i + 1 : i + 2]
            if i and self._found.get(parts[i - 1], {}).get("rstrip"):
                text = text.lstrip()
            if after and self._found.get(after[0], {}).get("lstrip"):
                text = text.rstrip()
            ids += self._looked_up(text, literal) if text else []
            ids += [self._vocabulary[name] for name in after]
        return self._whole(ids) if whole else ids

    def _ids(self, text: str, whole: bool = False) -> list[int]:
        return self._encode(self._any_found.split(self._prepared(text, True)), False, whole)

    def _literal_ids(self, parts: Sequence[str], whole: bool) -> list[int]:
        others = f"({any_of(self._found.keys() - self.controls.names)})"
        finer: list[str] = []
        for i, part in enumerate(parts):
            finer += [part] if i % 2 else re.split(others, self._prepared(part, i == 0))
        return self._encode(finer, True, whole)

    def _in_the_middle(self, ids: Sequence[int]) -> str:
        names = [self._names[token] for token in ids]
        if self._apart.issuperset(names):
            return "".join(f"{self.gap}{name}" for name in names)
        return self._text(["a", *names]).removeprefix(self._text(["a"]))

    def join(self, ids: Sequence[int], special: bool = False) -> str:
        shown = (i for i in ids if special or i not in self._special or i == self._unknown)
        names = (REPLACEMENT if self._is_unknown(i) else self._names[i] for i in shown)
        texts = []
        for apart, group in itertools.groupby(names, self._apart.__contains__):
            run = list(group)
            texts += run if apart else [self._text(run).strip() if self.trims else self._text(run)]
        return (self.gap or "").join(texts)
