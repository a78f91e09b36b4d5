"""What Hugging Face folders have in common: weights, tokenizer and generation settings."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors hand out bfloat16 arrays)
import numpy as np
import safetensors

from .. import _checks
from ._checkpoint import OPTIONS, Checkpoint, Profile
from ._config import Config
from ._description import Record
from ._lazy import LazyArrays
from ._tokenizers import JsonTokenizer
from ._torch_file import read_torch_file

TORCH_FILE = "pytorch_model.bin"

# By Hugging Face's name.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}

# Settings that change what is generated and that we do not offer, with their neutral values.
_UNSUPPORTED: dict[str, Any] = {
    "begin_suppress_tokens": [],
    "diversity_penalty": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "guidance_scale": 1,
    "min_p": 0,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "suppress_tokens": [],
    "typical_p": 1,
}


def _open(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from None


class _SafeTensors(LazyArrays):
    def __init__(self, files: Collection[Path]) -> None:
        self._files = homes = {name: file for file in files for name in _open(file).keys()}  # noqa: SIM118
        # Opened anew each time: pages of a mapping that stays open count as the process's memory.
        super().__init__(homes, lambda name: _open(homes[name]).get_tensor(name))

    def sliceable(self, name: str) -> Any:
        """Has `get_shape`, and reads only what it is indexed with."""
        return _open(self._files[name]).get_slice(name)


def read_weights(folder: Path) -> Mapping[str, np.ndarray]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.exists():
        return _SafeTensors([single])
    if index.exists():
        return _SafeTensors({folder / name for name in Config(index).get("weight_map").values()})
    if (folder / TORCH_FILE).exists():
        return read_torch_file(folder / TORCH_FILE)
    if len(saved := list(folder.glob("*.pt"))) == 1:  # as torchtune leaves it
        return read_torch_file(saved[0])
    raise FileNotFoundError(
        f"{folder} has no model.safetensors or {TORCH_FILE}; save the model with safe serialisation"
    )


def _generation_defaults(settings: Config, prompts: bool) -> dict[str, Any]:
    for key, neutral in _UNSUPPORTED.items():
        if settings.get(key, neutral) != neutral:
            raise ValueError(f"{settings.name(key)} is {settings.get(key)!r}; it is not supported")
    defaults = {key: settings.get(key) for key in OPTIONS if settings.values.get(key) is not None}
    if prompts:
        if settings.get("min_length", 0) not in (0, 1):
            name = settings.name("min_length")
            raise ValueError(
                f"{name} counts the prompt, which is not supported; use min_new_tokens"
            )
        return defaults
    # These two count the start token.
    for total, new in [("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")]:
        if length := settings.get(total, 0):
            defaults.setdefault(new, _checks.integer(settings.name(total), length) - 1)
    return defaults


def checkpoint(
    config: Config,
    records: list[Record],
    tensors: Mapping[str, np.ndarray],
    spare: Collection[str],
    max_positions: int | None = None,
    task_prefixes: Mapping[str, str] | None = None,
) -> Checkpoint:
    """A family's records, with the tokenizer and generation settings that lie beside `config`."""
    path = config.path.with_name("generation_config.json")
    settings = Config(path) if path.exists() else config
    for key in ("decoder_start_token_id", "eos_token_id", "pad_token_id"):
        settings.values[key] = settings.get(key, config.get(key, None))
    sizes = [fields["vocabulary"] for _, fields in records if "vocabulary" in fields]
    prompts = sum(kind == "stack" for kind, _ in records) == 1
    limits_prompts = prompts and settings.get("max_length", 0)

    def token(key: str) -> int | None:
        return None if settings.get(key, None) is None else settings.token(key, sizes[-1])

    profile = Profile(
        rule="hugging_face",
        source_vocabulary=sizes[0],
        vocabulary=sizes[-1],
        start_id=None if prompts else settings.token("decoder_start_token_id", sizes[-1]),
        pad_id=token("pad_token_id"),
        max_positions=max_positions,
        defaults=_generation_defaults(settings, prompts),
        first_id=token("forced_bos_token_id"),
        last_id=token("forced_eos_token_id"),
        renormalize=settings.flag("renormalize_logits", False),
        task_prefixes=dict(task_prefixes or {}),
        max_length=settings.size("max_length") if limits_prompts else None,
    )
    definition = config.path.with_name("tokenizer.json")
    tokenizer = JsonTokenizer(definition) if definition.exists() else None
    return Checkpoint(records, tensors, spare, profile, tokenizer)
