"""The rules of each tokenizer class that its library writes in Python."""

# ruff: noqa: RUF012  (PieceTokenizer declares these tables as class variables.)

from __future__ import annotations

import base64
import functools
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import tokenizers

from . import _words
from ._json_tokenizer import compiled
from ._languages import M2M100, MBART, MBART_50
from ._piece_tokenizer import PieceTokenizer, piece_model
from ._subword_tokenizer import BYTE_OF
from ._tokenizer import PromptLayout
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

_USUAL = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_ENDED = {"add_eos_token": True}
_BEGUN = {"add_bos_token": True, "add_eos_token": False}


def _numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: i for i, name in enumerate(names)}


def _lines(content: bytes) -> list[str]:
    """Unlike str.splitlines, keeps the rare separators that a vocabulary may have as tokens."""
    return [line.removesuffix("\n") for line in io.StringIO(content.decode(), newline=None)]


class _SentencePiece(PieceTokenizer):
    def _load(self, *contents: bytes) -> dict[str, int]:
        self._model = piece_model(contents[-1])
        return _numbered(self._model.id_to_piece(list(range(len(self._model)))))

    def _pieces(self, text: str) -> Iterable[str]:
        return self._model.encode(text, out_type=str)

    def _text(self, pieces: list[str]) -> str:
        # SentencePiece would drop a special token, but not the letters of its name.
        spelled = [part for p in pieces for part in (p if p in self._found else [p])]
        return self._model.decode_pieces(spelled)


class _M2M100(_SentencePiece):
    kind, files = "m2m100", ("vocab.json", "sentencepiece.bpe.model")
    tokens = _USUAL | {"bos_token": "<s>", "sep_token": "</s>"}
    defaults = _ENDED | {"language_codes": "m2m100"}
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
    kind, files, tokens, trims = "paddlenlp t5", ("spiece.model",), _USUAL, True
    defaults = {
        "do_lower_case": False,
        "remove_space": True,
        "keep_accents": True,
        "extra_ids": 100,
    }

    def _load(self, *contents: bytes) -> dict[str, int]:
        sentinels = (f"<extra_id_{i}>" for i in reversed(range(self._options["extra_ids"])))
        return _numbered([*super()._load(*contents), *sentinels])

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
    kind, files, defaults, trims = "paddlenlp mbart", ("sentencepiece.bpe.model",), _ENDED, True
    tokens = {**FAIRSEQ_TOKENS, "mask_token": {"content": "<mask>", "lstrip": True}}
    codes = MBART

    def _load(self, *contents: bytes) -> dict[str, int]:
        return _numbered(fairseq_order(list(super()._load(*contents)), self.codes))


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
    tokens = _USUAL | {"bos_token": "<bos>", "eos_token": "<eos>"}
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


class _PegasusChinese(PieceTokenizer):
    kind, files, trims = "paddlenlp pegasus", ("vocab.txt",), True
    tokens = _USUAL | {"sep_token": "[SEP]", "cls_token": "[CLS]", "mask_token": "<mask_2>"}
    defaults = _ENDED | {"do_lower_case": True, "mask_token_sent": "<mask_1>"}
    fixed = {
        "do_basic_tokenize": True,
        "tokenize_chinese_chars": True,
        "never_split": None,
        "strip_accents": None,
    }
    unsettled = re.compile(r"(?:[ '][a-z]{0,2}|[\d.])+\Z")

    # No space follows these: full-width punctuation, and ASCII's signs that join or open.
    _CLOSE = re.compile(
        "[-+/={(<[\xb7\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\u3001-\u3003\u3008-\u3011"
        "\u3014-\u301f\u3030\u303e\u303f\ufe4f\ufe51\ufe54\uff01-\uff0d\uff0f\uff1a-\uff20"
        "\uff3b-\uff40\uff5b-\uff64]"
    )

    def _load(self, *contents: bytes) -> dict[str, int]:
        # The vocabulary is BERT's, in which some tokens take other names.
        roles = {"[PAD]": "pad_token", "[UNK]": "unk_token", "[unused1]": "eos_token"}
        roles |= {"[unused2]": "mask_token_sent", "[unused3]": "mask_token"}
        lines = _lines(contents[0])
        self._words = _numbered(self._options[roles[w]] if w in roles else w for w in lines)
        return self._words

    def _pieces(self, text: str) -> Iterator[str]:
        unknown, lower = self._options["unk_token"], self._options["do_lower_case"]
        for word in _words.jieba_words(text, guess=False):
            known = word in self._words
            yield from [word] if known else _words.word_pieces(word, self._words, unknown, lower)

    def _text(self, pieces: list[str]) -> str:
        parts = []
        for last, piece in itertools.pairwise(["", *pieces]):
            joins = piece.startswith("##") or _words.is_chinese(piece)
            joins = joins or _words.is_punctuation(piece) or _words.is_chinese(last[-1:])
            spaced = (_words.is_punctuation(last) or not joins) and not self._CLOSE.match(last[-1:])
            parts.append(" " * spaced + piece.removeprefix("##"))
        return "".join(parts)

    def _in_the_middle(self, ids: Sequence[int]) -> str:
        """A Chinese word most often follows another, and then has no space before it."""
        text = super()._in_the_middle(ids)
        return text[1:] if text[:1] == " " and _words.is_chinese(text[1:2]) else text

    def cleaned(self, text: str) -> str:
        text = re.sub("' (re|m|s|t|ve|d|ll) ", r"'\1 ", text)
        return super().cleaned(re.sub(r"(\d\.) (\d)", r"\1\2", text))


