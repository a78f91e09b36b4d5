"""Finds a model's folder or YAML, and downloads a hub name's files."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ._training_run import YAML_SUFFIXES

ADAPTER_FILES = ["adapter_config.json", "lora_config.json"]  # PEFT's and PaddleNLP's

_HUB_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "spiece.model",
    "tokenizer.model",
    "merges.txt",
    "vocab.txt",
    "source.spm",
    "target.spm",
    "vocab.json",
    "target_vocab.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    *ADAPTER_FILES,
]
# These are downloaded only for a model that has no safetensors.
_HUB_PICKLES = ["pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"]


def find_folder(name: str | os.PathLike[str]) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(
            f"{path} is a file; give the folder that holds the model, or a PaddleNLP model's YAML"
        )
    if not (isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)):
        raise FileNotFoundError(f"the model folder {path} does not exist")
    import huggingface_hub  # It is slow to import, and a local folder does not need it.

    try:
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_HUB_FILES))
        if not any(folder.glob("*.safetensors")):
            huggingface_hub.snapshot_download(
                name, revision=folder.name, allow_patterns=_HUB_PICKLES
            )
        return folder
    except Exception as error:  # Each version of the hub's HTTP client has its own errors.
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name!r} is not a folder, and Hugging Face did not supply it: {reason}"
        ) from error


def find_model(name: str | os.PathLike[str]) -> Path:
    """Returns the model's folder, or the YAML of a PaddleNLP training run."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in YAML_SUFFIXES:
        return find_folder(name)
    if not path.exists():
        raise FileNotFoundError(f"the YAML {path} does not exist")
    return path
