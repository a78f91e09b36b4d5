"""Reads the weights beside a config.json: safetensors, or torch's or Paddle's pickles."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (lets safetensors hand out bfloat16 arrays)
import numpy as np
import safetensors

from ..base._config import Config
from ..base._dtypes import from_paddle
from ..base._lazy import LazyArrays
from ._pdparams import read_pdparams
from ._torch_file import read_torch_file

# transformers and PaddleNLP look for their files in this order.
WEIGHT_FILES = [
    name + ending
    for name in ("model.safetensors", "pytorch_model.bin", "model_state.pdparams")
    for ending in ("", ".index.json")
]


class Stored(NamedTuple):
    tensors: Mapping[str, np.ndarray]
    paddle_layout: bool  # A Linear's matrix is [in, out], and not [out, in].


def _open(file: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from None


class _SafeTensors(LazyArrays):
    def __init__(self, files: Collection[Path]) -> None:
        self._files = {name: file for file in files for name in _open(file).keys()}  # noqa: SIM118
        self.formats = {(_open(file).metadata() or {}).get("format") for file in files}
        super().__init__(
            self._files, lambda name: from_paddle(self._open_file_of(name).get_tensor(name))
        )

    def _open_file_of(self, name: str) -> safetensors.safe_open:
        """Opens the file anew each time, since an open mapping's pages count as used memory."""
        file = _open(self._files[name])
        if (dtype := file.get_slice(name).get_dtype()).startswith(("F4", "F6", "F8")):
            raise ValueError(f"the weight {name} is {dtype}; it must have 16 bits or more")
        return file

    def sliceable(self, name: str) -> Any:
        """Returns an object that has `get_shape`, and reads only the part that is indexed."""
        return self._open_file_of(name).get_slice(name)


def _find_file(config: Config) -> Path:
    folder, named = config.path.parent, config.get("transformers_weights", None)
    found = [
        folder / name for name in ([named] if named else WEIGHT_FILES) if (folder / name).exists()
    ]
    if not (found or named) and len(saved := list(folder.glob("*.pt"))) == 1:
        return saved[0]  # as torchtune leaves it
    if not found and (parts := sorted(folder.glob("model*.[tp]p[0-9]*"))):
        raise ValueError(
            f"{parts[0]} is one rank's part of a model; save the whole with "
            "save_pretrained(merge_tensor_parallel=True), or merge the parts with PaddleNLP"
        )
    if not found:
        wanted = (
            named
            or "model.safetensors, pytorch_model.bin or model_state.pdparams, whole or in shards"
        )
        raise FileNotFoundError(f"{folder} has no {wanted}")
    return found[0]


def read_file(path: Path) -> Mapping[str, np.ndarray]:
    """Reads a file of weights, or the shards that it lists if it is an index."""
    files = [path]
    if path.suffix == ".json":
        files = sorted({path.parent / name for name in Config(path).get("weight_map").values()})
    if all(file.suffix == ".safetensors" for file in files):
        return _SafeTensors(files)
    shards = (read_pdparams(f) if f.suffix == ".pdparams" else read_torch_file(f) for f in files)
    shard_of = {name: shard for shard in shards for name in shard}
    return LazyArrays(shard_of, lambda name: shard_of[name][name])


def paddle_library(config: Config) -> str | None:
    """Names the library of Paddle's, if any, that last saved the config.

    Each drops transformers' version from it, and keeps any other key.
    """
    named = (name for name in ("paddleformers", "paddlenlp") if f"{name}_version" in config.values)
    return None if "transformers_version" in config.values else next(named, None)


def _has_paddle_layout(config: Config, formats: Collection[str | None]) -> bool:
    """A square matrix has no telling shape, so the layout comes from the signs of the writer."""
    if "pt" in formats or "np" in formats or "pd" in formats:
        return "pt" not in formats
    # PaddleFormers leaves the format out only in Hugging Face's layout, where it keeps older signs.
    if paddle_library(config) == "paddleformers":
        return False
    return "paddlenlp_version" in config.values or config.get("source", None) == "paddle"


def read_weights(config: Config) -> Stored:
    tensors = read_file(path := _find_file(config))
    if isinstance(tensors, _SafeTensors):
        return Stored(tensors, _has_paddle_layout(config, tensors.formats))
    return Stored(tensors, ".pdparams" in path.suffixes)
