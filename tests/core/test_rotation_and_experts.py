"""Conformance of rotation, of the experts' kernels, and of options that only some models use."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.core.kernels import WEIGHT_TYPES, check_experts, with_margin


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("size", "turned"), [(6, True), (80, True), (256, True), (7, False)])
def test_rotate(core, size, turned, normed):
    rng = np.random.default_rng(size)
    position = np.array([0, 1, 257, 8191, 9_999_991], np.int32)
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


def choices(rows, chosen, among):
    return np.random.default_rng(0).permuted(np.tile(among, (rows, 1)), axis=1)[:, :chosen]


# A GPU takes 2,100 inputs in two chunks, and an expert's rows in fours.
@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize(
    ("expert", "experts", "shape", "combine"),
    [
        pytest.param([[3]], 4, (50, 37), "add", id="one row"),
        pytest.param([[2, 0, 1]], 3, (50, 37), "store", id="one row takes all experts"),
        pytest.param([[6, 2], [2, 0], [6, 2]], 7, (50, 37), "add", id="fewer choices than experts"),
        pytest.param(choices(23, 2, [0, 1, 3]), 4, (70, 130), "store", id="many rows"),
        pytest.param([[1]] * 37, 3, (9, 5), "store", id="one expert takes all rows"),
        pytest.param([[1]] * 5 + [[0]], 2, (2100, 8), "add", id="long rows"),
    ],
)
def test_experts(core, expert, experts, shape, combine, dtype):
    check_experts(core, expert, experts, shape, dtype, combine)


@pytest.mark.parametrize("combine", ["store", "add"])
@pytest.mark.parametrize("experts", [3, 9])
def test_choice_without_an_expert_adds_nothing_and_a_routers_nan_stays_in_its_row(
    core, experts, combine
):
    out = -np.inf  # Turned away for want of capacity, or not listed.
    expert = [[2, 1], [-1, -1], [1, 2], [2, 1]]
    router = [[out, 0], [out, out], [1, 0], [out, out]], [1, np.nan, 2, 1]
    check_experts(core, expert, experts, (20, 20), combine=combine, router=router)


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
