"""A random model of Gemma 2B's size: the memory that loading takes, and its speed.

It writes 5 GB to a temporary folder.
"""

from __future__ import annotations

import json
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

import paddle_fast as pf

from .common import megabytes, print_table, processor, reset_peak, timed, use_drafts

LAYERS, WIDTH, HEADS, HEAD, INNER, VOCABULARY = 18, 2048, 8, 256, 16384, 256000
LAYER = {
    "self_attn.q_proj": (HEADS * HEAD, WIDTH),
    "self_attn.k_proj": (HEAD, WIDTH),
    "self_attn.v_proj": (HEAD, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * HEAD),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
TARGET, STEPS = 1.3, 16


def write_folder(folder: Path, layers: int = LAYERS) -> int:
    """Writes one shard for each layer, and returns the bytes of the weights."""
    # Drawing 2.5 billion numbers would take a minute. A prime count keeps the rows distinct.
    values = np.random.default_rng(0).normal(0, 0.02, 4_000_037).astype(ml_dtypes.bfloat16)
    shards = [{f"layers.{i}.{name}": shape for name, shape in LAYER.items()} for i in range(layers)]
    shards.append({"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)})
    files: dict[str, str] = {}
    total = 0
    for index, shard in enumerate(shards):
        arrays = {f"model.{name}.weight": np.resize(values, shape) for name, shape in shard.items()}
        safetensors.numpy.save_file(arrays, folder / f"{index}.safetensors")
        files |= dict.fromkeys(arrays, f"{index}.safetensors")
        total += sum(array.nbytes for array in arrays.values())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 1, "head_dim": HEAD}
    config = {"model_type": "gemma", "num_hidden_layers": layers, **sizes, **heads}
    (folder / "config.json").write_text(json.dumps(config))
    return total


def main() -> None:
    use_drafts(False)
    with tempfile.TemporaryDirectory() as folder:
        weights = write_folder(Path(folder)) / 2**20
        reset_peak()
        started = time.perf_counter()
        model = pf.load(folder)
        loading, peak = time.perf_counter() - started, megabytes("VmHWM")
    speed = STEPS / timed(model.generate, [[2, 651]], min_new_tokens=STEPS, max_new_tokens=STEPS)
    print(f"Gemma 2B's size, bfloat16, random weights, on {processor()}")
    ratio = f"{peak / weights:.2f}x (target: at most {TARGET}x)"
    memory = ["Weights, MB", "Peak of the process, MB", "Peak over weights"]
    row = [f"{weights:.0f}", f"{peak:.0f}", ratio, f"{loading:.1f}", f"{speed:.1f}"]
    print_table([*memory, "Load, s", "Tokens/s at batch 1"], [row])


if __name__ == "__main__":
    main()
