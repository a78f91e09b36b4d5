"""A small decoder with its inputs and caches, for InferTransformerDecoder's steps."""

import numpy as np
import paddle
from paddle import nn

import paddle_fast as pf
from tests.support.stacks import randomise

B, S, D, H, STEPS = 3, 5, 48, 3, 6  # batch, source length, width, heads and steps
SIZE = D // H
LENGTHS = [5, 1, 3]
PARTS = [
    "norm1",
    *(f"self_attn.{p}_proj" for p in ("q", "k", "v", "out")),
    "norm2",
    *(f"cross_attn.{p}_proj" for p in ("q", "k", "v", "out")),
    *("norm3", "linear1", "linear2"),
]


def make_decoder(layers=2, memory_width=D):
    layer = nn.TransformerDecoderLayer(D, H, 70, normalize_before=True)
    layer.cross_attn = nn.MultiHeadAttention(D, H, kdim=memory_width, vdim=memory_width)
    return randomise(nn.TransformerDecoder(layer, layers, nn.LayerNorm(D)), 0)


def weights_of(layer):
    """Returns a layer's parameters in the order that infer_transformer_decoder takes them."""
    state = layer.state_dict()
    return [state[f"{part}.{kind}"] for part in PARTS for kind in ("weight", "bias")]


def make_inputs(memory_width=D):
    rng = np.random.default_rng(1)
    x, memory = (
        rng.normal(size=s).astype("float32") for s in [(B, STEPS, D), (B, S, memory_width)]
    )
    return paddle.to_tensor(x), paddle.to_tensor(memory), paddle.to_tensor(LENGTHS, "int32")


def plain_outputs(decoder, x, memory):
    """Runs Paddle's own layers on all steps at once, without the final norm."""
    causal = paddle.to_tensor(np.tri(STEPS, dtype=bool))
    padding = paddle.to_tensor((np.arange(S) < np.array(LENGTHS)[:, None]).reshape(B, 1, 1, S))
    for layer in decoder.layers:
        x = layer(x, memory, causal, padding)
    return x.numpy()


def zeros(shape, dtype):
    return paddle.to_tensor(np.zeros(shape, dtype))


def make_caches(lead, batch_major, dtype, time=0):
    x = pf.get_op_cache_config(True, SIZE, dtype == "float16")[1]
    by_head = [(B, H, SIZE // x, STEPS, x), (B, H, STEPS, SIZE)]
    shapes = by_head if batch_major else [(time, B, D)] * 2
    return [zeros([*lead, *shape], dtype) for shape in [*shapes, (2, B, S, D)]]


def run_steps(fast, x, memory, lengths, batch_major=False, dtype="float32", layers=2):
    caches, outputs = make_caches([layers], batch_major, dtype), []
    for step in range(STEPS):
        token = x[:, step : step + 1].astype(dtype)
        arguments = (step, memory.shape[2], False)
        output, *caches = fast(token, memory.astype(dtype), lengths, *caches, *arguments)
        assert output.dtype == token.dtype
        outputs.append(output.numpy())
    return np.concatenate(outputs, axis=1), caches
