"""The trained t5-small and GPT-2 from Hugging Face, as objects of PaddleNLP's own classes."""

from __future__ import annotations

import json
import re
import zlib  # noqa: F401  (PaddleNLP 2.8 crashes if Paddle's own zlib is loaded first.)
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from safetensors.numpy import load_file

from .common import TRANSLATOR

GPT_2 = "openai-community/gpt2"
_GPT_NAMES = {
    "^wte": "embeddings.word_embeddings",
    "^wpe": "embeddings.position_embeddings",
    "^ln_f": "decoder.norm",
    "^h": "decoder.layers",
    "attn.c_proj": "self_attn.out_proj",
    "attn.c_attn": "self_attn.qkv_proj",
    "mlp.c_fc": "linear1",
    "mlp.c_proj": "linear2",
    "ln_": "norm",
}


def download(name: str) -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def _filled(model: Any, state: dict[str, np.ndarray]) -> Any:
    for name, parameter in model.named_parameters():
        parameter.set_value(np.ascontiguousarray(state[name]))
    model.eval()
    return model


def t5_small() -> Any:
    from paddlenlp.transformers import T5Config, T5ForConditionalGeneration

    folder = download(TRANSLATOR)
    state = {
        f"t5.{name}": values if "shared" in name or "attention_bias" in name else values.T
        for name, values in load_file(folder / "model.safetensors").items()
    }
    settings = json.loads((folder / "config.json").read_text())
    return _filled(T5ForConditionalGeneration(T5Config(**settings)), state)


def gpt_2() -> Any:
    from paddlenlp.transformers import GPTConfig, GPTForCausalLM

    state = {}
    for name, values in load_file(download(GPT_2) / "model.safetensors").items():
        for pattern, replacement in _GPT_NAMES.items():
            name = re.sub(pattern, replacement, name)
        parts = np.split(values, 3, -1) if "qkv" in name else [values]
        for letter, part in zip("qkv", parts, strict=False):
            state[f"gpt.{name.replace('qkv', letter)}"] = part
    ends = {"bos_token_id": 50256, "eos_token_id": 50256}
    config = GPTConfig(vocab_size=50257, max_position_embeddings=1024, **ends)
    return _filled(GPTForCausalLM(config), state)
