"""Plain Paddle stacks with weights that are not neutral, and a comparison for their outputs."""

import functools

import numpy as np
import paddle
from paddle import nn


def randomise(layer, seed):
    rng = np.random.default_rng(seed)
    state = {}
    for name, value in layer.state_dict().items():
        centre = "norm" in name and name.endswith("weight")
        spread = value.shape[0] ** -0.5 if value.ndim == 2 else 0.2
        state[name] = rng.normal(centre, spread, value.shape).astype("float32")
    layer.set_state_dict(state)
    layer.eval()
    return layer


def _stack(kind, layer, width=24, heads=3, inner=37, layers=2, norm=True, seed=0, **settings):
    epsilon = settings.pop("epsilon", 1e-5)  # Paddle 2's layers take no argument for it.
    stack = kind(
        layer(width, heads, inner, **settings), layers, nn.LayerNorm(width, 1e-3) if norm else None
    )
    for part in stack.layers.sublayers():
        if isinstance(part, nn.LayerNorm):
            part._epsilon = epsilon
    return randomise(stack, seed)


decoder = functools.partial(_stack, nn.TransformerDecoder, nn.TransformerDecoderLayer)
encoder = functools.partial(_stack, nn.TransformerEncoder, nn.TransformerEncoderLayer)


def normal(rng, *shape):
    return paddle.to_tensor(rng.normal(size=shape).astype("float32"))


def causal(length):
    return paddle.to_tensor(np.tri(length, dtype=bool))


def assert_close(found, expected, tolerance=1e-4):
    """Tensors or nests of them, each relative to the largest expected magnitude."""
    paddle.utils.assert_same_structure(found, expected)
    for ours, theirs in zip(*map(paddle.utils.flatten, (found, expected)), strict=True):
        ours, theirs = np.array(ours), np.array(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        bound = tolerance * np.abs(theirs).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)
