"""model(tokens, mask, input_pos) and its caches, against transformers."""

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.support import decoders
from tests.support.decoders import assert_close, logits, tokens


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma2")
    return folder, decoders.save("gemma2", folder, max_position_embeddings=40)


@pytest.fixture
def ours(saved):
    return pf.load(saved[0], "float32")


@pytest.fixture
def theirs(saved):
    return saved[1]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_cached_and_packed_calls_equal_an_uncached_one(tmp_path, family, batch):
    theirs = decoders.save(family, tmp_path)
    decoders.check_own_loop(pf.load(tmp_path, "float32"), theirs, batch)


def test_tensors_lists_and_views_are_read_alike(ours, theirs):
    ids = tokens(2, 6)
    expected, mask = logits(theirs, ids), np.tri(6, dtype=bool)[None].repeat(2, 0)
    turned = paddle.to_tensor(ids.T.copy()).T
    result = ours(turned, paddle.to_tensor(mask), paddle.arange(12, dtype="int32")[::2] // 2)
    assert isinstance(result, paddle.Tensor)
    assert_close(result, expected)
    assert_close(ours(ids.tolist(), mask.tolist(), range(6)), expected)


def test_a_mask_replaces_the_causal_rule(ours):
    ids, everything = tokens(1, 3), np.ones((1, 3, 3), bool)
    changed = ids + np.array([0, 0, 1])
    assert (ours(ids).numpy()[0, 0] == ours(changed).numpy()[0, 0]).all()
    assert np.abs((ours(ids, everything) - ours(changed, everything)).numpy()[0, 0]).max() > 0.01


@pytest.mark.parametrize("masked", [False, True])
def test_rows_advance_from_their_own_positions(ours, theirs, masked):
    """Prompts are padded on the right, and each row then writes over its padding."""
    ids, lengths, rows = tokens(3, 14), np.array([[8], [1], [5]]), np.arange(3)[:, None]
    expected = logits(theirs, ids)
    ours.setup_caches(3, max_seq_len=14)

    def call(some, places):
        return ours(some, np.tri(14, dtype=bool)[places] if masked else None, places)

    prompts = np.where(np.arange(8) < lengths, ids[:, :8], tokens(3, 8, seed=5))
    call(prompts, np.tile(np.arange(8), (3, 1)))
    for places in lengths + np.arange(6)[:, None, None]:
        assert_close(call(ids[rows, places], places), expected[rows, places])


def test_a_mask_hides_padding_on_the_left_in_the_cache(ours, theirs):
    ids, pads = tokens(2, 9), [0, 4]
    real = np.arange(40) >= np.array(pads)[:, None, None]
    mask = np.tri(40, dtype=bool) & real | np.eye(40, dtype=bool)
    ours.setup_caches(2)
    parts = [ours(ids[:, at], mask[:, at], at) for at in (np.arange(7), [7], [8])]
    for row, pad, result in zip(ids, pads, np.concatenate(parts, axis=1), strict=True):
        assert_close(result[pad:], logits(theirs, [row[pad:]])[0])


def test_slots_never_written_are_not_seen(tmp_path):
    theirs = decoders.save("llama", tmp_path, dtype="bfloat16")
    ours, ids, places = pf.load(tmp_path), tokens(1, 4), np.array([0, 1, 8190, 8191])
    ours.setup_caches(1)
    ours(tokens(1, 9, seed=3), input_pos=np.arange(9))
    ours.reset_caches()
    steps = [ours(ids[:, [i]], input_pos=places[[i]]) for i in range(4)]
    assert_close(np.concatenate(steps, axis=1), logits(theirs, ids, places), 1e-3)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(paddle.float32, 0, 3e-5), (np.float16, 3e-5, 1e-2), ("bfloat16", 1e-3, 1e-1)],
    ids=str,
)
def test_cache_dtypes(ours, theirs, dtype, low, high):
    ids = tokens(2, 9)
    ours.setup_caches(2, dtype)
    assert low <= np.abs(ours(ids, input_pos=range(9)).numpy() - logits(theirs, ids)).max() < high


def test_generate_leaves_the_caches_alone(ours, theirs):
    ids = tokens(1, 6)
    ours.setup_caches(1)
    ours(ids[:, :5], input_pos=range(5))
    ours.generate([[3, 4], [5]], max_new_tokens=8)
    assert_close(ours(ids[:, 5:], input_pos=[5]), logits(theirs, ids)[:, 5:])


