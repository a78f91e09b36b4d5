"""Reads a LoRA adapter that PEFT, PaddleNLP or PaddleFormers saved."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..base._config import Config
from ..base._lazy import LazyArrays
from ..weights._lora import Update
from ._weight_files import read_file

_PEFT = "adapter_config.json"
# For each file of settings, the forms of its weights, best first.
ADAPTER_FILES = {
    _PEFT: ["adapter_model.safetensors", "adapter_model.bin"],
    "lora_config.json": [
        "peft_model.safetensors.index.json",
        "peft_model.safetensors",
        "peft_model.pdparams.index.json",
        "lora_model_state.pdparams",
    ],
}

# These settings are read, or concern only training, or show in the tensors. Any other is a variant
# of LoRA, and must be off.
_KNOWN = """
    alpha_pattern auto_mapping base_model_name_or_path bias dtype ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out head_dim inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_dropout lora_plus_scale lora_use_mixer loraga
    megatron_config megatron_core merge_weights modules_to_save modules_to_tie peft_type
    peft_version qalora_group_size r rank_pattern revision rslora runtime_config scaling
    target_modules target_modules_to_tie task_type tensor_model_parallel_size
    tensor_parallel_degree trainable_bias trainable_modules use_dora use_quick_lora use_rslora
"""
# The other ways to start, such as PiSSA's, change the base weights, and those are not saved.
_PLAIN_STARTS = [True, False, "gaussian", "eva", "orthogonal"]
_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|AB|magnitude_vector)(?:\.weight)?")


class Adapter(NamedTuple):
    settings: Config
    paddle_layout: bool  # of the matrices in `saved`
    updates: Mapping[str, Update]  # by the name of the weight
    saved: Mapping[str, np.ndarray]  # whole tensors, which replace the base model's


def _check_settings(settings: Config, by_peft: bool) -> None:
    if by_peft:
        settings.choice("peft_type", ["LORA"])
        settings.choice("init_lora_weights", _PLAIN_STARTS, True)
    for key, value in settings.values.items():
        is_on = any(value) if key == "enable_lora_list" and isinstance(value, list) else value
        if is_on and key not in _KNOWN.split():
            raise ValueError(
                f"{settings.name(key)} is {value!r}, which is not supported; merge the adapter "
                "with the library that made it, and load the folder that it saves"
            )


def _read_tensors(settings: Config) -> Mapping[str, np.ndarray]:
    folder, forms = settings.path.parent, ADAPTER_FILES[settings.path.name]
    file = next((form for form in forms if (folder / form).exists()), None)
    if file is None:
        raise FileNotFoundError(f"the adapter {folder} has no {' or '.join(forms)}")
    return read_file(folder / file)


def _setting_of(module: str, settings: Config, key: str, patterns: str) -> tuple[Config, str]:
    """Finds where a layer's rank or alpha is set: by the first pattern that ends its name."""
    own = settings.section(patterns)
    try:
        found = next((p for p in own.values if re.fullmatch(rf"(.*\.)?({p})", module)), None)
    except re.error as error:
        raise ValueError(f"{settings.name(patterns)} has a bad pattern: {error}") from None
    return (settings, key) if found is None else (own, found)


def _update(settings: Config, module: str, parts: Mapping[str, np.ndarray]) -> Update:
    """`parts` has the layer's tensors, by what follows `lora_` in their names."""
    by_peft, name = settings.path.name == _PEFT, f"the adapter's {module}.lora_"
    rank = Config.size(*_setting_of(module, settings, "r", "rank_pattern"))
    alpha = Config.real(*_setting_of(module, settings, "lora_alpha", "alpha_pattern"))
    is_stabilised = settings.flag("use_rslora" if by_peft else "rslora", False)
    scale = alpha / (math.sqrt(rank) if is_stabilised else rank)
    # LoRA-GA takes its first factors out of the base weights, and saves them beside the last.
    rank *= 2 if settings.flag("loraga", False) else 1

    def part(letters: str, *shape: int | None) -> np.ndarray:
        if letters not in parts:
            raise ValueError(f"{name}{letters} is missing from {settings.path.parent}")
        found, needed = parts[letters], shape[::-1] if by_peft else shape
        pairs = zip(found.shape, needed, strict=False)
        if found.ndim != len(needed) or any(size not in (None, has) for has, size in pairs):
            raise ValueError(
                f"{name}{letters} has the shape {list(found.shape)}; {settings.path} needs "
                f"[{', '.join(str(size or 'any') for size in needed)}]"
            )
        return found.T if by_peft else found

    down, up, magnitude = part("A", None, rank), part("B", rank, None), None
    for letters, key in [("AB", "lora_use_mixer"), ("magnitude_vector", "use_dora")]:
        if letters in parts and not settings.flag(key, False):
            raise ValueError(f"{name}{letters} has no use, since {settings.name(key)} is off")
    if settings.flag("lora_use_mixer", False):
        up = part("AB", rank, rank).astype(np.float32) @ up.astype(np.float32)
    if settings.flag("use_dora", False):
        magnitude = part("magnitude_vector", up.shape[1])
    return Update(f"the adapter's {module}", down, up, scale, magnitude)


def adapter_settings(folder: Path) -> Config | None:
    found = [folder / name for name in ADAPTER_FILES if (folder / name).exists()]
    if len(found) > 1:
        raise ValueError(f"{folder} has two adapters, {' and '.join(ADAPTER_FILES)}; keep one")
    return Config(found[0]) if found else None


def read_adapter(settings: Config) -> Adapter:
    by_peft = settings.path.name == _PEFT
    _check_settings(settings, by_peft)
    tensors = _read_tensors(settings)
    parts: dict[str, dict[str, np.ndarray]] = {}
    saved: dict[str, str] = {}
    for stored in tensors:
        name = stored.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if match := _PART.fullmatch(name):
            parts.setdefault(match[1], {})[match[2]] = tensors[stored]
        else:
            saved[name] = stored
    if not tensors:
        raise ValueError(f"the adapter {settings.path.parent} has no tensors")
    updates = {f"{module}.weight": _update(settings, module, parts[module]) for module in parts}
    return Adapter(settings, not by_peft, updates, LazyArrays(saved, lambda n: tensors[saved[n]]))
