"""Dense ERNIE 4.5 and PaddleOCR-VL's decoder, described by how they differ from Llama."""

from __future__ import annotations

from dataclasses import replace

from ..base._config import Config
from ..formats._weight_files import paddle_library
from ._family import Architecture
from ._llama import ATTENTION, FEED_FORWARD, Variant, decoder, llama_variant
from ._spelling import Spelling


def _variant(config: Config) -> Variant:
    config.assume(head_dim=128, eos_token_id=2, pad_token_id=0)
    # In PaddleFormers, use_bias leaves the feed-forwards to a key of their own.
    has_own_key = paddle_library(config) == "paddleformers"
    biased = ATTENTION * config.flag("use_bias", False)
    biased += FEED_FORWARD * config.flag("mlp_bias" if has_own_key else "use_bias", False)
    return replace(llama_variant(config), biased=biased)


def ernie_4_5(config: Config, weights: Spelling) -> Architecture:
    # These are transformers' defaults. PaddleFormers has others, and writes all but the first.
    config.assume(tie_word_embeddings=True, max_position_embeddings=131072)
    config.assume(rms_norm_eps=1e-5, rope_theta=5e5)
    return decoder(config, weights, replace(_variant(config), neighbours_rotate=True))


def paddleocr_vl(config: Config, weights: Spelling) -> Architecture:
    config.values = config.section("text_config").values | config.values  # as transformers nests it
    config.assume(max_position_embeddings=32768)
    return decoder(config, weights, replace(_variant(config), may_be_fused=False))
