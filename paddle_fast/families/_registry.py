"""Chooses the family that reads a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from ..base._config import Config
from ..formats._checkpoint import Checkpoint
from ..formats._ft_files import SETTINGS
from ..formats._locate import ADAPTER_FILES
from . import _bart, _ft_t5, _gemma, _llama, _marian, _paddlenlp, _t5

# The keys are the values of model_type in a config.json.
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


def refuse_settings(location: Path, settings: Mapping[str, object]) -> None:
    for name in settings:
        raise TypeError(
            f"load takes no {name!r} for {location}: only a PaddleNLP checkpoint takes "
            "vocabularies, special tokens and its YAML's settings"
        )


def check_config(config: Config) -> None:
    """Refuses what a config.json alone shows that no family reads."""
    if config.get("quantization_config", None):
        raise ValueError(
            f"{config.name('quantization_config')} is not supported; load the float "
            'checkpoint, with precision="int8" for 8 bits'
        )
    config.choice("model_type", _FAMILIES)


def read_checkpoint(location: Path, **settings: object) -> Checkpoint:
    if (location / SETTINGS).exists():
        refuse_settings(location, settings)
        return _ft_t5.load(location)
    for adapter in filter(Path.exists, (location / name for name in ADAPTER_FILES)):
        raise ValueError(
            f"{adapter} describes an adapter, which is not supported; merge it into the weights, "
            "as with PEFT's merge_and_unload, or move it away to load the base model alone"
        )
    if (location / "config.json").exists():
        refuse_settings(location, settings)
        config = Config(location / "config.json")
        check_config(config)
        return _FAMILIES[config.get("model_type")](config)
    if location.is_file() or any(location.glob("*.pdparams")):
        return _paddlenlp.load(location, settings)
    yamls = [path for at in ("", "configs/") for path in sorted(location.glob(f"{at}*.yaml"))]
    raise FileNotFoundError(
        f"{location} holds no model: it needs a config.json (Hugging Face), a config.ini "
        "(FasterTransformer), or a .pdparams file and its YAML (PaddleNLP). For a PaddleNLP "
        f"training run, give the path of its YAML{f', such as {yamls[0]}' if yamls else ''}"
    )
