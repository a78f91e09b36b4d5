"""What the back end must not spend: waits for the stream, and needless reads."""

import numpy as np
import pytest

from paddle_fast.base._dtypes import DTYPES
from paddle_fast.engine import _description as d
from tests.core import varied
from tests.support.core import models, sessions
from tests.support.core.kernels import WEIGHT_TYPES, check_experts
from tests.support.core.passes import Decoder


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_only_the_first_step_waits_for_its_lengths(gpu, runtime, dtype):
    decoder, memory_lengths, waits = Decoder(gpu), np.array([5, 2, 1], dtype), []
    for step in range(3):
        before, lengths = runtime.emulatedWaits(), np.full(3, step + 1, dtype)
        y = decoder.run(step, step + 1, memory_lengths=memory_lengths, lengths=lengths)
        waits.append(runtime.emulatedWaits() - before)
        np.testing.assert_allclose(y[1, 0], decoder.exact(1, 2)[step], atol=2e-5)
    assert waits == [2, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_appends_its_key_without_reading_it_back(gpu, runtime, dtype):
    def loaded(steps):
        session = sessions.open_session(gpu, varied.model(gpu, dtype))
        fields = {"rule": "v1", "fill_id": 0, "max_new_tokens": steps, "hold": True}
        (held := sessions.add(session, {"source": np.array([[4]])}, fields)).read()
        # The page's two parts are all that is left.
        assert len(session.memory.blocks) == 2 and held.number
        return sum(map(runtime.emulatedLoadedBytes, session.memory.blocks))

    assert loaded(1) == 0 < loaded(2)


EXPERTS, WIDTH = 8, 64


def experts_read(gpu, runtime, choices, precision, inner):
    """How many experts' worth of `up` and of `down` are loaded for tokens with these choices."""
    rng = np.random.default_rng(0)
    state = {"router": np.eye(WIDTH, EXPERTS, dtype=np.float32)}

    def linears(name, *shape):
        for e in range(EXPERTS):
            state[f"{name}{e}"] = rng.standard_normal(shape, np.float32)
        return [d.Linear(d.matrix(f"{name}{e}", *shape)) for e in range(EXPERTS)]

    router = d.Linear(d.matrix("router", WIDTH, EXPERTS))
    matrices = linears("up", WIDTH, inner), linears("down", inner, WIDTH)
    layer = d.experts("relu", router, len(choices[0]), *matrices)
    description, weights = models.packed(gpu, [d.stack(WIDTH, None), layer], state, precision)
    x = np.eye(WIDTH, dtype=np.float32)[np.array(choices)].sum(1)
    gpu.call("pf_forward", description, weights, "forward hidden=0", [x[None]])[0].read()
    return [EXPERTS * runtime.emulatedLoadedBytes(w.pointer) / w.size for w in weights[1:]]


@pytest.mark.parametrize("precision", WEIGHT_TYPES)
@pytest.mark.parametrize(
    ("choices", "inner"),
    [
        pytest.param([[5], [2], [5], [5]], 64, id="four beams"),
        pytest.param([[5, 2], [2, 5], [7, 5]], 64, id="an expert is first and second choice"),
        pytest.param([[n % 3, 3 + n % 2] for n in range(50)], 64, id="a source"),
        pytest.param([[1]] * 5, 2112, id="several chunks of inputs"),
    ],
)
def test_each_chosen_expert_is_read_once(gpu, runtime, choices, inner, precision):
    # The eight threads that share a group of quantised rows each load its two bytes of scale.
    values = {"int8": 64, "int4": 32}.get(precision)
    once = (values + 8 * 2) / (values + 2) if values else 1
    expected = len(np.unique(choices)) * once
    assert experts_read(gpu, runtime, choices, precision, inner) == pytest.approx([expected] * 2)


def test_no_expert_is_read_for_a_choice_that_has_none(gpu, runtime):
    router = [[-np.inf], [-np.inf], [0]], [np.nan, 1, 1]
    weight = check_experts(gpu, [[-1], [1], [2]], 4, (64, 64), router=router)
    assert runtime.emulatedLoadedBytes(weight.pointer) == weight.size / 4
