"""The config.ini and the headerless .bin files of a FasterTransformer folder."""

from __future__ import annotations

import ast
import collections
import configparser
import math
import re
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from ..base import _checks
from ..base._config import Config, read_text
from ..weights._packing import check_names
from ._ft_layout import EXPERTS, Part, Stack, list_parts

SETTINGS = "config.ini"

# The converters write these too, and no model reads them.
_SPARE = re.compile(
    r"shared\.weight\.bin|pytorch_model\.bin"
    r"|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight\.\d+\.bin"
)


def _value(text: str) -> object:
    """Parses a setting, which the converters write as a Python literal or as bare text."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


class Section(Config):
    def __init__(self, path: Path, section: str) -> None:
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read_string(read_text(path), path.name)
            texts = parser.items(section)
        except configparser.Error as error:
            raise ValueError(f"{path} cannot be parsed: {error}") from None
        self.path, self._section = path, section
        self.values = {key: _value(text) for key, text in texts}

    def name(self, key: str) -> str:
        return f"{key} in [{self._section}] of {self.path}"

    def flag(self, key: str, default: object = False) -> bool:
        return _checks.switch(self.name(key), self.get(key, default))


class Files:
    """Joins the slices of whatever number of tensor ranks the folder was saved for."""

    def __init__(self, folder: Path, dtype: np.dtype, deepspeed: bool) -> None:
        self._folder, self._dtype, self._deepspeed = folder, dtype, deepspeed
        self.names = {path.name for path in folder.iterdir() if path.suffix == ".bin"}
        split = (re.fullmatch(r"(.*)\.\d+\.bin", name) for name in self.names)
        slices = collections.Counter(match[1] for match in split if match)
        # Most tensors decide the number of ranks, so that an error names the missing or stray file.
        self._ranks = max(statistics.multimode(slices.values()), default=1)

    def expert_layers(self, side: str) -> frozenset[int]:
        found = (re.match(rf"{side}\.layers\.(\d+)\.{EXPERTS}", name) for name in self.names)
        return frozenset(int(match[1]) for match in found if match)

    def parts(self, stack: Stack) -> list[Part]:
        """Lists the stack's tensors. A tied model without a head file uses the embedding's."""
        parts = list_parts(stack, self._deepspeed)
        (embedding,) = (part for part in parts if part.role == "embedding")
        if stack.tied and "lm_head.weight.bin" not in self.names:
            return [replace(p, name=embedding.name) if p.role == "head" else p for p in parts]
        return parts

    def _files(self, part: Part) -> list[Path]:
        ranks = [f".{rank}" for rank in range(self._ranks)] if part.runs else [""]
        return [self._folder / f"{part.name}{rank}.bin" for rank in ranks]

    def counts(self, part: Part) -> list[int]:
        """Returns, for each of the part's files, the whole part's size as that file implies it."""
        files = self._files(part)
        return [len(files) * file.stat().st_size // self._dtype.itemsize for file in files]

    def check_names(self, parts: Iterable[Part], beneath: str | tuple[str, ...] = "") -> None:
        """Checks for missing files, and for unused ones whose names start with `beneath`."""
        needed = [file.name for part in parts for file in self._files(part)]
        spare = [n for n in self.names if _SPARE.fullmatch(n) or not n.startswith(beneath)]
        check_names(self.names, needed, spare)

    def check_sizes(self, parts: Iterable[Part]) -> None:
        for part in parts:
            files = self._files(part)
            share = f"1/{len(files)} of " if len(files) > 1 else ""
            shape = [part.experts, *part.shape] if part.experts else list(part.shape)
            for file in files:
                size = file.stat().st_size
                whole = size * len(files) == part.size * self._dtype.itemsize
                if not whole or math.prod(part.shape) % ((part.runs or 1) * len(files)):
                    raise ValueError(
                        f"{file} has {size} bytes; the model's settings need {share}a "
                        f"{self._dtype} tensor {shape}"
                    )

    def read(self, part: Part, expert: int) -> np.ndarray:
        """Reads the whole tensor, flattened. Of a part with experts, it reads only that expert."""
        files = self._files(part)
        count = math.prod(part.shape) // len(files)
        offset = expert * count * self._dtype.itemsize
        slices = [np.fromfile(file, self._dtype, count, offset=offset) for file in files]
        return np.concatenate([one.reshape(part.runs or 1, -1) for one in slices], 1).ravel()


def stored_dtype(folder: Path, declared: DTypeLike, width: int) -> np.dtype:
    """Checks a file's size: Megatron-DeepSpeed's converter writes float32 whatever it declares."""
    norm = folder / "encoder.final_layernorm.weight.bin"
    return np.dtype(np.float32 if norm.exists() and norm.stat().st_size == 4 * width else declared)
