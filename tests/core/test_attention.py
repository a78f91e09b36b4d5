"""Conformance of the kernels that touch the cache: append and attend."""

import os

import numpy as np
import pytest

from paddle_fast.base._dtypes import DTYPES
from tests.support import reference

LAYOUTS = {
    "bhtd": lambda c: c,
    "tbw": lambda c: c.transpose(2, 0, 1, 3).reshape(c.shape[2], c.shape[0], -1),
    "btw": lambda c: c.transpose(0, 2, 1, 3).reshape(c.shape[0], c.shape[2], -1),
    "bhctx": lambda c: c.reshape(*c.shape[:3], -1, 2).transpose(0, 1, 3, 2, 4),
}


def cache_arguments(keys, values, layout):
    """From [sequence, head, position, element]."""
    value_layout = "bhtd" if layout == "bhctx" else layout
    sequences, heads, _, size = keys.shape
    return (
        {"keys": LAYOUTS[layout](keys).copy(), "values": LAYOUTS[value_layout](values).copy()},
        {"keys.layout": layout, "values.layout": value_layout}
        | {"sequences": sequences, "cache_heads": heads, "head_size": size},
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_append(core, layout, dtype):
    rng = np.random.default_rng(0)
    old = rng.normal(size=(2, 3, 4, 5, 6)).astype(DTYPES[dtype])
    new = rng.normal(size=(2, 3, 24)).astype(np.float32)
    sequence, position = np.array([[2, 0, 0], [4, 0, 1]], np.int32)
    tensors, fields = cache_arguments(*old, layout)
    tensors |= {"new_keys": new[0], "new_values": new[1]}
    tensors |= {"sequence": sequence, "position": position}
    after = core.kernel("append", tensors, {"rows": 3, **fields})

    for row in range(3):
        old[:, sequence[row], :, position[row]] = new[:, row].reshape(2, 4, 6)
    for name, expected in cache_arguments(*old, layout)[0].items():
        np.testing.assert_array_equal(after[name], expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_append_rounds_to_nearest_and_stores_nan_beyond_the_range(core, dtype):
    # Every value of the type, the ties between them, and the float32 on each side of a tie.
    every = np.arange(2**15, dtype=np.uint16).view(DTYPES[dtype]).astype(np.float32)
    every = every[np.isfinite(every)].astype(np.float64)
    ties = (every + np.diff(every, append=2 * every[-1] - every[-2]) / 2).astype(np.float32)
    near = [every, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.inf, np.nan]]
    new = np.concatenate(near).astype(np.float32)[:: -29 if core.is_cuda else -1]
    new = np.resize(np.append([ties[-1]] * 35, new), (len(new) // 490 + 2, 14, 35))
    rows, empty = len(new), np.zeros((1, 14, len(new), 35), DTYPES[dtype])
    tensors, fields = cache_arguments(empty, empty, "tbw")
    tensors |= {"new_keys": new.reshape(rows, -1), "new_values": -new.reshape(rows, -1)}
    tensors |= {"sequence": np.zeros(rows, np.int32), "position": np.arange(rows, dtype=np.int32)}
    after = core.kernel("append", tensors, {"rows": rows, **fields})

    with np.errstate(over="ignore"):
        expected = new.astype(DTYPES[dtype]).astype(np.float32).ravel()
    assert np.isinf(expected[:35]).all()
    expected[np.isinf(expected)] = np.nan
    np.testing.assert_array_equal(after["keys"].astype(np.float32).ravel(), expected)
    np.testing.assert_array_equal(after["values"].astype(np.float32).ravel(), -expected)


def attend(core, sequence, visible, heads=3, size=16, layout="bhtd", dtype="float32", **options):
    """Checks the kernel against the reference and returns its output."""
    rng = np.random.default_rng(size)
    sequence, visible = np.array(sequence, np.int32), np.array(visible, np.int32)
    rows, sequences = len(sequence), sequence.max() + 1
    capacity = options.get("keys", visible.max())
    cache_heads = options.get("cache_heads", heads)
    cache = rng.normal(size=(2, sequences, cache_heads, capacity, size)).astype(DTYPES[dtype])
    cache[:, :, :, visible.max() :] = np.nan
    cache[1, :, :, options.get("finite", capacity) :] = np.nan
    queries = rng.normal(size=(rows, heads, size)).astype(np.float32)
    position = np.maximum(visible - 3, 0)
    slot_tables = np.arange(sequences, dtype=np.int32)[:, None].repeat(capacity, 1)
    if (given := options.get("slot_tables")) is not None:
        slot_tables = (
            rng.integers(0, sequences, slot_tables.shape, np.int32) if given is True else given
        )
    bias = rng.normal(size=(heads, 9)).astype(np.float32) if options.get("bias") else None
    mask, per_batch = options.get("mask"), options.get("queries", 1)
    scale = options.get("scale", size**-0.5)

    tensors, fields = cache_arguments(*cache, layout)
    tensors |= {"queries": queries.reshape(rows, -1), "sequence": sequence, "visible": visible}
    tensors |= {"position": position, "distance_bias": bias, "mask": mask}
    tensors["slot_tables"] = None if given is None else slot_tables
    tensors["y"] = np.full((rows, heads * size + 4), np.nan, np.float32)
    fields |= {"rows": rows, "heads": heads, "max_keys": capacity, "scale": scale}
    window, cap = options.get("window"), options.get("cap")
    fields |= {"mask.queries": per_batch, "window": window, "soft_cap": cap}
    fields["rounds_inputs"] = rounds = options.get("rounds", False)
    if rounds := rounds and os.environ.get("PADDLE_FAST_ISA") == "avx512_bf16":
        queries = queries.astype(DTYPES["bfloat16"]).astype(np.float32)
    # The hint picks the kernel on a GPU, and either must be right for any rows.
    ys = [core.kernel("attend", tensors, {**fields, "is_prefill": hint})["y"] for hint in (0, 1)]

    expected = np.zeros((rows, heads, size))
    for row, head in np.ndindex(rows, heads):
        seen = np.arange(max(position[row] - window + 1, 0) if window else 0, visible[row])
        group = head // (heads // cache_heads)
        keys, values = cache[:, slot_tables[sequence[row], seen], group, seen].astype(np.float64)
        scores = scale * keys @ queries[row, head]
        if cap:
            scores = cap * np.tanh(scores / cap)
        if bias is not None:
            scores += bias[head, np.clip(seen - position[row], -4, 4) + 4]
        if mask is not None:
            whole = np.broadcast_to(mask, (rows // per_batch, heads, per_batch, capacity))
            scores += whole[row // per_batch, head, row % per_batch, seen]
        if np.isfinite(scores).any():
            expected[row, head] = np.exp(reference.log_softmax(scores)) @ values
    # Each rounded weight is off by up to 2^-9 of itself, and values stay below 4.
    tolerance = 2**-7 if rounds else 1e-5 * max(1, scale * size**0.5)
    for y in ys:
        np.testing.assert_allclose(y[:, :-4], expected.reshape(rows, -1), atol=tolerance)
        assert np.isnan(y[:, -4:]).all()
    return y


STEP = [0, 1, 2, 3, 4], [1, 17, 0, 33, 5]
BEAMS = [0] * 4 + [1] * 4, [9] * 4 + [21] * 4
PROMPTS = [0] * 37 + [1] + [2] * 6, [*range(1, 38), 1, *range(1, 7)]
ENCODER = [0] * 3 + [1] * 70 + [2] * 2, [3] * 3 + [70] * 70 + [2] * 2
PATTERNS = {"step": STEP, "beams": BEAMS, "prompts": PROMPTS, "encoder": ENCODER}


@pytest.mark.parametrize("size", [1, 6, 48, 64, 80, 256])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_attend_head_sizes(core, pattern, size):
    attend(core, *PATTERNS[pattern], heads=2, size=size, bias=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pattern", ["step", "prompts"])
def test_attend_layouts(core, pattern, layout, dtype):
    attend(core, *PATTERNS[pattern], heads=2, layout=layout, dtype=dtype, keys=40)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("cache_heads", [1, 2])
def test_attend_grouped_heads_through_slot_tables(core, pattern, cache_heads):
    attend(core, *PATTERNS[pattern], heads=4, cache_heads=cache_heads, slot_tables=True)


@pytest.mark.parametrize("visible", [[1500], [3, 1025, 0]])
def test_attend_long_cache_with_few_rows(core, visible):
    attend(core, range(len(visible)), visible, 2, 64, keys=1600, slot_tables=True, bias=True)


@pytest.mark.parametrize("window", [1, 5, 19])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_attend_in_a_window_with_a_soft_cap(core, pattern, window):
    attend(core, *PATTERNS[pattern], heads=2, window=window, cap=1.5, bias=True)


def test_attend_window_in_a_long_cache(core):
    attend(core, [0, 1], [1500, 40], 2, 64, window=700, slot_tables=True)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attend_prompt_across_segments(core, dtype, window):
    options = {"cache_heads": 1, "dtype": dtype, "window": window, "bias": True}
    attend(core, [0] * 20, range(503, 523), 3, 32, **options)


def test_attend_beams_that_share_their_first_segment(core):
    slot_tables = np.arange(3, dtype=np.int32)[:, None].repeat(600, 1)
    slot_tables[:, :300] = 0
    slot_tables[2, 300:520] = 1
    attend(core, range(3), [600] * 3, 2, 16, slot_tables=slot_tables)


ROUNDED = {"rounds": True, "dtype": "bfloat16", "size": 96}


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_attend_with_rounded_inputs(core, pattern, window):
    options = {"cache_heads": 1, "window": window, "bias": True, **ROUNDED}
    y = attend(core, *PATTERNS[pattern], **options)
    exact = attend(core, *PATTERNS[pattern], **options | {"rounds": False})
    assert (y.tobytes() != exact.tobytes()) == (os.environ.get("PADDLE_FAST_ISA") == "avx512_bf16")


@pytest.mark.parametrize("options", [{}, ROUNDED])
@pytest.mark.parametrize("finite", [19, 20])
def test_attend_ignores_a_nan_that_only_later_rows_see(cpu_core, finite, options):
    """A rejected draft may overflow a 16-bit cache."""
    y = attend(cpu_core, [0] * 12, range(14, 26), finite=finite, **options)[:, :-4]
    assert np.isfinite(y).all(axis=1).tolist() == [count <= finite for count in range(14, 26)]


def test_attend_scores_that_would_overflow_exp(core):
    attend(core, *PROMPTS, scale=30.0)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("axes", ["k", "qk", "h1k", "b11k", "b1qk", "bhqk", "bhq1"])
def test_attend_masks(core, axes, queries):
    sizes = {"b": 2, "h": 3, "q": queries, "k": 11, "1": 1}
    rng = np.random.default_rng(1)
    mask = rng.normal(size=[sizes[axis] for axis in axes]).astype(np.float32)
    mask[rng.random(mask.shape) < 0.4] = -np.inf
    sequence = np.repeat([0, 1], queries)
    attend(core, sequence, [11] * len(sequence), mask=mask, queries=queries)


@pytest.mark.parametrize("window", [None, 9])
def test_attend_row_has_the_same_bits_alone_and_among_others(cpu_core, window):
    together = attend(cpu_core, [0] * 5, [30, 7, 35, 1, 35], size=48, keys=35, window=window)
    alone = attend(cpu_core, [0, 0], [30, 35], size=48, keys=35, window=window)
    assert together[0].tobytes() == alone[0].tobytes()


@pytest.mark.parametrize("window", [None, 400])
@pytest.mark.parametrize("kind", [*({"dtype": dtype} for dtype in DTYPES), ROUNDED])
def test_attend_step_has_the_bits_of_a_prompts_token(cpu_core, kind, window):
    """The step's threads split its keys; the prompt's tiles read copies of them."""
    options = {"size": 64, "cache_heads": 1, "window": window, **kind}
    prompt = attend(cpu_core, [0] * 12, [701, *range(760, 771)], **options)
    step = attend(cpu_core, [0, 0], [701, 770], **options)
    assert prompt[0].tobytes() == step[0].tobytes()
