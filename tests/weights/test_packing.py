import re

import numpy as np
import pytest

from paddle_fast.base._dtypes import DTYPES
from paddle_fast.engine import _description as d
from paddle_fast.engine._description import Matrix, matrix
from paddle_fast.weights._formats import format_rule
from paddle_fast.weights._packing import pack
from tests.support.reference import LEVELS, quantised_values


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


def four_bits(values):
    stored = {"a": values.T[:70], "b": values.T[70:]}
    widths = tuple(map(len, stored.values()))
    (packed,) = pack([Matrix(("a", "b"), len(values), widths, True)], stored, "int4")
    return packed, quantised_values(packed, *values.shape)


@pytest.mark.parametrize("freedom", [5, 1000])
def test_int4_is_smaller_and_closer_than_even_steps_in_groups_of_32(freedom):
    values = np.random.default_rng(0).standard_t(freedom, (256, 128)).astype(np.float32)
    packed, found = four_bits(values)
    groups = values.T.reshape(-1, 32)
    steps = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    even = (groups / steps).round().clip(-8, 7) * steps
    assert packed.nbytes * 8 == 4.25 * values.size
    assert np.square(found - values).sum() < 0.95 * np.square(even - groups).sum()


def test_int4_takes_the_nearest_level_at_any_magnitude():
    values = np.random.default_rng(0).normal(size=(150, 131)).astype(np.float32)
    values *= 10.0 ** np.linspace(-28, 36, 131)
    values[70], values[:, 6] = 0, 0
    packed, found = four_bits(values)
    scales = packed.view(DTYPES["bfloat16"])[..., -64:].astype(np.float64)
    scales = scales.transpose(1, 0, 2).reshape(3, -1).repeat(64, axis=0)[:150, :131]
    nearest = np.abs(values[..., None] - scales[..., None] * LEVELS).min(axis=2)
    assert np.all(np.abs(found - values) <= nearest + 1e-4 * np.abs(scales))
    assert np.all(np.abs(found - values).sum(0) <= 0.12 * np.abs(values, dtype=float).sum(0))
    assert not quantised_values(packed, 192, 192)[150:].any()


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantising_does_not_hide_a_weight_that_is_not_finite(value, precision):
    (packed,) = pack([matrix("w", 2, 2)], {"w": np.array([[value, 1], [1, 1]])}, precision)
    with np.errstate(invalid="ignore"):
        assert np.isfinite(quantised_values(packed, 2, 2)[0]).tolist() == [False, True]


def test_int4_keeps_tables_heads_and_routers_in_8_bits():
    names = ("table", "head", "router", "up", "down")
    table, head, router, up, down = (d.Linear(matrix(name, 8, 8)) for name in names)
    records = [d.embedding(table.weight), d.experts("relu", router, 1, [up], [down]), d.head(head)]
    text, weights = d.serialise(records, format_rule=format_rule("int4"))
    expected = dict.fromkeys(names[:3], "int8_dynamic") | dict.fromkeys(names[3:], "int4")
    assert {weight.names[0]: weight.format for weight in weights} == expected
    assert re.findall(r"(\w+)\.format=int4", text) == ["up", "down"]
