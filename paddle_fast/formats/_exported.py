"""Reads and writes an exported folder. Its graph is not read, so any Paddle can open it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..base._config import Config, read_text
from ..base._dtypes import STORED_DTYPES
from ..engine import _checksums, _library
from ..engine._checksums import CHECKSUMS, MANIFEST
from ..text._json_tokenizer import DEFINITION, JsonTokenizer
from ..text._languages import Multilingual
from ..text._marian_tokenizer import MarianTokenizer
from ..text._piece_classes import BY_KIND
from ..text._tokenizer import Languages, Tokenizer
from ..text._tokenizer_settings import TokenizerSettings
from ..text._word_tokenizer import CODES, WordTokenizer, read_words
from . import _pdiparams
from ._checkpoint import ALL_LACKING, LACKING, Profile

GRAPH = "model"  # the stem of the graph's files
WEIGHTS = f"{GRAPH}.pdiparams"
C_MODEL = "paddle_fast.model"  # what a C program reads in place of the manifest
FORMAT_VERSION = 2

# These are the files of each kind of tokenizer. Format 1 lets a manifest leave out its file list.
_TOKENIZER_FILES = {
    "json": ["tokenizer.json"],
    "marian": ["source.spm", "target.spm", "vocab.json", "target_vocab.json"],
    "words": ["src_vocab.txt", "trg_vocab.txt"],
}


def write_manifest(folder: Path, **entries: object) -> None:
    """Must be called last, since the manifest and the checksums list the files of `folder`."""
    names = sorted(path.name for path in folder.iterdir())
    values = {"format_version": FORMAT_VERSION, **entries, "files": [*names, CHECKSUMS]}
    text = json.dumps(values, indent=1, default=lambda array: array.tolist())
    # It has no final newline: an editor may add one, but taking one away would count as a cut.
    (folder / MANIFEST).write_text(text)
    data = [name for name in (MANIFEST, *names) if name not in _library.FILES]
    _checksums.write(folder, data, FORMAT_VERSION)


def _read_manifest(folder: Path) -> Config:
    manifest = Config(folder / MANIFEST)
    if (version := manifest.size("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"{manifest.path} has format version {version}, but this paddle_fast reads versions up "
            f"to {FORMAT_VERSION}; upgrade paddle-fast, unless the file is damaged"
        )
    return manifest


def _check_small_files(folder: Path, manifest: Config) -> int | None:
    """Returns the checksum that the weights must have. Format 1 has none."""
    if manifest.size("format_version") == 1 and not (folder / CHECKSUMS).exists():
        return None
    due = _checksums.check_small_files(folder)
    # A tokenizer would do without some of its files, and read text differently.
    for name in set(map(str, _manifests_files(folder, manifest))) - {*_library.FILES, C_MODEL}:
        if not name.startswith(f"{GRAPH}.") and not (folder / name).exists():
            raise ValueError(f"{folder / name} is missing; copy the whole export")
    return due


def _holds_only_a_template(path: Path) -> bool:
    """Tells an export's tokenizer_config.json from transformers', which has further settings."""
    try:
        keys = {key for key in Config(path).values if not key.endswith("_token")}
    except (OSError, ValueError):
        return False
    return keys == {"chat_template"}


def _implied_files(folder: Path, manifest: Config) -> list[str]:
    """Infers the files of an export whose manifest has no list, apart from the op library's."""
    kind = manifest.section("tokenizer").get("kind", None)
    names = [WEIGHTS, *_TOKENIZER_FILES.get(kind, [])]
    if kind == "json" and _holds_only_a_template(folder / "tokenizer_config.json"):
        names.append("tokenizer_config.json")
    if manifest.get("paddle_build").startswith("2.") or not (folder / f"{GRAPH}.json").exists():
        return [*names, f"{GRAPH}.pdmodel", f"{WEIGHTS}.info"]
    return [*names, f"{GRAPH}.json"]


def _manifests_files(folder: Path, manifest: Config) -> list[str]:
    names = manifest.get("files", None) or _implied_files(folder, manifest)
    if not isinstance(names, list):
        raise ValueError(f"{manifest.name('files')} is {names!r}; it must be a list of names")
    return [MANIFEST, *names]


def written_files(folder: Path) -> list[str]:
    """Returns the names of the files that an export has written in `folder`, if there is one.

    Either list of them will do, so that a new export can replace a damaged one.
    """
    summed = _checksums.listed_files(folder, FORMAT_VERSION)
    try:
        return [*summed, *_manifests_files(folder, _read_manifest(folder))]
    except (FileNotFoundError, ValueError):
        if not summed and (folder / MANIFEST).exists():
            raise
        return summed


def _read_tokenizer(folder: Path, kind: str, **settings: Any) -> Tokenizer:
    if kind == "multilingual":
        return Multilingual(_read_tokenizer(folder, **settings.pop("text")), Languages(**settings))
    if kind in BY_KIND:
        return BY_KIND[kind].read(folder, TokenizerSettings(folder).chat(), **settings)
    if kind == "words":
        source, target = (read_words(folder / f"{side}_vocab.txt") for side in ("src", "trg"))
        codes = (folder / CODES).read_bytes() if (folder / CODES).is_file() else None
        return WordTokenizer(source, target, codes=codes, **settings)
    if kind == "marian":
        return MarianTokenizer(folder, **settings)
    definition, chat = read_text(folder / DEFINITION).encode(), TokenizerSettings(folder).chat()
    try:
        return JsonTokenizer(definition, chat, **settings)
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{folder / DEFINITION} is not a valid tokenizer: {error}") from None


def _read_profile(first_id: int | None = None, **fields: Any) -> Profile:
    """Format 1 may also keep an option's default as `first_id`, or among the lacking settings."""
    profile = Profile(**fields)
    lacking = ALL_LACKING if profile.decoder_only else LACKING
    for name in set(profile.lacking) - set(lacking):
        profile.defaults[name] = profile.lacking.pop(name)
    if first_id is not None:
        profile.defaults["forced_bos_token_id"] = first_id
    return profile


class Exported:
    def __init__(self, folder: Path) -> None:
        manifest = _read_manifest(folder)
        self._checksum = _check_small_files(folder, manifest)
        if layer := manifest.get("layer", None):
            raise ValueError(
                f"{folder} is the traced graph of a {layer}, which only Paddle runs; open "
                f"{folder / GRAPH} with paddle.jit.load or Paddle Inference"
            )
        self.description: str = manifest.get("description")
        self.precision: str = manifest.get("precision")
        self._table_bytes: list[int] = manifest.get("token_table", [])
        self._path = folder / WEIGHTS
        settings = manifest.get("tokenizer", None)
        try:
            self.profile = _read_profile(**manifest.get("profile"))
            self._weights = [
                (STORED_DTYPES[kind], tuple(shape)) for kind, *shape in manifest.get("weights")
            ]
            self.tokenizer = _read_tokenizer(folder, **settings) if settings else None
        except (TypeError, KeyError) as error:
            raise ValueError(f"{manifest.path} is damaged: {error}") from None

    def weights(self, with_table: bool = False) -> Iterator[np.ndarray]:
        """Yields the weights, which are known to be whole only once all have been taken.

        The token table after them serves only the graph's stop strings.
        """
        table = [(np.dtype(np.uint8), (size,)) for size in self._table_bytes]
        count = len(self._weights) + with_table * len(table)
        arrays = _pdiparams.read(self._path, [*self._weights, *table], self._checksum)
        return (array for number, array in enumerate(arrays) if number < count)
