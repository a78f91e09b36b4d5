"""The pipelines of transformers' tokenizer classes, as parts of a tokenizer.json.

Given a class, transformers takes only the vocabulary from the folder's file, and builds the rest
from the class and its settings. A file often says something else, as Flan-T5's does about spaces.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..base._config import Config

Definition = dict[str, Any]
SPACE = "\u2581"


@dataclass(frozen=True)
class TokenizerClass:
    pipeline: Callable[[Definition, Config], Definition]  # takes the stored definition and settings
    tokens: Mapping[str, str]  # the special tokens, unless the settings name others
    files: tuple[str, ...]  # the vocabulary's files, in a folder without a tokenizer.json
    around: tuple[list[str], list[str]] | None = None  # the tokens before and after every text
    sentinels: int = 0  # the number of tokens such as <extra_id_0>
    flags: Mapping[str, bool] = field(default_factory=dict)  # such as lstrip, for `tokens`


def _bpe(stored: Definition, **fields: object) -> Definition:
    model = stored["model"]
    return {"type": "BPE", "vocab": model["vocab"], "merges": model.get("merges", []), **fields}


def _metaspace(scheme: str, split: bool) -> Definition:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": split}


def _replace(old: str, new: str) -> Definition:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _from_bytes(*before: Definition, strip: bool = False) -> Definition:
    after = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strip else []
    steps = [*before, {"type": "ByteFallback"}, {"type": "Fuse"}, *after]
    return {"type": "Sequence", "decoders": steps}


def _t5(stored: Definition, settings: Config) -> Definition:
    normalizer = stored.get("normalizer") or {}
    steps = normalizer.get("normalizers", [normalizer])
    words = [{"type": "WhitespaceSplit"}, _metaspace("always", split=True)]
    return {
        "model": {**stored["model"], "type": "Unigram", "byte_fallback": False},
        "normalizer": next((step for step in steps if step.get("type") == "Precompiled"), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words},
        "decoder": _metaspace("always", split=True),
    }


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


def _byte_level(stored: Definition, settings: Config) -> Definition:
    spaced = settings.flag("add_prefix_space", False)
    step = {"type": "ByteLevel", "add_prefix_space": spaced, "trim_offsets": True}
    return {"model": _bpe(stored), "pre_tokenizer": step, "decoder": step}


_T5_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
_LLAMA_TOKENS = _ENDS | {"unk_token": "<unk>"}
_INFILLING = {"prefix": "PRE", "middle": "MID", "suffix": "SUF", "eot": "EOT"}
_CODE_TOKENS = _LLAMA_TOKENS | {f"{role}_token": f"{SPACE}<{n}>" for role, n in _INFILLING.items()}
_CODE_TOKENS["fill_token"] = "<FILL_ME>"
_ROBERTA = TokenizerClass(
    _byte_level,
    _T5_TOKENS | _ENDS | {"sep_token": "</s>", "cls_token": "<s>", "mask_token": "<mask>"},
    ("vocab.json", "merges.txt"),
    around=(["cls_token"], ["sep_token"]),
)

CLASSES = {
    "BartTokenizer": _ROBERTA,
    "ByT5Tokenizer": TokenizerClass(
        _byt5, _T5_TOKENS, (), ([], ["eos_token"]), 125, {"lstrip": True, "rstrip": True}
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
    "RobertaTokenizer": _ROBERTA,
    "T5Tokenizer": TokenizerClass(_t5, _T5_TOKENS, ("spiece.model",), ([], ["eos_token"]), 100),
}

# A folder that names no class gets one by the start of its model_type. Llama has no default.
BY_FAMILY = {
    "bart": "RobertaTokenizer",
    "gemma": "GemmaTokenizer",
    **dict.fromkeys(["mt5", "switch", "t5"], "T5Tokenizer"),
}
