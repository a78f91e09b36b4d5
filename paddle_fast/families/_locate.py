"""From a folder, a YAML or a hub name to the family that reads it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..base._config import Config
from ..formats._checkpoint import Checkpoint
from ..formats._training_run import YAML_SUFFIXES
from . import _bart, _ft_folder, _gemma, _llama, _marian, _paddlenlp, _t5

# By model_type.
_FAMILIES = {
    "bart": _bart.load,
    "gemma": _gemma.load_1,
    "gemma2": _gemma.load_2,
    "gemma3": _gemma.load_3_with_vision,
    "gemma3_text": _gemma.load_3,
    "llama": _llama.load,
    "marian": _marian.load,
    "mt5": _t5.load_mt5,
    "switch_transformers": _t5.load,
    "t5": _t5.load,
}

_ADAPTERS = ["adapter_config.json", "lora_config.json"]  # PEFT's and PaddleNLP's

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
    *_ADAPTERS,
]
# Only for a model without safetensors.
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
    import huggingface_hub  # Slow to import, and folders do not need it.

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
    """A folder, or the YAML of a PaddleNLP training run."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in YAML_SUFFIXES:
        return find_folder(name)
    if not path.exists():
        raise FileNotFoundError(f"the YAML {path} does not exist")
    return path


def refuse_settings(location: Path, settings: Mapping[str, Any]) -> None:
    for name in settings:
        raise TypeError(
            f"load takes no {name!r} for {location}: only a PaddleNLP checkpoint takes "
            "vocabularies, special tokens and its YAML's settings"
        )


def read_checkpoint(location: Path, **settings: Any) -> Checkpoint:
    if (location / _ft_folder.SETTINGS).exists():
        refuse_settings(location, settings)
        return _ft_folder.load(location)
    for adapter in filter(Path.exists, (location / name for name in _ADAPTERS)):
        raise ValueError(
            f"{adapter} describes an adapter, which is not supported; merge it into the weights, "
            "as with PEFT's merge_and_unload, or move it away to load the base model alone"
        )
    if (location / "config.json").exists():
        refuse_settings(location, settings)
        config = Config(location / "config.json")
        if config.get("quantization_config", None):
            raise ValueError(
                f"{config.name('quantization_config')} is not supported; load the float "
                'checkpoint, with precision="int8" for 8 bits'
            )
        return _FAMILIES[config.choice("model_type", _FAMILIES)](config)
    if location.is_file() or any(location.glob("*.pdparams")):
        return _paddlenlp.load(location, settings)
    yamls = [path for at in ("", "configs/") for path in sorted(location.glob(f"{at}*.yaml"))]
    raise FileNotFoundError(
        f"{location} holds no model: it needs a config.json (Hugging Face), a config.ini "
        "(FasterTransformer), or a .pdparams file and its YAML (PaddleNLP). For a PaddleNLP "
        f"training run, give the path of its YAML{f', such as {yamls[0]}' if yamls else ''}"
    )
