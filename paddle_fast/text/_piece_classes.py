"""The rules of each tokenizer class that its library writes in Python."""

# ruff: noqa: RUF012  (PieceTokenizer declares these tables as class variables.)

from __future__ import annotations

import base64
import functools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import ClassVar

import tokenizers

from . import _words
from ._chinese_classes import UNIMO, PegasusChinese, UnifiedTransformer
from ._json_tokenizer import compiled
from ._languages import M2M100, MBART, MBART_50
from ._piece_tokenizer import ADDS_END, USUAL_TOKENS, PieceTokenizer, numbered, piece_model
from ._subword_tokenizer import BYTE_OF
from ._tokenizer_classes import (
    END_OF_TEXT,
    FAIRSEQ_TOKENS,
    SPACE,
    Around,
    Definition,
    by_words,
    byte_level,
    fairseq_order,
    merges_of,
)

_BEGUN = {"add_bos_token": True, "add_eos_token": False}


class _SentencePiece(PieceTokenizer):
    def _load(self, *contents: bytes) -> dict[str, int]:
        self._model = piece_model(contents[-1])
        return numbered(self._model.id_to_piece(list(range(len(self._model)))))

    def _pieces(self, text: str) -> Iterable[str]:
        return self._model.encode(text, out_type=str)

    def _text(self, pieces: list[str]) -> str:
        # SentencePiece would drop a special token, but not the letters of its name.
        spelled = [part for p in pieces for part in (p if p in self._found else [p])]
        return self._model.decode_pieces(spelled)


class _M2M100(_SentencePiece):
    kind, files = "m2m100", ("vocab.json", "sentencepiece.bpe.model")
    tokens = USUAL_TOKENS | {"bos_token": "<s>", "sep_token": "</s>"}
    defaults = ADDS_END | {"language_codes": "m2m100"}
    cleans, gap, trims = False, None, True

    def _load(self, *contents: bytes) -> dict[str, int]:
        super()._load(*contents)
        ids, codes = json.loads(contents[0]), M2M100[self._options["language_codes"]]
        return ids | {f"__{code}__": i for i, code in enumerate(codes, len(ids))}


class _Ernie(_SentencePiece):
    kind, files = "ernie", ("tokenizer.model",)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    defaults = {"add_bos_token": False, "add_eos_token": False}
    cleans, gap = False, None


class _T5(_SentencePiece):
    kind, files, tokens, trims = "paddlenlp t5", ("spiece.model",), USUAL_TOKENS, True
    defaults = {
        "do_lower_case": False,
        "remove_space": True,
        "keep_accents": True,
        "extra_ids": 100,
    }

    def _load(self, *contents: bytes) -> dict[str, int]:
        sentinels = (f"<extra_id_{i}>" for i in reversed(range(self._options["extra_ids"])))
        return numbered([*super()._load(*contents), *sentinels])

    def _pieces(self, text: str) -> Iterator[str]:
        text = " ".join(text.split()) if self._options["remove_space"] else text
        text = text.replace("``", '"').replace("''", '"')
        text = text if self._options["keep_accents"] else _words.without_accents(text)
        for piece in super()._pieces(text.lower() if self._options["do_lower_case"] else text):
            if not (piece[-2:-1].isdigit() and piece[-1] == ","):
                yield piece
                continue
            # As in ALBERT, a number is cut from the comma after it.
            first, *rest = super()._pieces(piece[:-1].replace(SPACE, ""))
            first = first if piece[0] == SPACE else first.removeprefix(SPACE)
            yield from filter(None, [first, *rest, ","])

    def _whole(self, ids: list[int]) -> list[int]:
        end = self._id_of("eos_token")
        return ids if ids[-1:] == [end] else [*ids, end]


class _MBart(_SentencePiece):
    kind, files, defaults, trims = "paddlenlp mbart", ("sentencepiece.bpe.model",), ADDS_END, True
    tokens = {**FAIRSEQ_TOKENS, "mask_token": {"content": "<mask>", "lstrip": True}}
    codes = MBART

    def _load(self, *contents: bytes) -> dict[str, int]:
        return numbered(fairseq_order(list(super()._load(*contents)), self.codes))


class _MBart50(_MBart):
    kind, codes = "paddlenlp mbart-50", MBART_50


class _Llama(_SentencePiece):
    kind, files, defaults = "paddlenlp llama", ("sentencepiece.bpe.model",), _BEGUN
    tokens = _Ernie.tokens

    def _id_of(self, role: str) -> int:
        """The class asks SentencePiece for these two, whatever the settings name."""
        return self._model.bos_id() if role == "bos_token" else self._model.eos_id()


class _Gemma(_SentencePiece):
    kind, files, defaults = "paddlenlp gemma", ("tokenizer.model",), _BEGUN
    tokens = USUAL_TOKENS | {"bos_token": "<bos>", "eos_token": "<eos>"}
    cleans, gap = False, ""


