"""Runs the decoder of PaddleX's PaddleOCR-VL from a prompt of embeddings, and prints the speed-up.

It needs PaddleX: pip install paddlex==3.7.2 einops. The weights are random without a folder.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor, nn
from paddlex.inference.models.doc_vlm.modeling import PaddleOCRVLForConditionalGeneration
from safetensors.numpy import save_file

import paddle_fast as pf

# The published decoder's sizes. The image encoder is not timed, so it gets one layer.
SETTINGS = {
    "model_type": "paddleocr_vl",
    **{"vocab_size": 103424, "hidden_size": 1024, "intermediate_size": 3072},
    **{"num_hidden_layers": 18, "num_attention_heads": 16, "num_key_value_heads": 2},
    **{"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 500000},
    "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]},
    "vision_config": {"num_hidden_layers": 1},
}


def save_random_model(folder: Path, settings: dict[str, Any], spread: float = 0.02) -> None:
    """Writes a folder like the published one, with bfloat16 weights."""
    kind, random = PaddleOCRVLForConditionalGeneration, np.random.default_rng(0)
    model = kind(kind.config_class(**settings))
    turned, stored = model.get_transpose_weight_keys(), {}
    for name, tensor in model.get_hf_state_dict().items():
        shape = tensor.shape[::-1] if name in turned else tensor.shape
        values = ("norm" in name) + spread * random.standard_normal(shape, np.float32)
        stored[name] = values.astype(ml_dtypes.bfloat16)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))


def noise_inputs(config: Any, rows: int = 8, columns: int = 32) -> dict[str, np.ndarray]:
    """Returns what PaddleX's processor makes of an image of so many patches, within a prompt."""
    vision = config.vision_config
    image = [config.image_token_id] * (rows * columns // vision.spatial_merge_size**2)
    shape = rows * columns, 3, vision.patch_size, vision.patch_size
    return {
        "input_ids": np.array([[11, 12, config.vision_start_token_id, *image, *range(20, 28)]]),
        "pixel_values": np.random.default_rng(0).standard_normal(shape, np.float32),
        "image_grid_thw": np.array([[1, rows, columns]]),
    }


class Recorder(nn.Layer):
    """Stands in for the decoder, and keeps the prompt that PaddleX would give it."""

    def __init__(self, embed_tokens: nn.Layer) -> None:
        super().__init__()
        self.embed_tokens = embed_tokens
        self.prompt: dict[str, Tensor] = {}

    def forward(self, inputs_embeds: Tensor, position_ids: Tensor, **_: object) -> tuple[Tensor]:
        self.prompt = {"inputs_embeds": inputs_embeds, "position_ids": position_ids}
        return (inputs_embeds[:, -1:],)


def prompt_of(model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """Runs the image encoder. Returns embeddings [1, T, width] and their positions [3, 1, T]."""
    decoder, recorder = model.model, Recorder(model.model.embed_tokens)
    model.model = recorder
    with paddle.no_grad():
        model(**inputs, return_dict=False)
    model.model = decoder
    return recorder.prompt


class Once(nn.Layer):
    """Runs a part of the image encoder only the first time, so that only the decoder is timed."""

    def __init__(self, part: nn.Layer) -> None:
        super().__init__()
        self.part = part
        self.results: list[object] = []

    def forward(self, *arguments: object, **keywords: object) -> object:
        self.results = self.results or [self.part(*arguments, **keywords)]
        return self.results[0]


def timed(decode: Callable[[], list[int]], turns: int) -> tuple[list[int], float]:
    seconds = []
    for _ in range(1 + turns):  # The first call is slower, and is not counted.
        started = time.perf_counter()
        tokens = decode()
        seconds.append(time.perf_counter() - started)
    return tokens, statistics.median(seconds[1:])


def compare(folder: str, inputs_file: str | None, steps: int, turns: int) -> None:
    options = {"convert_from_hf": True, "dtype": "float32"}
    model = PaddleOCRVLForConditionalGeneration.from_pretrained(folder, **options)
    model.eval()
    model.visual, model.mlp_AR = Once(model.visual), Once(model.mlp_AR)
    arrays = np.load(inputs_file) if inputs_file else noise_inputs(model.config)
    inputs = {name: paddle.to_tensor(arrays[name]) for name in arrays}
    inputs["attention_mask"] = paddle.ones_like(inputs["input_ids"])
    prompt, ours = prompt_of(model, inputs), pf.load(folder, "bfloat16")

    expected, before = timed(
        lambda: model.generate(inputs, max_new_tokens=steps)[0][0].tolist(), turns
    )
    length = inputs["input_ids"].shape[1]
    print(f"PaddleX's decoder: {len(expected)} tokens after {length} in {before:.3f} s")
    tokens, after = timed(
        lambda: ours.generate(**prompt, max_new_tokens=steps).sequences[0][0], turns
    )
    print(f"bfloat16: {after:.3f} s, {before / after:.1f}x; same tokens: {tokens == expected}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="PaddleOCR-VL's config.json and safetensors")
    parser.add_argument("--inputs", help="a .npz file of the arrays from PaddleX's processor")
    parser.add_argument("--steps", type=int, default=64, help="the most tokens to make")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.inputs:
        print("The image is noise; --inputs gives a real one.")
    if not (arguments.folder and arguments.inputs):
        # Meaningless tokens repeat, which would let drafts flatter the fused search.
        os.environ["PADDLE_FAST_TOKENS_PER_STEP"] = "1"
    paddle.base.core.set_num_threads(len(os.sched_getaffinity(0)))  # Paddle starts with one.
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.folder:
            print(
                "The weights are random, so the tokens mean nothing; --folder loads trained ones."
            )
            save_random_model(Path(scratch), SETTINGS)
        compare(arguments.folder or scratch, arguments.inputs, arguments.steps, arguments.turns)


if __name__ == "__main__":
    main()
