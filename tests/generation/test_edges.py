"""Batches, sizes and draws at their edges, through `generate`."""

import itertools

import numpy as np
import pytest

import paddle_fast as pf
from tests.support.encoder_decoders import save_bart, save_t5
from tests.support.hugging_face import assert_same_generation


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """Ours and transformers', with a vocabulary of 37 and a width of 50."""
    folder = tmp_path_factory.mktemp("t5")
    theirs = save_t5(folder, own_head=True, tie_word_embeddings=False)
    return pf.load(folder), theirs


def rows_of(result):
    return list(zip(result.sequences, result.scores, strict=True))


@pytest.mark.parametrize("beams", [1, 3])
def test_rows_of_1_1_and_4_tokens_in_every_order(t5, beams):
    options = {"num_beams": beams, "max_new_tokens": 8}
    rows = [[1], [9], [5, 9, 3, 1]]
    alone = rows_of(assert_same_generation(*t5, rows, **options))
    for order in itertools.permutations(range(3)):
        result = t5[0].generate([rows[i] for i in order], **options)
        assert rows_of(result) == [alone[i] for i in order]


@pytest.mark.parametrize("beams", [1, 3])
def test_rows_of_2_and_600_tokens_with_random_ids_under_the_mask(t5, beams):
    ids = np.random.default_rng(0).integers(-5, 900, (3, 600))
    mask = np.ones_like(ids)
    mask[0, 2:] = mask[2, :-2] = 0
    ids[mask == 1] %= 37
    rows = [row[kept == 1].tolist() for row, kept in zip(ids, mask, strict=True)]
    options = {"num_beams": beams, "max_new_tokens": 8}
    assert t5[0].generate(ids, mask, **options) == assert_same_generation(*t5, rows, **options)


@pytest.mark.parametrize("beams", [1, 3])
def test_row_that_ends_at_step_2_beside_one_of_60_steps(t5, beams):
    # There is no end token, and only the short row is led to the stop word.
    rows, prefixes = [[5, 1], [9, 3, 1]], [[4, 36], []]
    options = {"num_beams": beams, "max_new_tokens": 60}
    options |= {"eos_token_id": [], "stop_words_ids": [[4, 36]]}
    both = t5[0].generate(rows, prefix_ids=prefixes, **options)
    assert [len(row[0]) for row in both.sequences] == [2, 60]
    for row, prefix, found in zip(rows, prefixes, rows_of(both), strict=True):
        assert rows_of(t5[0].generate([row], prefix_ids=[prefix], **options)) == [found]


def test_beam_wider_than_the_vocabulary(t5):
    options = {"num_beams": 65, "num_return_sequences": 65, "max_new_tokens": 5}
    assert_same_generation(*t5, [[5, 9, 3, 1]], **options)


def test_fewer_possible_outputs_than_hypotheses(t5):
    result = t5[0].generate([[5, 1]], num_beams=65, num_return_sequences=65, max_new_tokens=1)
    assert sorted(result.sequences[0][:37]) == [[token] for token in range(37)]
    assert result.sequences[0][37:] == [[]] * 28
    assert result.scores[0][37:] == [-np.inf] * 28


def test_lengths_under_at_and_over_the_position_table(tmp_path):
    theirs = save_bart(tmp_path, "bart")
    ours = pf.load(tmp_path)
    with pytest.raises(ValueError, match=r"41 tokens.* positions for 40"):
        ours.generate([[5, 2]], max_new_tokens=41)
    with pytest.raises(ValueError, match=r"41 tokens.* positions for 40"):
        ours.generate([[5] * 41])
    for n in (39, 40):
        source = [3 + i % 30 for i in range(n)]
        result = assert_same_generation(ours, theirs, [source], min_new_tokens=n, max_new_tokens=n)
        assert len(result.sequences[0][0]) == n


def test_empty_shapes_and_ids_outside_the_vocabulary(t5):
    ours = t5[0]
    assert ours.generate(np.zeros((0, 5), np.int64)).sequences == []
    for ids, message in [
        (np.zeros((2, 0), np.int64), "row 0 is empty"),
        (np.array([[5, 1], [0, 0]]), "row 1 is empty or all padding"),
        (np.array([[5, -1]]), "id -1 at row 0, column 1"),
        (np.array([[37, 1]]), "id 37 at row 0, column 0"),
        (np.array([[2**32 + 5, 1]]), "id 4294967301 at row 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.generate(ids)
    grid = np.random.default_rng(0).integers(1, 37, (6, 4))
    for view in (grid.T, grid[::2, ::-1]):
        expected = assert_same_generation(*t5, view.tolist(), max_new_tokens=4)
        assert ours.generate(view, max_new_tokens=4) == expected


@pytest.mark.parametrize("exported", [False, True])
def test_64_identical_rows_differ_and_a_seed_repeats(t5, tmp_path, exported):
    model, options = t5[0], {"do_sample": True, "temperature": 4.0, "max_new_tokens": 12}
    options["min_new_tokens"] = 12
    if exported:
        pf.export(model, tmp_path, **options)
        model, options = pf.load(tmp_path), {}

    def draw(**seed):
        rows = model.generate([[5, 9, 1]] * 64, **seed, **options).sequences
        return [tuple(row[0]) for row in rows]

    assert draw(seed=7) == draw(seed=7)
    assert len({*draw(seed=7), *draw(seed=8), *draw(), *draw()}) == 4 * 64
