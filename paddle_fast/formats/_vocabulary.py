"""A PaddleNLP model's vocabularies, checked against its embeddings, and its special ids."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..base import _checks
from ..text._word_tokenizer import read_words
from ._training_run import RunConfig

# These are each role's usual tokens. The first three roles have the order of `special_token`.
_USUAL = {
    "bos": ["<s>", "<bos>", "[BOS]"],
    "eos": ["<e>", "</s>", "<eos>", "[EOS]"],
    "unk": ["<unk>", "<UNK>", "[UNK]"],
    "pad": ["<pad>", "<PAD>", "[PAD]", "<blank>"],
}
_USUAL_IDS = {"bos": 0, "eos": 1, "unk": 2}
_LOOKS_SPECIAL = re.compile(r"<.+>|\[.+\]|_.+|[A-Z]{3,}")


class SpecialIds(NamedTuple):
    bos: int
    eos: int
    unk: int
    pad: int


class Vocabulary(NamedTuple):
    path: Path
    words: list[str]


def read_vocabulary(path: Path, rows: int, config: RunConfig) -> Vocabulary:
    """Checks its length against the embedding's `rows`, which are rounded up to pad_factor."""
    words, factor = read_words(path), config.size("pad_factor", 8)
    while len(words) > rows and not words[-1]:
        words.pop()
    if words[:1] == [""]:
        raise ValueError(f"{path} starts with a blank line, which would shift every id")
    if rows not in (len(words), -(-len(words) // factor) * factor):
        raise ValueError(
            f"{path} has {len(words)} lines, but the checkpoint's embedding has {rows} rows; the "
            f"lines must be as many, or round up to that with pad_factor, which is {factor}"
        )
    return Vocabulary(path, words)


def stated_ids(config: RunConfig, source: np.ndarray, target_rows: int) -> SpecialIds:
    """Reads the special ids of a model that has no vocabulary from its settings."""
    named = [f"{role}_token" for role in _USUAL]
    config.refuse([*named, "unk_idx", "special_token"], "it needs a vocabulary, as vocab_file")
    bos, both = config.token("bos_idx", target_rows, 0), min(len(source), target_rows)
    eos = config.token("eos_idx", target_rows, 1)
    # Training leaves the pad's row at zero, unless the projection shares it.
    zero = np.flatnonzero(~source.any(axis=1))
    if zero.size and bos not in zero and config.get("pad_idx", None) is None:
        raise ValueError(
            f"the embedding's row {zero[0]} is zero and that of bos_idx, {bos}, is not, so "
            "training had a pad token; give its id as pad_idx, or give the vocabulary"
        )
    return SpecialIds(bos, eos, 0, config.token("pad_idx", both, bos))


def _candidates(role: str, config: RunConfig, words: list[str]) -> list[str]:
    """Lists the vocabulary's tokens that may have this role, the likeliest first."""
    token_key, id_key = f"{role}_token", f"{role}_idx"
    if id_key in config.given:
        config.refuse([token_key], f"{id_key} is given too")
        return [words[config.token(id_key, len(words))]]
    if (named := config.get(token_key, None)) is not None:
        if _checks.text(config.name(token_key), named) not in words:
            raise ValueError(f"{config.name(token_key)} is {named!r}, which the vocabulary lacks")
        return [named]
    listed = _checks.sequence(config.name("special_token"), config.get("special_token", []))
    place = list(_USUAL).index(role)
    others = {word for other, usual in _USUAL.items() if other != role for word in usual}
    present = {word for word in [*listed[place : place + 1], *_USUAL[role]] if word in words}
    # The YAML's id may be stale, so it counts last, and only if its word looks like a special one.
    stated = config.get(id_key, _USUAL_IDS.get(role, len(words)))
    index = _checks.integer(config.name(id_key), stated)
    numbered = filter(_LOOKS_SPECIAL.fullmatch, words[index : index + 1])
    # A vocabulary opens with its special tokens; further down, such a token is ordinary text.
    return [word for word in [*sorted(present, key=words.index), *numbered] if word not in others]


def _pad(
    found: list[str],
    others: dict[str, str],
    config: RunConfig,
    source: Vocabulary,
    embedding: np.ndarray,
) -> str:
    """Decides whether training padded with a `found` token or with BOS. `others` is by role."""
    words = [*found, others["bos"]]
    ids = [source.words.index(word) for word in words]
    # Training leaves the pad's row at zero, unless the projection shares it.
    if zero := [index for index in ids if not embedding[index].any()]:
        return source.words[zero[0]]
    if len(words) == 1:
        return words[0]
    if (stated := config.get("pad_idx", None)) in ids:
        return source.words[stated]
    # Training with a pad token writes a vocabulary that opens in this order.
    if source.words[:4] == [others["bos"], others["eos"], words[0], others["unk"]]:
        return words[0]
    # The pad is embedded as zeros, so the choice changes the first step of every output.
    raise ValueError(
        f"{source.path} has {words[0]} on line {ids[0] + 1}, and the checkpoint does not show "
        f"whether training padded with it or with {words[-1]}; name one as pad_token, or with "
        "--pad-token"
    )


def special_ids(
    config: RunConfig, source: Vocabulary, target: Vocabulary, embedding: np.ndarray
) -> SpecialIds:
    """Finds the ids by their tokens, since a YAML's ids may belong to another vocabulary."""
    tokens: dict[str, str] = {}
    for role, usual in _USUAL.items():
        found = _candidates(role, config, source.words)
        if role == "pad" and not (config.get("pad_token", None) or "pad_idx" in config.given):
            found = [_pad(found, tokens, config, source, embedding)]
        if not found:
            raise ValueError(
                f"{source.path} has no {usual[0]}; if no line is missing, name its {role} token "
                f"as {role}_token, or with --{role}-token"
            )
        tokens[role] = found[0]
    ids = SpecialIds(*map(source.words.index, tokens.values()))
    for token, index in zip(tokens.values(), ids, strict=True):
        if target.words[index : index + 1] != [token]:
            raise ValueError(
                f"{token} is line {index + 1} of {source.path}, but not of {target.path}; the "
                "model has one id for it"
            )
    return ids
