"""Conformance of the kernels that read weights: linear, normalize, embed and convert."""

import os

import numpy as np
import pytest

from paddle_fast.base._dtypes import DTYPES
from tests.support import reference
from tests.support.core.kernels import QUANTISED, check_linear, check_normalize, stored, with_margin

LAYOUTS = [*((dtype, packed) for dtype in DTYPES for packed in (True, False))]
LAYOUTS += [(dtype, True) for dtype in QUANTISED]


SHAPES = [
    (1, 1, 1),
    (1, 50, 37),
    (2, 64, 64),
    (3, 129, 65),
    (4, 200, 136),
    (5, 7, 200),
    (7, 65, 127),
    (8, 1100, 72),
    (1, 1600, 24),
    (3, 3072, 24),
    (1, 3100, 24),
    (6, 3100, 24),
    (13, 130, 192),
    (25, 70, 100),
    (200, 33, 70),
]


@pytest.mark.parametrize(("dtype", "packed"), LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_linear_shapes(core, shape, dtype, packed):
    check_linear(core, shape, dtype, packed, bias=True)


@pytest.mark.parametrize("combine", ["store", "add", "multiply"])
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("rows", [3, 18])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_linear_epilogues(core, dtype, rows, activation, combine):
    options = {"activation": activation, "combine": combine, "bias": True, "scale": 0.7}
    check_linear(core, (rows, 50, 75), dtype, True, x_scale=4, **options)


@pytest.mark.parametrize("margin", [0, 3])
@pytest.mark.parametrize("dtype", [*DTYPES, "int8"])
@pytest.mark.parametrize("norm", [None, "layer", "rms"])
@pytest.mark.parametrize("rows", [1, 4, 40])
def test_linear_norms(core, rows, norm, dtype, margin):
    check_linear(core, (rows, 128, 128), dtype, True, 1, margin, norm=norm, combine="add")


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_linear_inputs_beyond_float16(core, dtype, rows):
    check_linear(core, (rows, 96, 64), dtype, True, x_scale=1e6)


@pytest.mark.parametrize("dtype", ["bfloat16", *QUANTISED])
def test_linear_of_deep_matrix_in_row_groups(core, dtype):
    check_linear(core, (50, 6000, 20), dtype, True, norm="rms")


@pytest.mark.parametrize("rows", [1, 4, 20])
def test_int4_linear_with_a_norm_and_an_epilogue(core, rows):
    options = {"norm": "rms", "activation": "silu", "combine": "multiply"}
    check_linear(core, (rows, 200, 75), "int4", True, **options)


@pytest.mark.parametrize("rows", [5, 20])
@pytest.mark.parametrize("dtype", QUANTISED)
def test_quantised_linear_at_the_ends_of_its_range(core, rows, dtype):
    x = np.ones((rows, 130), np.float32)
    x[0], x[1], x[2, 70], x[3, 129] = 0, -1, np.nan, np.inf
    values = np.tile([1.0, -1.0, 0.0], (130, 1))
    values[1::4, 1] = 0.75  # In 4 bits, this is the level at the other end.
    weight, wide = stored(values, dtype, True)
    y = core.kernel(
        "linear",
        {"x": x, "y": np.zeros((rows, 3), np.float32), "weight": weight},
        {"rows": rows, "inputs": 130, "outputs": 3, "activation": "none", "combine": "store"}
        | {"weight.format": dtype},
    )["y"]
    np.testing.assert_allclose(y[[0, 1, 4]], x[[0, 1, 4]] @ wide, rtol=1e-3)
    assert not np.isfinite(y[2:4]).any()


def plain_product(core, x, weight, outputs, **fields):
    tensors = {"x": x, "y": np.zeros((len(x), outputs), np.float32), "weight": weight}
    sizes = {"rows": len(x), "inputs": x.shape[1], "outputs": outputs}
    fields = {f"weight.{key}": value for key, value in fields.items()}
    return core.kernel(
        "linear", tensors, sizes | fields | {"activation": "none", "combine": "store"}
    )["y"]


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 16, 25])
@pytest.mark.parametrize("dtype", ["int8_dynamic", "int4"])
def test_inputs_that_8_bits_hold_lose_nothing(cpu_core, dtype, rows):
    """Any bytes are valid weights, so every code meets inputs up to both ends of their range."""
    rng = np.random.default_rng(rows)
    weight, _ = stored(rng.normal(size=(330, 100)), dtype, True)
    weight[..., :-128] = rng.integers(0, 256, weight[..., :-128].shape)
    x = rng.integers(-127, 128, (rows, 330)).astype(np.float32)
    x[:, ::64], x[-1, :128] = 127, -127
    x *= 2.0 ** (np.arange(330) // 64)
    wide = reference.quantised_values(weight, 330, 100)
    # Without VNNI an 8-bit matrix takes 16-bit inputs, whose steps are not those of x.
    bound = (2e-7 if dtype == "int4" else 2e-5) * np.abs(x) @ np.abs(wide)
    assert np.all(np.abs(plain_product(cpu_core, x, weight, 100, format=dtype) - x @ wide) <= bound)


@pytest.mark.parametrize(
    ("dtype", "packed", "named", "message"),
    [
        ("int4", True, None, r"is uint8 \[1, 1, 2176\]; its shape must be \[1, 1, 4224\]"),
        ("int8", True, "int4", r"is uint8 \[1, 1, 4224\]; its shape must be \[1, 1, 2176\]"),
        ("float16", True, "bfloat16", "is float16 .* cannot hold the format bfloat16"),
        ("bfloat16", False, "bfloat16_dynamic", r"its shape must be \[1, 8, 64\]"),
        ("int8", True, "int2", "weight.format is 'int2'; it must be one of float32 .* int4"),
    ],
)
def test_a_format_must_fit_its_tensor(core, dtype, packed, named, message):
    weight, _ = stored(np.ones((8, 8)), dtype, packed)
    with pytest.raises(ValueError, match=message):
        plain_product(core, np.ones((1, 8), np.float32), weight, 8, format=named)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations_keep_nan_and_survive_extremes(core, activation):
    x = np.array([[np.nan], [-1e4], [-90], [-1e-30], [0], [90], [1e4]], np.float32)
    y = core.kernel(
        "linear",
        {"x": x, "y": np.zeros_like(x), "weight": np.ones((1, 1), np.float32)},
        {"rows": 7, "inputs": 1, "outputs": 1, "activation": activation, "combine": "store"},
    )["y"]
    expected = reference.ACTIVATIONS[activation](x.astype(np.float64))
    np.testing.assert_allclose(y, expected, rtol=1e-6, atol=1e-20)


@pytest.mark.parametrize("dtype", [*DTYPES, *QUANTISED])
def test_linear_row_has_the_same_bits_in_any_batch_layout_and_thread_count(cpu_core, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(61, 300)).astype(np.float32)
    values = rng.normal(size=(300, 200))
    weights = {packed: stored(values, dtype, packed)[0] for packed in (True, False)}

    def last_row(rows, packed, threads):
        tensors = {"x": x[-rows:], "y": np.zeros((rows, 200), np.float32)}
        fields = {"rows": rows, "inputs": 300, "outputs": 200, "threads": threads}
        fields |= {"activation": "gelu", "combine": "store", "norm": "layer", "norm.epsilon": 0}
        fields |= {"weight.format": dtype}
        y = cpu_core.kernel("linear", {**tensors, "weight": weights[packed]}, fields)["y"]
        return y[-1].tobytes()

    batches = [1, 2, 3, 4, 5, 6, 7, 23, 24, 61]
    assert len({last_row(n, p, t) for n in batches for p in (True, False) for t in (1, 2)}) == 1


@pytest.mark.parametrize("kind", [None, "layer", "rms"])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 50), (2, 1031), (40, 512)])
def test_normalize(core, rows, width, kind):
    check_normalize(core, rows, width, kind)


