"""PaddleNLP's step-by-step decoder against plain Paddle."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import decoder_steps as steps
from tests.support.decoder_steps import SIZE, STEPS, B, D, H, S, make_decoder, make_inputs
from tests.support.stacks import randomise


@pytest.mark.parametrize("batch_major", [False, True])
@pytest.mark.parametrize(
    ("half_weights", "dtype"), [(False, "float32"), (True, "float32"), (True, "float16")]
)
def test_infer_transformer_decoder_layer(batch_major, half_weights, dtype):
    decoder, (x, memory, lengths) = make_decoder(), make_inputs()
    before = {name: value.numpy() for name, value in decoder.state_dict().items()}
    fast = pf.InferTransformerDecoder(decoder, H, SIZE, None, half_weights, batch_major)
    found, (keys, values, seen) = steps.run_steps(fast, x, memory, lengths, batch_major, dtype)

    tolerance = 2e-2 if half_weights else 2e-5
    np.testing.assert_allclose(found, steps.plain_outputs(decoder, x, memory), atol=tolerance)
    first = decoder.layers[0]
    projections = first.self_attn.k_proj, first.self_attn.v_proj
    axes = [(0, 3, 1, 2, 4), (0, 2, 1, 3)] if batch_major else [(1, 0, 2)] * 2
    for cache, order, project in zip([keys, values], axes, projections, strict=True):
        stored = cache.numpy()[0].transpose(order).reshape(B, STEPS, D)
        np.testing.assert_allclose(stored, project(first.norm1(x)).numpy(), atol=tolerance)
    expected = decoder.layers[1].cross_attn.v_proj(memory).numpy()
    np.testing.assert_allclose(seen.numpy()[1, 1], expected, atol=tolerance)
    assert not fast.state_dict()
    for name, value in decoder.state_dict().items():
        assert value.numpy().tobytes() == before[name].tobytes()


@pytest.mark.parametrize("half_weights", [False, True])
def test_weights_are_never_stale(half_weights):
    decoder, (x, memory, lengths) = make_decoder(), make_inputs()
    fast = pf.InferTransformerDecoder(decoder, H, SIZE, use_fp16_decoder=half_weights)
    steps.run_steps(fast, x, memory, lengths)
    randomise(decoder, 9)
    decoder.layers[1].linear1 = nn.Linear(D, 70)
    found, _ = steps.run_steps(fast, x, memory, lengths)
    np.testing.assert_allclose(found, steps.plain_outputs(decoder, x, memory), atol=2e-2)


@pytest.mark.parametrize("batch_major", [False, True])
@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_infer_transformer_decoder_function(batch_major, joined, dtype):
    decoder, (x, memory, lengths) = make_decoder(1, memory_width=20), make_inputs(20)
    weights = steps.weights_of(decoder.layers[0])
    if joined:
        weights[2:4] = paddle.concat(weights[2:8:2], 1), paddle.concat(weights[3:8:2])
    weights = [pf.transfer_param(weight, dtype=dtype) for weight in weights]
    caches, outputs = steps.make_caches([], batch_major, dtype, STEPS), []
    for step in range(STEPS):
        inputs = x[:, step : step + 1].astype(dtype), memory.astype(dtype), lengths.reshape([B, 1])
        output, *new = pf.infer_transformer_decoder(
            *inputs, *weights, *caches, step, H, SIZE, 20, joined
        )
        assert [cache.data_ptr() for cache in new] == [cache.data_ptr() for cache in caches]
        outputs.append(output.numpy())
    expected = steps.plain_outputs(decoder, x, memory)
    tolerance = 2e-2 if dtype == "float16" else 2e-5
    np.testing.assert_allclose(np.concatenate(outputs, 1), expected, atol=tolerance)


def test_slices_of_stacked_caches_are_written_and_strided_ones_refused():
    decoder, (x, memory, lengths) = make_decoder(1), make_inputs()
    weights = steps.weights_of(decoder.layers[0])
    stacked, outputs = steps.make_caches([3], True, "float32"), []
    for step in range(STEPS):
        inputs, caches = (x[:, step : step + 1], memory, lengths), [c[1] for c in stacked]
        output, *_ = pf.infer_transformer_decoder(*inputs, *weights, *caches, step, H, SIZE, D)
        outputs.append(output)
    expected = steps.plain_outputs(decoder, x, memory)
    np.testing.assert_allclose(paddle.concat(outputs, 1).numpy(), expected, atol=2e-5)
    caches[2] = steps.zeros([2, 3, B, S, D], "float32")[:, 1]
    with pytest.raises(ValueError, match="old_mem_cache is a strided view"):
        pf.infer_transformer_decoder(*inputs, *weights, *caches, 0, H, SIZE, D)


def test_get_op_cache_config():
    assert pf.get_op_cache_config(True, 64, False) == (True, 4)
    assert pf.get_op_cache_config(True, 64, True) == (True, 8)
    for arguments in [(True, 12, True), (True, 6, False), (False, 64, False), (1, 64, False)]:
        assert pf.get_op_cache_config(*arguments) == (False, 1)


def test_transfer_param_keeps_values():
    weight = nn.Linear(4, 5).weight
    half = pf.transfer_param(weight)
    assert isinstance(half, type(weight))
    np.testing.assert_array_equal(half.numpy(), weight.numpy().astype(np.float16))
    assert weight.dtype == paddle.float32
    assert pf.transfer_param(half) is half
    with pytest.raises(ValueError, match="too large for float16"):
        pf.transfer_param(paddle.full([2], 1e6))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"step": STEPS}, ValueError, "step is 6, but .* must fit the cache's 6"),
        ({"step": -1}, ValueError, "step is -1"),
        ({"mem_seq_len": [6, 1, 1]}, ValueError, "length of row 0 is 6; it must be from 1 to"),
        ({"mem_seq_len": [1, 0, 1]}, ValueError, "length of row 1 is 0"),
        ({"mem_seq_len": [1, 1]}, ValueError, r"lengths is int64 \[2\]; its shape must be \[3\]"),
        ({"from_tensor": np.zeros((B, 2, D), "float32")}, ValueError, r"must be \[B, 1, D\]"),
        ({"from_tensor": np.zeros((B, 1, 7), "float32")}, ValueError, r"\[\*, \*, 48\]"),
        ({"from_tensor": np.zeros((B, 1, D))}, ValueError, "float64; numbers must be float32"),
        ({"memory_tensor": np.zeros((B, 4, D), "float32")}, ValueError, r"must be \[3, 5, 48\]"),
        ({"mem_cache": np.zeros((1, 2, B, S, D), "float32")}, ValueError, "the 2 layers"),
        ({"memory_hidden_dim": 7}, ValueError, "memory_hidden_dim is 7"),
        ({"memory_tensor": None}, TypeError, "memory_tensor is a NoneType"),
    ],
)
def test_bad_step_is_named_and_the_next_call_works(change, error, message):
    decoder, (x, memory, lengths) = make_decoder(), make_inputs()
    fast = pf.InferTransformerDecoder(decoder, H, SIZE)
    names = ["self_cache_key", "self_cache_value", "mem_cache"]
    good = dict(zip(names, steps.make_caches([2], True, "float32"), strict=True))
    good |= {"from_tensor": x[:, :1], "memory_tensor": memory, "mem_seq_len": lengths}
    good |= {"step": 0, "memory_hidden_dim": D, "is_fuse_qkv": False}
    bad = {k: paddle.to_tensor(v) if np.ndim(v) else v for k, v in change.items()}
    with pytest.raises(error, match=message):
        fast(**{**good, **bad})
    expected = steps.plain_outputs(decoder, x, memory)[:, :1]
    np.testing.assert_allclose(fast(**good)[0].numpy(), expected, atol=2e-5)


def test_decoder_that_would_give_another_answer_is_refused():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(ValueError, match="are 4 and 12; the decoder's are 3 and 16"):
        pf.InferTransformerDecoder(make_decoder(), 4, 12)
    decoder = make_decoder()
    decoder.layers[1].linear2 = Scaled(70, D)
    with pytest.raises(TypeError, match=r"layers\.1\.linear2 is a Scaled with its own forward"):
        pf.InferTransformerDecoder(decoder, H, SIZE)
