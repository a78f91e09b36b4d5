"""Conformance of the kernels that choose tokens: top_k and sample."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.core.kernels import stored


def top_k(core, logits, count, **more):
    rows, vocabulary = logits.shape
    tensors = {
        "logits": np.pad(logits.astype(np.float32), [(0, 0), (0, 3)], constant_values=np.nan),
        "ids": np.full((rows, count), -7, np.int32),
        "values": np.full((rows, count), np.nan, np.float32),
        "log_sum_exp": np.zeros(rows, np.float32),
    }
    fields = {"rows": rows, "vocabulary": vocabulary, "count": count}
    return core.kernel("top_k", tensors | more, fields)


@pytest.mark.parametrize("count", [1, 8, 65])
@pytest.mark.parametrize("vocabulary", [1, 37, 256, 1000, 32128])
def test_top_k(core, vocabulary, count):
    rng = np.random.default_rng(vocabulary)
    logits = rng.normal(0, 4, (5, vocabulary)).astype(np.float32)
    logits[1] = np.round(logits[1] / 4)  # Many ties.
    logits[2] = np.sort(logits[2]) + 300  # Each is a new best, and too large for exp.
    logits[3, :-1][rng.random(vocabulary - 1) < 0.999] = -np.inf
    logits[4, :: max(vocabulary // 9, 1)] = 30
    found = top_k(core, logits, count)

    filled = np.pad(logits, [(0, 0), (0, count)], constant_values=-np.inf)
    ids = np.argsort(-filled, axis=1, kind="stable")[:, :count]
    values = np.take_along_axis(filled, ids, 1)
    np.testing.assert_array_equal(found["values"], values)
    np.testing.assert_array_equal(found["ids"], np.where(values > -np.inf, ids, -1))
    expected = np.logaddexp.reduce(logits.astype(np.float64), axis=1)
    np.testing.assert_allclose(found["log_sum_exp"], expected, rtol=3e-7, atol=2e-6)


def test_top_k_lists_no_logit_below_its_floor(core):
    logits = np.tile(np.random.default_rng(0).permutation(600) - 590.0, (5, 1))
    floors = np.array([-np.inf, 0, 7.5, 9, np.inf], np.float32)
    found = top_k(core, logits, 40, floors=floors)
    best = np.arange(9, -31, -1)
    listed = best >= floors[:, None]
    np.testing.assert_array_equal(found["values"], np.where(listed, best, -np.inf))
    np.testing.assert_array_equal(found["ids"], np.where(listed, np.argsort(-logits)[:, :40], -1))


@pytest.mark.parametrize("vocabulary", [5, 5000])
def test_top_k_reports_rows_that_are_not_finite(core, vocabulary):
    logits = np.zeros((6, vocabulary))
    logits[0, 0] = logits[1, -1] = logits[2] = np.nan
    logits[3, 3], logits[4] = np.inf, -np.inf
    assert np.isfinite(top_k(core, logits, 2)["log_sum_exp"]).tolist() == [False] * 5 + [True]


@pytest.mark.parametrize("rows", [1, 4, 130])
@pytest.mark.parametrize(
    ("dtype", "packed"), [("float32", False), ("bfloat16", True), ("int8", True)]
)
def test_a_product_feeds_top_k_with_the_bits_of_its_stored_logits(core, dtype, packed, rows):
    rng = np.random.default_rng(rows)
    weight = rng.normal(size=(20, 1100))
    weight[:, 1000:] = weight[:, :100]  # Ties between the threads' lists.
    tensors = {"x": rng.normal(size=(rows, 20)).astype(np.float32)}
    tensors |= {"y": np.zeros((rows, 1100), np.float32), "weight": stored(weight, dtype, packed)[0]}
    fields = {"rows": rows, "inputs": 20, "outputs": 1100, "activation": "none", "combine": "store"}
    logits = core.kernel("linear", tensors, fields)["y"]
    apart = top_k(core, logits, 8)
    outputs = {name: np.zeros_like(apart[name]) for name in ("ids", "values", "log_sum_exp")}
    fused = core.kernel(
        "linear_top_k", tensors | outputs, fields | {"vocabulary": 1100, "count": 8}
    )
    np.testing.assert_array_equal(fused["ids"], np.argsort(-logits, axis=1, kind="stable")[:, :8])
    for name in outputs:
        np.testing.assert_array_equal(fused[name], apart[name])
    assert core.is_cuda or not fused["y"].any()


def sample(core, logits, uniform, **fields):
    rows = len(uniform)
    tensors = {"logits": np.tile(logits, (rows, 1)), "uniform": uniform.astype(np.float32)}
    tensors |= {name: np.full(rows, np.nan, np.float32) for name in ("values", "log_sum_exp")}
    tensors["ids"] = np.full(rows, -7, np.int32)
    return core.kernel("sample", tensors, {"rows": rows, "vocabulary": len(logits), **fields})


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (1, 1, 1), (0.5, 5, 1), (1, 0, 0.01), (2, 0, 0.9), (1, 0, 0.999), (1, 20, 0.6)],
)
@pytest.mark.parametrize("vocabulary", [3, 37, 1500])
def test_sample_inverts_the_kept_distribution(core, vocabulary, temperature, top_k, top_p):
    logits = np.random.default_rng(vocabulary).normal(50, 3, vocabulary).astype(np.float32)
    logits[0] = -np.inf
    uniform = np.array([0, 0.11, 0.37, 0.62, 0.93, 1 - 2**-24])
    found = sample(core, logits, uniform, temperature=temperature, top_k=top_k, top_p=top_p)

    kept = reference.kept_distribution(logits, temperature, top_k, top_p)
    ids, after = found["ids"], np.cumsum(kept)
    assert (kept[ids] > 0).all()
    assert np.all((after[ids] - kept[ids] - 1e-5 <= uniform) & (uniform <= after[ids] + 1e-5))
    expected = reference.log_softmax(logits.astype(np.float64) / temperature)[ids]
    np.testing.assert_allclose(found["values"] - found["log_sum_exp"], expected, atol=2e-5)


@pytest.mark.parametrize("untempered", [False, True])
def test_sample_keeps_the_tokens_within_min_p_of_the_likeliest(core, untempered):
    logits, uniform = np.linspace(0, -4, 37, dtype=np.float32), np.arange(0.004, 1, 0.03)
    fields = {"temperature": 0.5, "top_k": 0, "top_p": 1, "untempered": untempered}
    found = sample(core, logits, uniform, min_p=0.3, **fields)
    assert set(found["ids"]) == set(np.flatnonzero(np.exp(logits / 0.5) >= 0.3))
    expected = reference.log_softmax(logits.astype(np.float64) / (1 if untempered else 0.5))
    np.testing.assert_allclose(
        found["values"] - found["log_sum_exp"], expected[found["ids"]], atol=2e-5
    )


def test_sample_reports_a_row_that_is_not_finite(core):
    logits = np.array([0, np.nan, 1], np.float32)
    found = sample(core, logits, np.array([0.5]), temperature=1, top_k=2, top_p=0.5)
    assert not np.isfinite(found["log_sum_exp"][0])
    assert 0 <= found["ids"][0] < 3