@pytest.mark.parametrize(("dtype", "packed"), LAYOUTS)
@pytest.mark.parametrize("with_positions", [True, False])
def test_embed(core, dtype, packed, with_positions):
    rng = np.random.default_rng(0)
    table, wide = stored(rng.normal(size=(300, 137)), dtype, packed)
    positions = rng.normal(size=(9, 300)).astype(np.float32)
    tokens, position = np.array([[0, 5, 63, 64, 136], [8, 0, 3, 3, 1]], np.int32)
    y = core.kernel(
        "embed",
        {"y": with_margin(np.full((5, 300), np.nan)), "tokens": tokens, "position": position}
        | {"table": table, "positions": positions if with_positions else None},
        {"rows": 5, "width": 300, "vocabulary": 137, "scale": 1.5, "zero_id": 5}
        | {"table.format": dtype},
    )["y"]
    expected = 1.5 * wide.T[tokens] * (tokens != 5)[:, None]
    expected += with_positions * positions[position]
    np.testing.assert_allclose(y[:, :300], expected, atol=1e-6)
    assert np.isnan(y[:, 300:]).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_convert_every_16_bit_value_and_the_floats_around_each_tie(core, dtype):
    def convert(x, to):
        return core.kernel("convert", {"x": x, "y": np.ones(len(x), to)}, {"rows": len(x)})["y"]

    narrow = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype])
    with np.errstate(invalid="ignore", over="ignore"):
        wide = narrow.astype(np.float32)
        ties = (wide[:-1] / 2 + wide[1:] / 2)[::7]
        floats = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        floats = np.append(floats, np.array([65519.9, 65520, 3.4e38, 1e-45], np.float32))
        expected = floats.astype(narrow.dtype).astype(np.float32)
    np.testing.assert_array_equal(convert(narrow, np.float32), wide)
    np.testing.assert_array_equal(convert(floats, narrow.dtype).astype(np.float32), expected)


