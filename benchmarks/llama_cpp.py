"""llama.cpp's own benchmark on a Llama folder's weights. It feeds random tokens."""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from paddle_fast.base._config import Config
from paddle_fast.formats._weight_files import read_weights

TYPES = ["F32", "BF16", "F16", "Q8_0"]


def _write(folder: Path, kind: gguf.GGMLQuantizationType, path: Path) -> None:
    """The file serves only for timing: it lacks a tokenizer, and the heads are not reordered."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in read_weights(Config(folder / "config.json")).tensors.items():
        own = kind if stored.ndim == 2 else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(stored.astype(np.float32), own)
        writer.add_tensor(names.get_name(name, [".weight"]), values, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def speeds(folder: Path, kind: str, threads: int, prompt: int, steps: int) -> tuple[float, float]:
    """Tokens per second in the prompt, and in decoding."""
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, "model.gguf")
        _write(folder, gguf.GGMLQuantizationType[kind], path)
        options = f"-t {threads} -p {prompt} -n {steps} -r 2 -o json".split()
        done = subprocess.run(
            ["llama-bench", "-m", path, *options], capture_output=True, check=True
        )
    in_prompt, in_decoding = (test["avg_ts"] for test in json.loads(done.stdout))
    return in_prompt, in_decoding
