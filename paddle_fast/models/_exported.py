"""An exported folder's manifest and weights, read without its graph, so under any Paddle."""

from __future__ import annotations

import dataclasses
import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ._checkpoint import Profile
from ._config import Config
from ._packing import STORED_DTYPES, Slab
from ._tokenizers import Tokenizer, read_tokenizer

MANIFEST = "paddle_fast.json"
GRAPH = "model"  # the stem of the graph's files
FORMAT_VERSION = 1

# What Paddle writes before each tensor: a version, a count of offset tables, another version, and
# the size of the description that comes between this and the values.
_HEADER = struct.Struct("<IQII")


def write_manifest(folder: Path, profile: Profile, **entries: Any) -> None:
    values = {"format_version": FORMAT_VERSION, "profile": dataclasses.asdict(profile), **entries}
    text = json.dumps(values, indent=1, default=lambda array: array.tolist())
    (folder / MANIFEST).write_text(text + "\n")


class Exported:
    def __init__(self, folder: Path) -> None:
        manifest = Config(folder / MANIFEST)
        if (version := manifest.size("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {version}, but this paddle_fast reads version "
                f"{FORMAT_VERSION}; upgrade paddle-fast"
            )
        self.description: str = manifest.get("description")
        self.precision: str = manifest.get("precision")
        self._table_bytes: list[int] = manifest.get("token_table", [])
        self._path = folder / f"{GRAPH}.pdiparams"
        settings: Mapping[str, Any] | None = manifest.get("tokenizer", None)
        try:
            self.profile = Profile(**manifest.get("profile"))
            self._weights = [
                (STORED_DTYPES[kind], tuple(shape)) for kind, *shape in manifest.get("weights")
            ]
            self.tokenizer: Tokenizer | None = (
                read_tokenizer(folder, **settings) if settings else None
            )
        except (TypeError, KeyError) as error:
            raise ValueError(f"{manifest.path} is damaged: {error}") from None

    def weights(self) -> Iterator[np.ndarray]:
        slab, damaged = Slab(), f"{self._path} is cut short, or belongs to another {MANIFEST}"
        with self._path.open("rb") as file:

            def fill(array: np.ndarray) -> np.ndarray:
                header = file.read(_HEADER.size)
                if len(header) < _HEADER.size or any(_HEADER.unpack(header)[:3]):
                    raise ValueError(damaged)
                file.seek(_HEADER.unpack(header)[3], 1)
                if file.readinto(array.view(np.uint8).data) != array.nbytes:
                    raise ValueError(damaged)
                return array

            for dtype, shape in self._weights:
                yield fill(slab.take(shape, dtype))
            for size in self._table_bytes:  # Only the graph needs it; a model has its tokenizer.
                fill(np.empty(size, np.uint8))
            if file.read(1):
                raise ValueError(damaged)