@pytest.mark.parametrize("rows", [1, 5, 13, 130])
@pytest.mark.parametrize("inputs", [2, 70, 131, 580])
def test_bfloat16_dynamic_rounds_inputs_where_the_cpu_multiplies_them(cpu_core, rows, inputs):
    rng = np.random.default_rng(inputs)
    x = rng.normal(size=(rows, inputs)).astype(np.float32)
    weight, wide = stored(rng.normal(size=(inputs, 150)), "bfloat16", True)

    def product(name, x):
        tensors = {"x": x, "y": np.zeros((len(x), 150), np.float32), "weight": weight}
        fields = {"rows": len(x), "inputs": inputs, "outputs": 150, "weight.format": name}
        fields |= {"activation": "none", "combine": "store"}
        return cpu_core.kernel("linear", tensors, fields)["y"]

    y = product("bfloat16_dynamic", x)
    if os.environ.get("PADDLE_FAST_ISA") != "avx512_bf16" or inputs % 2:
        assert y.tobytes() == product("bfloat16", x).tobytes()
        return
    rounded = x.astype(DTYPES["bfloat16"]).astype(np.float64)
    assert np.all(np.abs(y - rounded @ wide) <= 1e-6 * np.abs(rounded) @ np.abs(wide))
    assert y[-1].tobytes() == product("bfloat16_dynamic", x[-1:]).tobytes()


@pytest.mark.parametrize("rows", [1, 14])
@pytest.mark.parametrize("gate_dtype", ["float32", "float16"])
def test_gated_linear(core, rows, gate_dtype):
    rng = np.random.default_rng(rows)
    x, bias = rng.normal(size=(rows, 140)), rng.normal(size=200)
    up, wide_up = stored(rng.normal(size=(140, 200)) / 12, "float32", True)
    gate, wide_gate = stored(rng.normal(size=(140, 200)) / 12, gate_dtype, True)
    tensors = {"x": x, "y": np.full((rows, 200), np.nan), "gate.bias": bias}
    tensors = {name: array.astype(np.float32) for name, array in tensors.items()}
    fields = {"rows": rows, "inputs": 140, "outputs": 200, "activation": "silu", "combine": "store"}
    y = core.kernel("linear", {**tensors, "weight": up, "gate": gate}, fields)["y"]
    expected = reference.ACTIVATIONS["silu"](x @ wide_up) * (x @ wide_gate + bias)
    np.testing.assert_allclose(y, expected, atol=2e-5)
