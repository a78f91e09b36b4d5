"""Chooses the family that reads a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from ..base._config import Config
from ..formats._checkpoint import Checkpoint
from ..formats._ft_files import SETTINGS
from ..formats._generation_config import read_settings
from ..formats._training_run import YAML_SUFFIXES
from ..formats._weight_files import Stored, paddle_library, read_weights
from ..text._auto_tokenizer import read_folder_tokenizer
from . import _bart, _ernie, _ft_t5, _gemma, _gpt, _llama, _qwen, _t5, _translation_run, _unimo
from ._family import Architecture, checkpoint
from ._spelling import Spelling

Merge = Callable[[Config, Stored], Stored]

# The keys are the values of model_type in a config.json.
_FAMILIES: dict[str, Callable[[Config, Spelling], Architecture]] = {
    "bart": _bart.bart,
    "ernie4_5": _ernie.ernie_4_5,
    "gemma": _gemma.gemma_1,
    "gemma2": _gemma.gemma_2,
    "gemma3": _gemma.gemma_3_with_vision,
    "gemma3_text": _gemma.gemma_3,
    "gpt": _gpt.gpt,
    "gpt2": _gpt.gpt_2,
    "llama": _llama.llama,
    "m2m_100": _bart.m2m_100,
    "marian": _bart.marian,
    "mbart": _bart.mbart,
    "mt5": _t5.mt5,
    "opt": _gpt.opt,
    "paddleocr_vl": _ernie.paddleocr_vl,
    "pegasus": _bart.pegasus,
    "qwen2": _qwen.qwen_2,
    "qwen3": _qwen.qwen_3,
    "switch_transformers": _t5.switch,
    "t5": _t5.t5,
    "unified_transformer": _unimo.unified_transformer,
    "unimo": _unimo.unimo,
}
_ONLY_PADDLE_LAYOUT = ("gpt", "opt", "unified_transformer", "unimo")
_BOTH_LAYOUTS = ("bart", "ernie4_5", "gemma", "llama", "mbart", "pegasus", "qwen2", "t5")
PADDLE_FAMILIES = (*_ONLY_PADDLE_LAYOUT, *_BOTH_LAYOUTS)
_OLD_FOLDER = (
    "an early PaddleNLP saved it. Open it with PaddleNLP's from_pretrained, and "
    "give load that model, or the folder that its save_pretrained writes"
)


def refuse_settings(location: object, settings: Mapping[str, object]) -> None:
    for name in settings:
        raise TypeError(
            f"load takes no {name!r} for {location}: only a PaddleNLP translation model takes "
            "vocabularies, special tokens and its YAML's settings"
        )


def check_config(config: Config) -> None:
    """Refuses what a config.json alone shows that no family reads."""
    quantization = config.section("quantization_config").values
    # PaddleNLP may write the section for a float model too, without an algorithm.
    algorithms = [quantization.get(key) for key in ("weight_quantize_algo", "quant_type")]
    if any(algorithms) or (quantization and "weight_quantize_algo" not in quantization):
        raise ValueError(
            f"{config.name('quantization_config')} is not supported; load the float "
            'checkpoint, with precision="int8" for 8 bits'
        )
    if "model_type" not in config.values and any(config.path.parent.glob("*.pdparams")):
        raise ValueError(f"{config.path} names no model_type; {_OLD_FOLDER}")
    config.choice("model_type", _FAMILIES)


def describe(config: Config, stored: Stored) -> Architecture:
    kind = config.get("model_type")
    if stored.paddle_layout and kind not in PADDLE_FAMILIES:
        raise ValueError(
            f"Paddle wrote the weights beside {config.path}, with matrices [in, out]; {kind} is "
            "read only in Hugging Face's layout"
        )
    if not stored.paddle_layout and kind in _ONLY_PADDLE_LAYOUT:
        raise ValueError(
            f"the weights beside {config.path} have Hugging Face's layout; {kind} is read only as "
            "PaddleNLP saves it"
        )
    return _FAMILIES[kind](config, Spelling(stored.tensors, stored.paddle_layout))


def read_checkpoint(location: Path, merge: Merge | None = None, **settings: object) -> Checkpoint:
    """`merge` changes the stored weights of a folder that has a config.json."""
    if (location / "config.json").exists() and not (location / SETTINGS).exists():
        refuse_settings(location, settings)
        config = Config(location / "config.json")
        check_config(config)
        stored = merge(config, read_weights(config)) if merge else read_weights(config)
        by_paddle = stored.paddle_layout or bool(paddle_library(config))
        architecture = describe(config, stored)
        tokenizer = read_folder_tokenizer(config, by_paddle)
        return checkpoint(
            architecture, stored.tensors, config, read_settings(config), tokenizer, by_paddle
        )
    if merge:
        raise ValueError(f"{location} has no config.json of a family that takes an adapter")
    if (location / SETTINGS).exists():
        refuse_settings(location, settings)
        return _ft_t5.load(location)
    has_yaml = any(path.suffix in YAML_SUFFIXES for path in location.glob("*"))
    if (location / "model_config.json").exists() and not has_yaml:
        raise ValueError(f"{location} has a model_config.json and no config.json; {_OLD_FOLDER}")
    if location.is_file() or any(location.glob("*.pdparams")):
        return _translation_run.load(location, settings)
    if saved := sorted(location.glob("checkpoint-*/config.json")):
        raise FileNotFoundError(
            f"{location} holds no model itself; give a checkpoint, such as {saved[-1].parent}"
        )
    yamls = [path for at in ("", "configs/") for path in sorted(location.glob(f"{at}*.yaml"))]
    raise FileNotFoundError(
        f"{location} holds no model: it needs a config.json (save_pretrained), a config.ini "
        "(FasterTransformer), or a .pdparams file and its YAML (PaddleNLP). For a PaddleNLP "
        f"training run, give the path of its YAML{f', such as {yamls[0]}' if yamls else ''}"
    )
