"""The pipelines of transformers' tokenizer classes, as parts of a tokenizer.json.

Given a class, transformers takes only the vocabulary from the folder's file, and builds the rest
from the class and its settings. A file often says something else, as Flan-T5's does about spaces.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..base._config import Config
from ._languages import MBART, MBART_50

Definition = dict[str, Any]
Around = tuple[list[str], list[str]]  # the settings that name the tokens before and after a text
SPACE = "\u2581"

# Qwen2 and Llama 3 cut a text into these words. They differ in how many digits a word may have.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    pipeline: Callable[[Definition, Config], Definition]  # takes the stored definition and settings
    tokens: Mapping[str, object]  # the special tokens, unless the settings name others
    files: tuple[str, ...]  # the vocabulary's files, in a folder without a tokenizer.json
    around: Around | None = None
    sentinels: int = 0  # the number of tokens such as <extra_id_0>
    flags: Mapping[str, bool] = field(default_factory=dict)  # such as lstrip, for `tokens`
    extra: Sequence[str] = ()  # further special tokens
    reorder: Callable[[list[str]], list[str]] = list  # lists the tokens of a SentencePiece model


def asked_ends(settings: Mapping[str, object]) -> Around:
    """Returns what add_bos_token and add_eos_token ask for."""
    first, last = ["bos_token"], ["eos_token"]
    return first * bool(settings.get("add_bos_token")), last * bool(settings.get("add_eos_token"))


def merges_of(pieces: Collection[str]) -> list[tuple[str, str]]:
    """Returns the merges of a BPE whose file only lists its pieces, from the first to merge."""
    halves = ((piece[:n], piece[n:]) for piece in pieces for n in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in pieces and right in pieces]


def _bpe(stored: Definition, **fields: object) -> Definition:
    model = stored["model"]
    return {"type": "BPE", "vocab": model["vocab"], "merges": model.get("merges", []), **fields}


def _metaspace(scheme: str, split: bool) -> Definition:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split}


def _replace(old: str, new: str, kind: str = "String") -> Definition:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def _from_bytes(*before: Definition, strip: bool = False) -> Definition:
    after = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strip else []
    steps = [*before, {"type": "ByteFallback"}, {"type": "Fuse"}, *after]
    return {"type": "Sequence", "decoders": steps}


def _character_table(stored: Definition) -> list[Definition]:
    """Returns SentencePiece's own normaliser, if the file has it."""
    normalizer = stored.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    return [step for step in steps if step.get("type") == "Precompiled"][:1]


def _unigram(stored: Definition, **fields: object) -> Definition:
    return {**stored["model"], "type": "Unigram", "byte_fallback": False, **fields}


def _with_marked_spaces(
    model: Definition, normalizers: list[Definition], by_words: bool = False
) -> Definition:
    marks = _metaspace("always", split=True)
    words = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marks]}
    return {
        "model": model,
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": words if by_words else marks,
        "decoder": marks,
    }


_ONE_SPACE = _replace(" {2,}", " ", "Regex")
_NO_LAST_SPACE = {"type": "Strip", "strip_left": False, "strip_right": True}


def _t5(stored: Definition, settings: Config) -> Definition:
    return _with_marked_spaces(_unigram(stored), _character_table(stored), by_words=True)


def _pegasus(stored: Definition, settings: Config) -> Definition:
    if settings.get("offset", 103) != 103:
        raise ValueError(f"{settings.name('offset')} is {settings.get('offset')}; it must be 103")
    unknown = [piece for piece, _ in stored["model"]["vocab"]].index("<unk>")
    first = _character_table(stored) or [_replace("\n", " ")]
    return _with_marked_spaces(_unigram(stored, unk_id=unknown), [*first, _ONE_SPACE])


def _mbart(stored: Definition, settings: Config) -> Definition:
    steps = [*_character_table(stored), _NO_LAST_SPACE, _replace(" {2,}", SPACE, "Regex")]
    return _with_marked_spaces(_unigram(stored, unk_id=3), steps, by_words=True)


def _mbart_50(stored: Definition, settings: Config) -> Definition:
    steps = [*_character_table(stored), _NO_LAST_SPACE, _ONE_SPACE]
    return _with_marked_spaces(_unigram(stored, unk_id=3), steps)


def _nllb(stored: Definition, settings: Config) -> Definition:
    table = _character_table(stored)
    model = _bpe(stored, fuse_unk=True, unk_token="<unk>")
    return _with_marked_spaces(model, table and [*table, _ONE_SPACE])


def fairseq_order(pieces: list[str], codes: Sequence[str] = ()) -> list[str]:
    """fairseq puts its own four tokens in place of SentencePiece's three, and the codes last."""
    return ["<s>", "<pad>", "</s>", "<unk>", *pieces[3:], *codes, *(["<mask>"] if codes else [])]


def _pegasus_order(pieces: list[str]) -> list[str]:
    return ["<pad>", "</s>", "<mask_1>", "<mask_2>", *_PEGASUS_SPARE, *pieces[2:]]


