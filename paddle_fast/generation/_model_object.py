"""Reads a PaddleNLP or PaddleFormers model in memory as it would be read from its folder."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor, nn

from ..base._config import Config
from ..base._lazy import LazyArrays
from ..base._tensors import has_values, to_array
from ..families._family import checkpoint
from ..families._registry import PADDLE_FAMILIES, Merge, check_config, describe
from ..formats._checkpoint import Checkpoint
from ..formats._weight_files import Stored
from ..weights._lora import Update, merged
from ._shipped import require_as_shipped

_LORA_VARIANTS = ("pissa", "use_mora", "lora_use_mixer")


def _settings(model: Any) -> tuple[Config, Config]:
    """Returns the model's settings, and those of its generation."""
    name = type(model).__name__
    config = Config.of(model.config.to_diff_dict(), f"{name}.config")
    if model.generation_config is None:
        return config, config
    return config, Config.of(model.generation_config.to_dict(), f"{name}.generation_config")


def parameters(model: nn.Layer) -> dict[str, Tensor]:
    state = dict(model.state_dict())
    for name, tensor in state.items():
        if not has_values(tensor):
            raise ValueError(f"the weight {name} has no values yet, as under paddle.LazyGuard")
    return state


def lora_scales(model: Any) -> dict[str, float]:
    """Returns, for each plain LoRA layer, the scale of the update that its matrix does not hold."""
    return {
        path: 0.0 if part.merged or getattr(part, "disable_lora", False) else part.scaling
        for path, part in model.named_sublayers()
        if type(part).__name__ == "LoRALinear" and not any(map(vars(part).get, _LORA_VARIANTS))
    }


def _weights(model: nn.Layer) -> Stored:
    state, scales = parameters(model), lora_scales(model)
    factors = {path: [state.pop(f"{path}.lora_{letter}") for letter in "AB"] for path in scales}

    def read(name: str) -> np.ndarray:
        path, values = name.removesuffix(".weight"), to_array(state[name])
        if not scales.get(path):
            return values
        down, up = map(to_array, factors[path])
        return merged(name, values, Update(path, down, up, scales[path]), transposed=False)

    return Stored(LazyArrays(state, read), paddle_layout=True)


def read_object(model: Any, merge: Merge | None = None) -> Checkpoint:
    model = model.model if type(model).__name__ == "LoRAModel" else model
    require_as_shipped(model)
    config, settings = _settings(model)
    config.choice("model_type", PADDLE_FAMILIES)
    check_config(config)
    stored = merge(config, _weights(model)) if merge else _weights(model)
    return checkpoint(describe(config, stored), stored.tensors, config, settings, None, True)
