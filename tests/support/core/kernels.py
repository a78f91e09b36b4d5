"""Runs a kernel on random operands and compares its result with NumPy's."""

import numpy as np

from paddle_fast.engine import _description
from paddle_fast.weights._formats import FORMATS
from paddle_fast.weights._packing import pack
from tests.support import reference

WEIGHT_TYPES = ["float32", "float16", "bfloat16", "int8", "int4"]
QUANTISED = ["int8", "int8_dynamic", "int4"]


def laid_out(matrix, packed):
    if not packed:
        return matrix
    wide = np.zeros((len(matrix), -(-matrix.shape[1] // 64) * 64), matrix.dtype)
    wide[:, : matrix.shape[1]] = matrix
    return wide.reshape(len(matrix), -1, 64).transpose(1, 0, 2).copy()


def stored(values, dtype, packed):
    """Returns a matrix's stored tensor, and the values that it stands for by docs/weights.md."""
    if dtype not in QUANTISED:
        rounded = values.astype(FORMATS[dtype].dtype)
        return laid_out(rounded, packed), rounded.astype(np.float64)
    (tensor,) = pack([_description.matrix("w", *values.shape)], {"w": values}, dtype)
    return tensor, reference.quantised_values(tensor, *values.shape)


def with_margin(values, margin=3):
    """Pads each row with NaN, so that the stride of the rows is larger than their width."""
    return np.pad(values.astype(np.float32), [(0, 0), (0, margin)], constant_values=np.nan)


def norm_arguments(rng, kind, width):
    if kind is None:
        return {}, {}, lambda x: x.astype(np.float64)
    gain = rng.normal(1, 0.3, width).astype(np.float32)
    bias = rng.normal(size=width).astype(np.float32) if kind == "layer" else None
    return (
        {"norm.gain": gain, "norm.bias": bias},
        {"norm": kind, "norm.epsilon": 1e-3},
        lambda x: reference.norm(x, kind, 1e-3, gain, 0 if bias is None else bias),
    )


def check_linear(core, shape, dtype, packed, x_scale=1.0, margin=3, **options):
    rows, inputs, outputs = shape
    o = {"norm": None, "bias": False, "activation": "none", "combine": "store", "scale": 1}
    o |= options
    rng = np.random.default_rng(shape)
    x = (rng.normal(0.3, 1, (rows, inputs)) * x_scale).astype(np.float32)
    weight, wide = stored(rng.normal(size=(inputs, outputs)) / np.sqrt(inputs), dtype, packed)
    bias = rng.normal(size=outputs).astype(np.float32) if o["bias"] else None
    before = rng.normal(size=(rows, outputs)).astype(np.float32)
    if o["combine"] == "store":
        before[:] = np.nan
    norm_tensors, norm_fields, normalize = norm_arguments(rng, o["norm"], inputs)

    y = core.kernel(
        "linear",
        {"x": with_margin(x, margin), "y": with_margin(before, margin), "weight.bias": bias}
        | {"weight": weight, **norm_tensors},
        {"rows": rows, "inputs": inputs, "outputs": outputs, **norm_fields}
        | {"weight.format": dtype}
        | {key: o[key] for key in ("activation", "combine", "scale")},
    )["y"]

    normed = normalize(x)
    expected = o["scale"] * normed @ wide + (0 if bias is None else bias)
    expected = reference.ACTIVATIONS[o["activation"]](expected)
    # A GPU's tensor cores round the inputs to the weights' type.
    steps = {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8}
    rounding = steps.get(dtype, 2**-10) if core.is_cuda else 0
    error = (rounding * (rows > 16) * 1.2 + 1e-6) * (np.abs(normed) @ np.abs(wide)) + 2e-6
    if dtype in QUANTISED and not core.is_cuda:  # An input is rounded within its group's range.
        bits = 16 if dtype == "int8" else 8
        largest = np.maximum.reduceat(np.abs(normed), range(0, inputs, 64), axis=1)
        error += 1.2 * 2**-bits * largest.repeat(64, axis=1)[:, :inputs] @ np.abs(wide)
    if o["combine"] == "add":
        expected = expected + before
    if o["combine"] == "multiply":
        expected, error = expected * before, error * np.abs(before)
    assert np.all(np.abs(y[:, :outputs] - expected) <= error)
    assert np.isnan(y[:, outputs:]).all()


def check_normalize(core, rows, width, kind):
    rng = np.random.default_rng(width)
    x = rng.normal(5e4, 1e4, (rows, width)).astype(np.float32)
    tensors, fields, normalize = norm_arguments(rng, kind, width)
    tensors |= {"x": with_margin(x), "y": with_margin(x * np.nan, 5)}
    y = core.kernel("normalize", tensors, {"rows": rows, "width": width, **fields})["y"]
    np.testing.assert_allclose(y[:, :width], normalize(x), atol=1e-5)
    assert np.isnan(y[:, width:]).all()


def check_experts(core, expert, experts, shape, dtype="float32", combine="add", router=None):
    """`expert` is [rows, chosen], and `router` its logits and their log-sum-exps.

    Returns the buffer of the weights.
    """
    expert, (inputs, outputs) = np.array(expert, np.int32), shape
    rows, wide = len(expert), -(-outputs // 64) * 64
    rng = np.random.default_rng(rows)
    weight, values = stored(rng.normal(size=(inputs, experts * wide)) / inputs**0.5, dtype, True)
    x, before, bias, logit = (
        rng.normal(size=size).astype(np.float32)
        for size in [(rows, inputs), (rows, outputs), (experts, outputs), expert.shape]
    )
    if dtype == "int4":  # The CPU rounds these inputs to 8 bits, which then loses nothing.
        x = (32 * x).round().clip(-127, 127) / 32
        x[:, ::64] = 127 / 32
    logit, total = (np.array(a, np.float32) for a in router or (logit, logit.max(1) + 0.5))
    tensors = {"x": with_margin(x), "y": with_margin(before), "weight": core.put(weight)}
    tensors |= {"weight.bias": bias.ravel(), "expert": expert, "logit": logit, "log_sum_exp": total}
    fields = {"rows": rows, "inputs": inputs, "outputs": outputs, "experts": experts}
    fields |= {"chosen": expert.shape[1], "activation": "relu", "combine": combine}
    fields["weight.format"] = dtype
    y = core.kernel("experts", tensors, fields)["y"]

    every = np.maximum((x @ values).reshape(rows, experts, wide)[..., :outputs] + bias, 0)
    shares = np.exp(logit.astype(np.float64) - total[:, None])
    expected = np.einsum("rc,rco->ro", shares, every[np.arange(rows)[:, None], expert])
    expected += before if combine == "add" else 0
    np.testing.assert_allclose(y[:, :-3], expected, atol=3e-4 if dtype == "int8" else 3e-5)
    assert np.isnan(y[:, -3:]).all()
    return tensors["weight"]