ONES = np.ones((2, 2), int)
SEEN = np.ones((2, 2, 8), bool)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((ONES, None, None), r"input_pos is needed .* \[2\] or \[2, 2\]"),
        ((ONES, None, [7, 8]), "input_pos holds 8; the cache has room for 0 to 7"),
        ((ONES, None, [-1, 0]), "input_pos holds -1"),
        ((ONES, None, [[0, 1], [3, 3]]), "holds 3 twice"),
        ((ONES, None, [[0, 1]]), r"input_pos has the shape \[1, 2\]; .* \[2\] or \[2, 2\]"),
        ((ONES, None, [0.0, 1.0]), "input_pos is float64"),
        ((ONES[:1], None, [0, 1]), r"set up for a batch of 2; it must be \[2, 2\]"),
        ((ONES[0], None, [0, 1]), r"tokens has the shape \[2\]; it must be \[batch, length\]"),
        ((ONES[:, :0], None, []), "not empty"),
        (([[1, 2], [3]], None, [0, 1]), "the rows of tokens differ in length"),
        ((ONES * 67, None, [0, 1]), "tokens holds 67; the vocabulary has room for 0 to 66"),
        ((ONES, SEEN[None], [0, 1]), r"mask has the shape \[1, 2, 2, 8\]; .* \[2, 2, 8\]"),
        ((ONES, SEEN[0], [0, 1]), r"\[2, 2, 8\]"),
        ((ONES, SEEN[:, :, :2], [0, 1]), r"\[2, 2, 8\]"),
        ((ONES, SEEN * 1.0, [0, 1]), "mask is float64; it must be boolean"),
        ((ONES, SEEN & ~np.tri(2, 8, 3, bool), [3, 4]), r"mask\[0, 1\] lets its token see no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_is_refused_and_leaves_the_caches_as_they_were(ours, theirs, call, message):
    ids = tokens(2, 4)
    ours.setup_caches(2, max_seq_len=8)
    ours(ids[:, :3], input_pos=range(3))
    with pytest.raises(ValueError, match=message):
        ours(*call)
    assert_close(ours(ids[:, 3:], input_pos=[3]), logits(theirs, ids)[:, 3:])


def test_limits_without_caches(ours):
    assert ours(tokens(1, 40)).shape == [1, 40, 67]
    with pytest.raises(ValueError, match="41 columns; the model takes at most 40"):
        ours(tokens(1, 41))
    with pytest.raises(ValueError, match="input_pos holds 40; the model has room for 0 to 39"):
        ours([[1]], input_pos=[40])


def test_bad_set_ups(ours, tiny_folder):
    with pytest.raises(RuntimeError, match="call setup_caches first"):
        ours.reset_caches()
    with pytest.raises(ValueError, match="max_seq_len is 41; it must be from 1 to 40"):
        ours.setup_caches(1, max_seq_len=41)
    with pytest.raises(ValueError, match="batch_size is 0"):
        ours.setup_caches(0)
    with pytest.raises(ValueError, match="dtype is 'int8'"):
        ours.setup_caches(1, "int8")
    with pytest.raises(MemoryError, match=r"the limit is .* PADDLE_FAST_MAX_MEGABYTES"):
        ours.setup_caches(10**13)
    assert ours([[1]]).shape == [1, 1, 67]
    with pytest.raises(TypeError, match="only a decoder-only model"):
        pf.load(tiny_folder)([[1]])


def test_a_call_that_runs_out_of_memory_leaves_its_slots_empty(tmp_path, monkeypatch):
    """A kernel's scratch is taken during the pass, when some layers have already been written."""
    theirs = decoders.save("llama", tmp_path, max_position_embeddings=4096)
    ours, ids = pf.load(tmp_path, "float32"), tokens(1, 4)
    ours.setup_caches(1)
    ours(ids[:, :3], input_pos=[0, 1, 2])
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setenv("PADDLE_FAST_MAX_MEGABYTES", "1")
        ours(tokens(1, 4000), input_pos=np.arange(2, 4002))
    expected = logits(theirs, ids[:, [0, 1, 3]], positions=[0, 1, 3])
    assert_close(ours(ids[:, 3:], input_pos=[3]), expected[:, -1:])
