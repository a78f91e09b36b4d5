"""A T5 converted for FasterTransformer: config.ini and .bin files."""

from __future__ import annotations

import ast
import configparser
from pathlib import Path
from typing import Any

from ..base import _checks
from ..base._config import Config, read_text
from ..formats import _hugging_face
from ..formats._checkpoint import Checkpoint
from ..formats._ft_files import Files, stored_dtype
from ..formats._ft_layout import ACTIVATIONS, PartArrays, Stack, describe
from ..weights._packing import DTYPES
from . import _t5

SETTINGS = "config.ini"

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_BUCKETS = "relative_attention_num_buckets_or_max_pos_seq_len"


def _value(text: str) -> Any:
    """The converters write Python's literals."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


class _Section(Config):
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

    def flag(self, key: str, default: Any = False) -> bool:
        return _checks.switch(self.name(key), self.get(key, default))


def _activation(config: Config, structure: Config) -> tuple[str, bool]:
    kind = config.choice("feed_forward_proj", ACTIVATIONS, "gelu")
    activation, named_gated = ACTIVATIONS[kind]
    gated = structure.flag("use_gated_activation", named_gated)
    if gated != named_gated and "feed_forward_proj" in config.values:
        raise ValueError(
            f"{structure.name('use_gated_activation')} is {gated}, but feed_forward_proj is "
            f"{kind!r}; they must agree"
        )
    # A conversion from Hugging Face says which GELU the model was trained with.
    if config.get("dense_act_fn", None):
        trained = _hugging_face.ACTIVATIONS
        activation = trained[config.choice("dense_act_fn", trained)]
    return activation, gated


def _stack(side: str, config: Config, structure: Config, memory_width: int) -> Stack:
    layers, head_size, buckets = map(config.size, ("num_layers", "d_kv", _BUCKETS))
    with_bias = structure.flag("t5_with_bias")
    # Megatron's converter writes 0 for relative.
    absolute = structure.get("position_embedding_type", "relative") not in ("relative", 0)
    reach = config.size("relative_attention_max_distance", 128)
    if not absolute:
        _t5.check_buckets(config.name(_BUCKETS), buckets, reach)
    activation, gated = _activation(config, structure)
    key = f"moe_layers_in_{side}"
    listed = structure.get(key) if structure.flag("t5_with_moe") else []
    expert_layers = _checks.token_ids(structure.name(key), listed, layers)
    if expert_layers and gated:
        raise ValueError(f"{structure.name(key)} lists layers, but experts cannot be gated")
    experts = config.size("num_experts") if expert_layers else 0
    for key in {"moe_k", "q_scaling"} & config.values.keys():
        raise ValueError(f"{config.name(key)} would have no effect; move it to [structure]")
    if experts > 1 and "moe_k" not in structure.values:
        raise ValueError(
            f"{structure.name('moe_k')} is missing, and no file shows how many experts each token "
            "was trained with; add it, as in moe_k = 1"
        )
    moe_k = structure.get("moe_k", 1) if experts else 1
    adapter_inner = config.get("adapter_inter_size", 0)
    return Stack(
        side=side,
        layers=layers,
        width=config.size("d_model"),
        vocabulary=config.size("vocab_size"),
        heads=config.size("num_heads"),
        head_size=head_size,
        inner=config.size("d_ff"),
        memory_width=memory_width,
        buckets=buckets,
        absolute=absolute,
        with_bias=with_bias,
        gated=gated,
        experts=experts,
        expert_layers=frozenset(expert_layers),
        adapter_inner=_checks.integer(config.name("adapter_inter_size"), adapter_inner),
        activation=activation,
        max_distance=reach,
        q_scaling=structure.positive("q_scaling", 1 if with_bias else head_size**-0.5),
        chosen_experts=_checks.integer(structure.name("moe_k"), moe_k, 1, experts or 1),
        adapter_position=config.choice("adapter_norm_position", ["pre", "post"], "pre"),
        tied=_t5.scales_logits(config),
        epsilon=config.real("layer_norm_epsilon", 1e-6),
    )


def load(folder: Path) -> Checkpoint:
    names = ("encoder", "decoder", "structure")
    encoder, decoder, structure = (_Section(folder / SETTINGS, name) for name in names)
    width = encoder.size("d_model")
    declared = DTYPES[_DTYPES[encoder.choice("weight_data_type", _DTYPES, "fp32")]]
    deepspeed = any(folder.glob("*_layernorm.weight.bin"))
    files = Files(folder, stored_dtype(folder, declared, width), deepspeed)
    records, parts = [], []
    for side, config in [("encoder", encoder), ("decoder", decoder)]:
        stack = _stack(side, config, structure, width)
        own = files.parts(stack)
        records += describe(stack, own)
        parts += own
    files.check_names(parts)
    files.check_sizes(parts)
    tensors, prefixes = PartArrays(parts, files.read), _t5.task_prefixes(decoder)
    # The section also holds the library defaults of its day, such as a length of 20.
    decoder.values = {
        "pad_token_id": decoder.get("pad_token_id", None),
        **{key: decoder.get(key) for key in ("decoder_start_token_id", "eos_token_id")},
    }
    limit = stack.buckets if stack.absolute else None
    return _hugging_face.checkpoint(decoder, records, tensors, tensors, limit, prefixes)