def _byt5(stored: Definition, settings: Config) -> Definition:
    pieces = ["<pad>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    model = _bpe({"model": {"vocab": vocabulary}}, byte_fallback=True)
    return {"model": model, "decoder": _from_bytes()}


def _llama(stored: Definition, settings: Config) -> Definition:
    spaced = settings.flag("add_prefix_space", True)
    scheme = "never" if not spaced else "always" if settings.flag("legacy", False) else "first"
    return {
        "model": _bpe(stored, fuse_unk=True, byte_fallback=True),
        "pre_tokenizer": _metaspace(scheme, split=False),
        "decoder": _from_bytes(_replace(SPACE, " "), strip=spaced),
    }


def _code_llama(stored: Definition, settings: Config) -> Definition:
    settings.values["legacy"] = False
    settings.assume(add_bos_token=True)
    return _llama(stored, settings)


def _gemma(stored: Definition, settings: Config) -> Definition:
    return {
        "model": _bpe(stored, fuse_unk=True, byte_fallback=True, unk_token="<unk>"),
        "normalizer": _replace(" ", SPACE),
        "decoder": _from_bytes(_replace(SPACE, " ")),
    }


def byte_level(model: Definition, spaced: bool = False) -> Definition:
    step = {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": True}
    return {"model": model, "pre_tokenizer": step, "decoder": step}


def _byte_level(stored: Definition, settings: Config) -> Definition:
    return byte_level(_bpe(stored), settings.flag("add_prefix_space", False))


def by_words(model: Definition, digits: int, spaced: bool = False) -> Definition:
    """A byte-level BPE whose merges stay within one of WORDS."""
    words = {"type": "Split", "pattern": {"Regex": WORDS % digits}, "behavior": "Isolated"}
    step = byte_level(model, spaced)["decoder"]
    steps = [{**words, "invert": False}, {**step, "use_regex": False}]
    return {
        "model": model,
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": step,
    }


def _qwen2(stored: Definition, settings: Config) -> Definition:
    return by_words(_bpe(stored), 1, settings.flag("add_prefix_space", False))


_T5_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
_LLAMA_TOKENS = _ENDS | {"unk_token": "<unk>"}
_INFILLING = {"prefix": "PRE", "middle": "MID", "suffix": "SUF", "eot": "EOT"}
_CODE_TOKENS = _LLAMA_TOKENS | {f"{role}_token": f"{SPACE}<{n}>" for role, n in _INFILLING.items()}
_CODE_TOKENS["fill_token"] = "<FILL_ME>"
FAIRSEQ_TOKENS = _T5_TOKENS | _ENDS
FAIRSEQ_TOKENS |= {"sep_token": "</s>", "cls_token": "<s>", "mask_token": "<mask>"}
END_OF_TEXT = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
_PEGASUS_SPARE = [f"<unk_{i}>" for i in range(2, 103)]
_ENDED: Around = ([], ["eos_token"])
_ROBERTA = TokenizerClass(
    _byte_level, FAIRSEQ_TOKENS, ("vocab.json", "merges.txt"), (["cls_token"], ["sep_token"])
)


def _fairseq(
    pipeline: Callable[[Definition, Config], Definition], codes: Sequence[str] = ()
) -> TokenizerClass:
    reorder = functools.partial(fairseq_order, codes=codes)
    tokens = {**FAIRSEQ_TOKENS, "mask_token": {"content": "<mask>", "lstrip": True}}
    files = ("sentencepiece.bpe.model",)
    return TokenizerClass(pipeline, tokens, files, _ENDED, extra=codes, reorder=reorder)


CLASSES = {
    "BartTokenizer": _ROBERTA,
    "ByT5Tokenizer": TokenizerClass(
        _byt5, _T5_TOKENS, (), _ENDED, 125, {"lstrip": True, "rstrip": True}
    ),
    "CodeLlamaTokenizer": TokenizerClass(_code_llama, _CODE_TOKENS, ("tokenizer.model",)),
    "GemmaTokenizer": TokenizerClass(
        _gemma,
        _T5_TOKENS | {"bos_token": "<bos>", "eos_token": "<eos>", "mask_token": "<mask>"},
        ("tokenizer.model",),
    ),
    "GPT2Tokenizer": TokenizerClass(
        _byte_level,
        dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
        ("vocab.json", "merges.txt"),
    ),
    "LlamaTokenizer": TokenizerClass(_llama, _LLAMA_TOKENS, ("tokenizer.model",)),
    "MBart50Tokenizer": _fairseq(_mbart_50, MBART_50),
    "MBartTokenizer": _fairseq(_mbart, MBART),
    "NllbTokenizer": _fairseq(_nllb),
    "PegasusTokenizer": TokenizerClass(
        _pegasus,
        _T5_TOKENS | {"mask_token": "<mask_2>"},
        ("spiece.model",),
        _ENDED,
        extra=["<mask_1>", *_PEGASUS_SPARE],
        reorder=_pegasus_order,
    ),
    "Qwen2Tokenizer": TokenizerClass(_qwen2, END_OF_TEXT, ("vocab.json", "merges.txt")),
    "RobertaTokenizer": _ROBERTA,
    "T5Tokenizer": TokenizerClass(_t5, _T5_TOKENS, ("spiece.model",), _ENDED, 100),
}

# A folder that names no class gets one by the start of its model_type. Llama has no default.
BY_FAMILY = {
    "bart": "RobertaTokenizer",
    "gemma": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "m2m_100": "M2M100Tokenizer",
    "mbart": "MBartTokenizer",
    "pegasus": "PegasusTokenizer",
    "qwen": "Qwen2Tokenizer",
    **dict.fromkeys(["mt5", "switch", "t5"], "T5Tokenizer"),
}
