"""Conformance of the kernels rotate and routed, and of the options that only some models use."""

import numpy as np
import pytest

from .. import reference
from .test_linear import stored, with_margin


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("size", "turned"), [(6, True), (80, True), (256, True), (7, False)])
def test_rotate(core, size, turned, normed):
    rng = np.random.default_rng(size)
    position = np.array([0, 1, 257, 2049, 8191], np.int32)
    x = rng.normal(size=(5, 4, size)).astype(np.float32)
    tensors = {"x": with_margin(x.reshape(5, -1)), "position": position}
    fields = {"rows": 5, "heads": 3, "cache_heads": 1, "head_size": size}
    expected = x.astype(np.float64)
    for name, heads in [("query_norm", slice(3)), ("key_norm", slice(3, 4))] * normed:
        tensors[f"{name}.gain"] = gain = rng.normal(1, 0.3, size).astype(np.float32)
        fields |= {name: "rms", f"{name}.epsilon": 1e-3}
        expected[:, heads] = reference.norm(x[:, heads], "rms", 1e-3, gain)
    if turned:
        tensors["rotary"] = (1e4 ** -np.linspace(0, 1, size // 2)).astype(np.float32)
        fields["rotary_scale"] = 1.25
        angles = position.astype(np.float32)[:, None, None] * tensors["rotary"]
        low, high = np.split(expected, 2, axis=-1)
        pairs = 1.25 * (low + 1j * high) * np.exp(1j * angles.astype(np.float64))
        expected = np.concatenate([pairs.real, pairs.imag], axis=-1)
    y = core.kernel("rotate", tensors, fields)["x"]
    np.testing.assert_allclose(y[:, :-3], expected.reshape(5, -1), atol=3e-6)
    assert np.isnan(y[:, -3:]).all()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 50, 37), (9, 70, 130), (2, 2100, 8)])
@pytest.mark.parametrize("weighted", [False, True])
def test_routed(core, rows, inputs, outputs, dtype, weighted):
    rng = np.random.default_rng(rows)
    wide = -(-outputs // 64) * 64
    weight, values = stored(rng.normal(size=(inputs, 4 * wide)) / inputs**0.5, dtype, True)
    x, before, bias, (logit, total) = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(rows, inputs), (rows, outputs), (4, outputs), (2, rows)]
    )
    total = logit + np.abs(total)
    expert = rng.choice(np.array([0, 1, 3], np.int32), rows)
    tensors = {"x": with_margin(x), "y": with_margin(before), "expert": expert}
    tensors |= {"weight": weight, "weight.bias": bias.ravel()}
    tensors |= {"logit": logit, "log_sum_exp": total} if weighted else {}
    fields = {"rows": rows, "inputs": inputs, "outputs": outputs, "experts": 4}
    fields |= {"activation": "relu", "combine": "add" if weighted else "store"}
    y = core.kernel("routed", tensors, fields)["y"]

    own = values.reshape(inputs, 4, wide)[:, expert, :outputs]
    expected = np.maximum(np.einsum("ri,iro->ro", x, own) + bias[expert], 0)
    if weighted:
        expected = before + np.exp(logit - total)[:, None] * expected
    np.testing.assert_allclose(y[:, :-3], expected, atol=3e-4 if dtype == "int8" else 3e-5)
    assert np.isnan(y[:, -3:]).all()


@pytest.mark.parametrize("rows", [2, 20])
def test_linear_soft_cap(core, rows):
    x = np.geomspace(1e-4, 1e4, rows, dtype=np.float32)[:, None]
    weight = np.linspace(-1, 1, 64, dtype=np.float32)[None]
    fields = {"rows": rows, "inputs": 1, "outputs": 64, "activation": "none", "combine": "store"}
    tensors = {"x": x, "y": np.zeros((rows, 64), np.float32), "weight": weight}
    y = core.kernel("linear", tensors, {**fields, "soft_cap": 30})["y"]
    np.testing.assert_allclose(y, 30 * np.tanh(x.astype(np.float64) @ weight / 30), rtol=2e-6)


@pytest.mark.parametrize("kind", [None, "rms"])
def test_normalize_adds(core, kind):
    x, y = np.random.default_rng(0).normal(size=(2, 3, 50)).astype(np.float32)
    fields = {"rows": 3, "width": 50, "add": True, "norm": kind, "norm.epsilon": kind and 1e-3}
    found = core.kernel("normalize", {"x": x, "y": y}, fields)["y"]
    np.testing.assert_allclose(found, y + (reference.norm(x, kind, 1e-3) if kind else x), atol=1e-6)
