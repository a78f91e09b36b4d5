import numpy as np
import pytest

from paddle_fast.models._description import Matrix, matrix
from paddle_fast.models._packing import pack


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
