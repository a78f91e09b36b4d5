"""Reads the weights of a folder that has a config.json: safetensors or torch's pickles."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors hand out bfloat16 arrays)
import numpy as np
import safetensors

from ..base._config import Config
from ..base._lazy import LazyArrays
from ._torch_file import read_torch_file

# transformers looks for the files in this order.
_USUAL = [
    name + ending
    for name in ("model.safetensors", "pytorch_model.bin")
    for ending in ("", ".index.json")
]


def _open(file: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from None


class _SafeTensors(LazyArrays):
    def __init__(self, files: Collection[Path]) -> None:
        self._files = {name: file for file in files for name in _open(file).keys()}  # noqa: SIM118
        self.formats = {(_open(file).metadata() or {}).get("format") for file in files}
        super().__init__(self._files, lambda name: self._open_file_of(name).get_tensor(name))

    def _open_file_of(self, name: str) -> safetensors.safe_open:
        """Opens the file anew each time, since an open mapping's pages count as used memory."""
        file = _open(self._files[name])
        if (dtype := file.get_slice(name).get_dtype()).startswith(("F4", "F6", "F8")):
            raise ValueError(f"the weight {name} is {dtype}; it must have 16 bits or more")
        return file

    def sliceable(self, name: str) -> Any:
        """Returns an object that has `get_shape`, and reads only the part that is indexed."""
        return self._open_file_of(name).get_slice(name)


def _find_files(config: Config) -> list[Path]:
    folder, named = config.path.parent, config.get("transformers_weights", None)
    found = [folder / name for name in ([named] if named else _USUAL) if (folder / name).exists()]
    if not (found or named) and len(saved := list(folder.glob("*.pt"))) == 1:
        return saved  # as torchtune leaves it
    if not found:
        wanted = named or "model.safetensors or pytorch_model.bin, whole or in shards"
        raise FileNotFoundError(f"{folder} has no {wanted}")
    if found[0].suffix != ".json":
        return found[:1]
    return sorted({folder / name for name in Config(found[0]).get("weight_map").values()})


def read_weights(config: Config) -> Mapping[str, np.ndarray]:
    files = _find_files(config)
    if all(file.suffix == ".safetensors" for file in files):
        return _SafeTensors(files)
    shard_of = {name: shard for shard in map(read_torch_file, files) for name in shard}
    return LazyArrays(shard_of, lambda name: shard_of[name][name])


def paddle_sign(config: Config, tensors: Mapping[str, np.ndarray]) -> str | None:
    """Names the evidence, if any, that matrices are stored as Paddle has them: [in, out]."""
    formats: set[str] = getattr(tensors, "formats", set())
    if "pt" in formats:
        return None
    signs = {
        "the safetensors' format": not formats.isdisjoint(["np", "pd"]),
        config.name("paddlenlp_version"): formats and "paddlenlp_version" in config.values,
        config.name("source"): formats and config.get("source", None) == "paddle",
    }
    return next((sign for sign, present in signs.items() if present), None)


def tied(tensors: Mapping[str, np.ndarray], *names: str) -> list[str]:
    """Returns, for each of the tensors that the settings tie together, the name to read.

    A checkpoint may store them under any of their names, and the first stored name serves all. As
    in transformers, a tensor that is stored with other values keeps them.
    """
    shared, *copies = [name for name in names if name in tensors] or names[:1]
    values = tensors[shared] if copies else np.empty(0)
    own = [name for name in copies if not np.array_equal(tensors[name], values)]
    return [name if name in own else shared for name in names]


def read_torch_weights(config: Config) -> Mapping[str, np.ndarray]:
    """Reads the weights of a family that supports only torch's layout of matrices, [out, in]."""
    tensors = read_weights(config)
    if sign := paddle_sign(config, tensors):
        raise ValueError(
            f"{sign} shows that Paddle wrote these weights, with matrices [in, out]; "
            f"{config.get('model_type')} is read only in Hugging Face's layout"
        )
    return tensors
