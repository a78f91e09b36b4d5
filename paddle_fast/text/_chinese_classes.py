"""The rules of PaddleNLP's tokenizer classes for Chinese, which have vocabularies of words."""

# ruff: noqa: RUF012  (PieceTokenizer declares these tables as class variables.)

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from . import _words
from ._piece_tokenizer import ADDS_END, USUAL_TOKENS, PieceTokenizer, numbered, piece_model
from ._tokenizer import PromptLayout
from ._tokenizer_classes import SPACE, Around


def _lines(content: bytes) -> list[str]:
    """Unlike str.splitlines, keeps the rare separators that a vocabulary may have as tokens."""
    return [line.removesuffix("\n") for line in io.StringIO(content.decode(), newline=None)]


class PegasusChinese(PieceTokenizer):
    kind, files, trims = "paddlenlp pegasus", ("vocab.txt",), True
    tokens = USUAL_TOKENS | {"sep_token": "[SEP]", "cls_token": "[CLS]", "mask_token": "<mask_2>"}
    defaults = ADDS_END | {"do_lower_case": True, "mask_token_sent": "<mask_1>"}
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
        self._words = numbered(self._options[roles[w]] if w in roles else w for w in lines)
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


class UNIMO(_Unified):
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


class UnifiedTransformer(_Unified):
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
