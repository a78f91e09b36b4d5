"""Puts the decoder of PaddleX's PP-FormulaNet on the fused search, and prints the speed-up.

It needs PaddleX: pip install paddlex==3.7.2. The weights are random unless you give a folder.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlex.inference.models.formula_recognition.modeling import PPFormulaNet

import paddle_fast as pf


def as_paddle_layer(layer: Any, config: Any) -> nn.TransformerDecoderLayer:
    """Hangs the sublayers of one MBart layer on Paddle's own class. No weight is copied."""
    heads = config.decoder_attention_heads
    # The layer's own sublayers are all replaced, so its feed-forward is made as small as can be.
    made = nn.TransformerDecoderLayer(
        config.d_model, heads, 1, activation=config.activation_function, normalize_before=True
    )
    for ours, theirs in [(made.self_attn, layer.self_attn), (made.cross_attn, layer.encoder_attn)]:
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            setattr(ours, name, getattr(theirs, name))
    made.linear1, made.linear2 = layer.fc1, layer.fc2
    made.norm1, made.norm2 = layer.self_attn_layer_norm, layer.encoder_attn_layer_norm
    made.norm3 = layer.final_layer_norm
    return made


def fused_search(model: Any, precision: str) -> pf.FasterGenerator:
    config, decoder = model.config.text_config, model.model.decoder
    return pf.FasterGenerator(
        [*(as_paddle_layer(layer, config) for layer in decoder.layers), decoder.layer_norm],
        word_embedding=decoder.embed_tokens,
        head=model.lm_head,
        positions=decoder.embed_positions,
        start_id=config.decoder_start_token_id,
        end_id=config.eos_token_id,
        embedding_scale=decoder.embed_tokens.embed_scale,
        position_offset=decoder.embed_positions.offset,
        embedding_norm=decoder.layernorm_embedding,
        precision=precision,
        max_new_tokens=config.max_position_embeddings - 1,  # PaddleX's own limit
    )


class Encoded(nn.Layer):
    """Stands in for the image encoder once it has run, so that only the decoder is timed."""

    def __init__(self, memory: paddle.Tensor) -> None:
        super().__init__()
        self.memory = memory

    def forward(self, _pixels: paddle.Tensor) -> paddle.Tensor:
        return self.memory


def timed(decode: Callable[[], list[int]], turns: int) -> tuple[list[int], float]:
    seconds = []
    for _ in range(1 + turns):  # The first call is slower, and is not counted.
        started = time.perf_counter()
        tokens = decode()
        seconds.append(time.perf_counter() - started)
    return tokens, statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="PP-FormulaNet-L's config.json and safetensors")
    parser.add_argument("--pixels", help="a .npy file [1, 1, H, W] from PaddleX's preprocessing")
    parser.add_argument("--steps", type=int, default=64, help="the most tokens to make")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    paddle.seed(0)
    if arguments.folder:
        options = {"use_safetensors": True, "convert_from_hf": True, "dtype": "float32"}
        model = PPFormulaNet.from_pretrained(arguments.folder, **options)
    else:
        print("The weights are random, so the tokens mean nothing; --folder loads trained ones.")
        model = PPFormulaNet(PPFormulaNet.config_class())
    model.eval()
    text, size = model.config.text_config, model.config.vision_config.image_size
    text.max_position_embeddings = min(text.max_position_embeddings, arguments.steps + 1)
    if arguments.pixels:
        pixels = paddle.to_tensor(np.load(arguments.pixels), "float32")
    else:
        print("The image is noise; --pixels gives a real one.")
        pixels = paddle.randn([1, 1, size, size])
    if not (arguments.folder and arguments.pixels):
        # Meaningless tokens repeat, which would let drafts flatter the fused search.
        os.environ["PADDLE_FAST_TOKENS_PER_STEP"] = "1"

    paddle.base.core.set_num_threads(len(os.sched_getaffinity(0)))  # Paddle starts with one.
    with paddle.no_grad():
        memory = model.model.encoder(pixels.tile([1, 3 // pixels.shape[1], 1, 1]))
    model.model.encoder = Encoded(memory)

    def original() -> list[int]:
        return model([pixels])[0][0].tolist()

    expected, before = timed(original, arguments.turns)
    print(f"PaddleX's decoder: {len(expected)} tokens in {before:.3f} s")

    def report(precision: str, reference: list[int]) -> None:
        search = fused_search(model, precision)
        tokens, after = timed(lambda: search.generate(memory).sequences[0][0], arguments.turns)
        speed_up = len(tokens) / after / (len(expected) / before)
        print(f"{precision}: {after:.3f} s, {speed_up:.1f}x; same tokens: {tokens == reference}")

    report("float32", expected)

    # Rounding can break a near tie the other way, so PaddleX gets the 16-bit weights too.
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.set_value(weight.numpy().astype("float16").astype("float32"))
    rounded = original()
    kept = sum(takewhile(bool, map(int.__eq__, rounded, expected)))
    print(f"With its matrices rounded to float16, PaddleX keeps its first {kept} tokens.")
    report("float16", rounded)


if __name__ == "__main__":
    main()