class _GPTChinese(_SentencePiece):
    """Spaces only mark where jieba cut the text, so two other signs stand for its white space."""

    kind, files = "paddlenlp chinese gpt", ("sentencepiece.model",)
    tokens = {"unk_token": "<unk>", "bos_token": "<bod>", "eos_token": "<eod>"}
    cleans, gap = False, ""

    def _pieces(self, text: str) -> Iterable[str]:
        signs = str.maketrans(" \n", "\u2582\u2583")
        return super()._pieces(" ".join(w.translate(signs) for w in _words.jieba_words(text)))

    def _text(self, pieces: list[str]) -> str:
        return super()._text(pieces).translate(str.maketrans("\u2582\u2583", " \n", " "))


class _ByteLevel(PieceTokenizer):
    files: ClassVar[tuple[str, ...]] = ("vocab.json", "merges.txt")

    def _load(self, *contents: bytes) -> dict[str, int]:
        return json.loads(contents[0])

    def _bpe(self) -> Definition:
        merges = [line.split() for line in self._merges(self._contents[1].decode())]
        return {"type": "BPE", "vocab": self._load(*self._contents), "merges": merges}

    def _merges(self, text: str) -> Iterable[str]:
        """BART's and GPT's classes skip the first and last lines, whatever those hold."""
        return text.split("\n")[1:-1]

    def _definition(self) -> Definition:
        return byte_level(self._bpe())

    @functools.cached_property
    def _model(self) -> tokenizers.Tokenizer:
        return compiled(json.dumps({"version": "1.0", "added_tokens": [], **self._definition()}))

    def _pieces(self, text: str) -> Iterable[str]:
        return self._model.encode(text, add_special_tokens=False).tokens

    def _text(self, pieces: list[str]) -> str:
        found = (bytes([BYTE_OF[c]]) if c in BYTE_OF else c.encode() for c in "".join(pieces))
        return b"".join(found).decode(errors="replace")


class _Bart(_ByteLevel):
    kind, tokens = "paddlenlp bart", _MBart.tokens

    def _around(self) -> Around:
        return ["cls_token"], ["sep_token"]


class _GPT(_ByteLevel):
    kind, tokens = "paddlenlp gpt", END_OF_TEXT | {"bos_token": "<|endoftext|>"}
    defaults = {"add_prefix_space": False, "add_bos_token": False}

    def _prepared(self, text: str, first: bool) -> str:
        return f" {text}" if first and self._options["add_prefix_space"] else text


class _Qwen2(_ByteLevel):
    kind, tokens, gap = "paddlenlp qwen2", END_OF_TEXT, ""

    def _merges(self, text: str) -> Iterable[str]:
        return filter(str.strip, re.sub(r"\A#version:.*", "", text).split("\n"))

    def _definition(self) -> Definition:
        return by_words(self._bpe(), digits=1)

    def _prepared(self, text: str, first: bool) -> str:
        return unicodedata.normalize("NFC", text)


_RESERVED = [f"<|reserved_special_token_{i}|>" for i in range(251)]
LLAMA_3_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>", *_RESERVED[:4], "<|start_header_id|>"]
LLAMA_3_TOKENS += ["<|end_header_id|>", _RESERVED[4], "<|eot_id|>", *_RESERVED[5:]]


class _Llama3(_Qwen2):
    """Its file is tiktoken's: on each line a token's bytes in base 64, and its rank."""

    kind, files, defaults, cleans = "paddlenlp llama 3", ("tokenizer.model",), _BEGUN, False
    tokens = {"bos_token": LLAMA_3_TOKENS[0], "eos_token": LLAMA_3_TOKENS[1]}

    def _ranks(self) -> dict[str, int]:
        letters = {byte: letter for letter, byte in BYTE_OF.items()}
        rows = (line.split() for line in self._contents[0].splitlines() if line)
        ranked = sorted((int(rank), base64.b64decode(token)) for token, rank in rows)
        return {token.decode("latin-1").translate(letters): rank for rank, token in ranked}

    def _load(self, *contents: bytes) -> dict[str, int]:
        ranks = self._ranks()
        return ranks | {name: i for i, name in enumerate(LLAMA_3_TOKENS, len(ranks))}

    def _definition(self) -> Definition:
        ranks = self._ranks()
        model = {"type": "BPE", "vocab": ranks, "merges": merges_of(ranks), "ignore_merges": True}
        return by_words(model, digits=3)

    def _id_of(self, role: str) -> int:
        return self._vocabulary[self.tokens[role]]


TRANSFORMERS: dict[str | None, type[PieceTokenizer]] = {
    "Ernie4_5Tokenizer": _Ernie,
    "M2M100Tokenizer": _M2M100,
}
PADDLENLP: dict[str, type[PieceTokenizer]] = {
    "BartTokenizer": _Bart,
    "GemmaTokenizer": _Gemma,
    "GPTChineseTokenizer": _GPTChinese,
    "GPTTokenizer": _GPT,
    "Llama3Tokenizer": _Llama3,
    "LlamaTokenizer": _Llama,
    "MBart50Tokenizer": _MBart50,
    "MBartTokenizer": _MBart,
    "PegasusChineseTokenizer": PegasusChinese,
    "Qwen2Tokenizer": _Qwen2,
    "T5Tokenizer": _T5,
    "UnifiedTransformerTokenizer": UnifiedTransformer,
    "UNIMOTokenizer": UNIMO,
}
BY_KIND = {kind.kind: kind for kind in [*TRANSFORMERS.values(), *PADDLENLP.values()]}