class _Unified(PieceTokenizer):
    """One stack reads [CLS] source [SEP], and writes its output after a second [CLS]."""

    tokens = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
    trims = True
    output_end: str  # the setting that names an output's last token
    restarts: bool  # whether the output's positions count from zero

    def _ids(self, text: str, whole: bool = False) -> list[int]:
        """gen_encode and dialogue_encode look for no added token."""
        return self._encode([text], False, whole)

    def _literal_ids(self, parts: Sequence[str], whole: bool) -> list[int]:
        return self._encode(list(parts), True, whole)

    def _around(self) -> Around:
        return [], [self.output_end]

    def encode(self, text: str, literal: bool = False) -> list[int]:
        start = self._id_of("cls_token")
        return [start, *self.encode_output(text, literal), self._id_of("sep_token"), start]

    def encode_after(self, prompt: Sequence[int], text: str, literal: bool) -> list[int]:
        return self.encode_output(text, literal)

    def layout(self, ids: Sequence[int]) -> PromptLayout:
        border = (self._id_of("sep_token"), self._id_of("cls_token"))
        pairs = enumerate(itertools.pairwise(ids), 1)
        source = next((i for i, pair in pairs if pair == border), len(ids))
        output = len(ids) - source
        positions = [*range(source), *range(output)] if self.restarts else list(range(len(ids)))
        return PromptLayout([0] * source + [1] * output, positions, source)


class _UNIMO(_Unified):
    kind, files, defaults = "paddlenlp unimo", ("vocab.txt",), {"do_lower_case": True}
    output_end, restarts = "mask_token", True

    def _load(self, *contents: bytes) -> dict[str, int]:
        self._words = {w: int(i) for w, i in (line.split("\t") for line in _lines(contents[0]))}
        return self._words

    def _pieces(self, text: str) -> Iterable[str]:
        unknown, lower = self._options["unk_token"], self._options["do_lower_case"]
        return _words.word_pieces(text, self._words, unknown, lower)

    def _text(self, pieces: list[str]) -> str:
        return " ".join(pieces).replace(" ##", "")


class _UnifiedTransformer(_Unified):
    kind, files = "paddlenlp unified transformer", ("vocab.txt", "spm.model")
    tokens = _Unified.tokens | {"pad_token": "[UNK]"}
    defaults = {"do_lower_case": False}
    fixed = {"special_tokens_file": ""}  # save_pretrained leaves that file behind.
    output_end, restarts = "sep_token", False

    def _load(self, *contents: bytes) -> dict[str, int]:
        self._model = piece_model(contents[1])
        rows = enumerate(line.rstrip().split("\t") for line in _lines(contents[0]))
        return {row[0].strip(): int(row[1]) if row[1:] else i for i, row in rows}

    def _pieces(self, text: str) -> Iterator[str]:
        text = _words.without_accents(" ".join(_words.jieba_words(text)))
        plain = str.maketrans("\u201c\u201d\u2018\u2019\u2014", "\"\"''-")
        for word in (text.lower() if self._options["do_lower_case"] else text).split():
            word = _words.without_controls(word.translate(plain))
            yield from self._model.encode(word, out_type=str)

    def _text(self, pieces: list[str]) -> str:
        text = re.sub(f"{SPACE}+", " ", "".join(pieces))
        return re.sub("</s> ?", "\n", text.replace("<s>", ""))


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
    "PegasusChineseTokenizer": _PegasusChinese,
    "Qwen2Tokenizer": _Qwen2,
    "T5Tokenizer": _T5,
    "UnifiedTransformerTokenizer": _UnifiedTransformer,
    "UNIMOTokenizer": _UNIMO,
}
BY_KIND = {kind.kind: kind for kind in [*TRANSFORMERS.values(), *PADDLENLP.values()]}
