"""Elements more than 2^31 into a tensor. The tensors are zeros, which Linux does not store."""

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from paddle_fast.base._tensors import to_tensor
from tests.support import decoder_steps as small
from tests.support.decoder_steps import SIZE, B, D, H, S

pytestmark = pytest.mark.stress


def shared(array):
    return to_tensor(array, paddle.CPUPlace())


def check_two_steps(decoder, weights, positions):
    x, memory, lengths = small.make_inputs()
    shapes = [(B, H, SIZE // 8, positions, 8), (B, H, positions, SIZE), (2, B, S, D)]
    caches = [shared(np.zeros(shape, np.float16)) for shape in shapes]
    expected = small.plain_outputs(decoder, x, memory)
    for step in range(2):
        inputs = x[:, step : step + 1].astype("float16"), memory.astype("float16"), lengths
        output, *_ = pf.infer_transformer_decoder(
            *inputs, *map(shared, weights), *caches, step, H, SIZE, D, False
        )
        np.testing.assert_allclose(output.numpy()[:, 0], expected[:, step], atol=2e-2)


@pytest.fixture
def layer():
    decoder = small.make_decoder(1)
    return decoder, [w.numpy().astype(np.float16) for w in small.weights_of(decoder.layers[0])]


def test_cache(layer):
    check_two_steps(*layer, positions=2**31 // ((B - 1) * D) + 1)


def test_matrices(layer):
    decoder, weights = layer
    up, bias, down, last_bias = weights[-4:]
    inner = 2**31 // (D - 1) + len(bias)
    wide = [np.zeros(shape, np.float16) for shape in [(D, inner), inner, (inner, D)]]
    wide[0][:, -len(bias) :], wide[1][-len(bias) :], wide[2][-len(bias) :] = up, bias, down
    check_two_steps(decoder, [*weights[:-4], *wide, last_bias], positions=2)
