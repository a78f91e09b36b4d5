"""Qwen2 and Qwen3, described by how they differ from Llama."""

from __future__ import annotations

from dataclasses import replace

from ..base import _checks
from ..base._config import Config
from . import _llama
from ._family import Architecture
from ._llama import FULL, SLIDING, Variant
from ._spelling import Spelling


def _variant(config: Config) -> Variant:
    config.assume(max_position_embeddings=32768, sliding_window=4096)
    if not config.flag("use_sliding_window", False):
        config.values["sliding_window"] = None
    window = config.get("sliding_window", None) and config.size("sliding_window")
    first = _checks.integer(config.name("max_window_layers"), config.get("max_window_layers", 28))
    layers = range(config.size("num_hidden_layers"))
    types = _llama.layer_types(config, [SLIDING if window and i >= first else FULL for i in layers])
    config.values["layer_types"] = types
    usual = _llama.llama_variant(config)
    windows = {SLIDING: window, FULL: None}
    return replace(usual, attention=lambda i: {**usual.attention(i), "window": windows[types[i]]})


def qwen_2(config: Config, weights: Spelling) -> Architecture:
    if _llama.is_paddlenlp(config, weights):
        _llama.take_paddlenlp_settings(config)
        config.values |= {"use_sliding_window": False, "layer_types": None}  # It has no windows.
    return _llama.decoder(config, weights, replace(_variant(config), biased=("q", "k", "v")))


def qwen_3(config: Config, weights: Spelling) -> Architecture:
    config.assume(head_dim=128)
    return _llama.decoder(config, weights, replace(_variant(config), head_norms=True))
