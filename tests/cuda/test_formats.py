"""A GPU has one arithmetic for each way of storing weights."""

import numpy as np
import pytest

from tests.support.core.kernels import stored


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("plain", ["bfloat16", "int8"])
def test_a_dynamic_format_equals_the_plain_one(gpu, plain, rows):
    rng = np.random.default_rng(0)
    x, values = rng.standard_normal((rows, 100), np.float32), rng.normal(size=(100, 70))
    fields = {"rows": rows, "inputs": 100, "outputs": 70, "activation": "none", "combine": "store"}

    def product(name):
        weight, _ = stored(values, name, True)
        tensors = {"x": x, "y": np.zeros((rows, 70), np.float32), "weight": weight}
        return gpu.kernel("linear", tensors, {**fields, "weight.format": name})["y"]

    np.testing.assert_allclose(product(plain), x @ values, atol=0.5)
    np.testing.assert_array_equal(product(f"{plain}_dynamic"), product(plain))
