import numpy as np
import pytest

from paddle_fast.engine._description import Matrix, matrix
from paddle_fast.weights._packing import pack
from tests.support.reference import quantised_values


@pytest.mark.parametrize(
    ("value", "on_cpu", "on_gpu"),
    [
        (1 + 2**-7, "bfloat16", "float16"),
        (1 + 2**-10, "float16", "float16"),
        (1 + 2**-11, "float32", "float16"),
        (1e6 + 1, "float32", "bfloat16"),
    ],
)
def test_storage_is_decided_by_the_last_element_too(value, on_cpu, on_gpu):
    stored = np.ones((700, 500), np.float32)
    stored[-1, -1] = value
    for precision, expected in [("auto", on_cpu), ("16-bit", on_gpu)]:
        (packed,) = pack([matrix("w", 700, 500)], {"w": stored}, precision)
        assert packed.dtype.name == expected


def test_layout_of_joined_transposed_matrices():
    rng = np.random.default_rng(0)
    stored = {"a": rng.random((70, 3), np.float32), "b": rng.random((61, 3), np.float32)}
    (packed,) = pack([Matrix(("a", "b"), 3, (70, 61), True)], stored, "float32")
    assert packed.shape == (3, 3, 64)
    for column, expected in enumerate([*stored["a"], *stored["b"], *np.zeros((61, 3))]):
        np.testing.assert_array_equal(packed[column // 64, :, column % 64], expected)


def test_int8_error_is_half_a_step_of_the_own_column_and_group():
    values = np.random.default_rng(0).normal(size=(150, 131)).astype(np.float32)
    values[3] *= 100
    values[:, 5] *= 100
    values[70], values[:, 6] = 0, 0
    stored = {"a": values.T[:70], "b": values.T[70:]}
    (packed,) = pack([Matrix(("a", "b"), 150, (70, 61), True)], stored, "int8")
    assert (packed.dtype, packed.shape) == (np.uint8, (3, 3, 4224))
    largest = np.maximum.reduceat(np.abs(values), [0, 64, 128]).repeat(64, axis=0)[:150]
    assert np.all(np.abs(quantised_values(packed, 150, 131) - values) <= largest / 253)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8_does_not_hide_a_weight_that_is_not_finite(value):
    (packed,) = pack([matrix("w", 2, 2)], {"w": np.array([[value, 1], [1, 1]])}, "int8")
    with np.errstate(invalid="ignore"):
        assert np.isfinite(quantised_values(packed, 2, 2)[0]).tolist() == [False, True]
