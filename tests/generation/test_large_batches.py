"""A batch with too many beams runs in turns, and every row ends as it does in one request."""

import copy

import numpy as np
import pytest

import paddle_fast as pf
from paddle_fast.generation import _decoding
from tests.support import text_folders, tiny
from tests.support.batches import state

COUNT = 13
ROWS = [
    np.random.default_rng(row).integers(4, 60, 1 + row * 5 % 11).tolist() for row in range(COUNT)
]
SAMPLE = {"do_sample": True, "temperature": 3.0}
CASES = {
    "greedy": {"num_beams": 1},
    "beams": {"num_beams": 2, "num_return_sequences": 2},
    "one seed": {**SAMPLE, "seed": 2**64 - 1},
    "copies of one seed": {**SAMPLE, "seed": 5, "num_return_sequences": 2},
    "copies of own seeds": {**SAMPLE, "seed": list(range(COUNT)), "num_return_sequences": 2},
    "own limits": {"num_beams": 2, "max_new_tokens": [1 + row % 5 for row in range(COUNT)]},
    "own options": {
        "num_beams": 1,
        "repetition_penalty": [1 + row % 3 for row in range(COUNT)],
        "prefix_ids": [[7, 8][: row % 3] for row in range(COUNT)],
        "stop_words_ids": [[[8]] if row == 5 else [] for row in range(COUNT)],
        "stop_strings": [["w", "e"] if row == 6 else [] for row in range(COUNT)],
    },
}


@pytest.fixture(scope="module", params=["relative limit", "prompts"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "prompts":
        text_folders.save_chat_model(folder)
        text_folders.write(folder, generation_config={"max_length": 16, "eos_token_id": 2})
    else:
        tiny.write_folder(folder, decoding_strategy="beam_search", use_rel_len=True, max_out_len=2)
    return pf.load(folder, device="cpu")


@pytest.fixture
def take_turns(monkeypatch):
    """Limits the live beams from the moment that it is called."""

    def limit(beams, tokens_per_beam=32):
        monkeypatch.setattr(_decoding, "_LIVE_BEAMS", beams)
        monkeypatch.setattr(_decoding, "_TOKENS_PER_BEAM", tokens_per_beam)

    return limit


def test_recorded_beams(tiny_folder, take_turns):
    take_turns(12)
    result = pf.load(tiny_folder, device="cpu").generate(tiny.ROWS, num_return_sequences=4)
    assert result.sequences == tiny.HYPOTHESES


@pytest.mark.parametrize("tokens_per_beam", [32, 2])
@pytest.mark.parametrize("case", CASES)
def test_rows_keep_their_limits_seeds_and_options(model, take_turns, case, tokens_per_beam):
    expected = model.generate(ROWS, **CASES[case])
    take_turns(6, tokens_per_beam)
    model = copy.deepcopy(model)  # Its counts start at zero.
    assert model.generate(ROWS, **CASES[case]) == expected
    assert 1 < state(model)["most_rows"] <= 6


@pytest.mark.parametrize("count", [13, 300])
def test_fewer_rows_run_when_memory_is_short(tiny_folder, monkeypatch, count):
    """Long sources with short outputs need mostly the encoder's workspace."""
    model = pf.load(tiny_folder, device="cpu")
    rows = [(ROWS[row % COUNT] * 50)[:50] for row in range(count)]
    expected = model.generate(rows, num_beams=1, max_new_tokens=2)
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "1")
    assert model.generate(rows, num_beams=1, max_new_tokens=2) == expected
    with pytest.raises(MemoryError, match="the limit is 1,"):
        model.generate(rows, num_beams=200)


def test_embeddings_and_attentions(tiny_folder, take_turns):
    model = pf.load(tiny_folder, device="cpu")
    embeds = np.random.default_rng(0).normal(size=(9, 5, 64))
    mask = np.arange(5) <= np.arange(9)[:, None] % 5
    options = {"inputs_embeds": embeds, "output_attentions": True, "num_return_sequences": 2}
    expected = model.generate(None, mask, **options)
    take_turns(12)
    found = model.generate(None, mask, **options)
    assert found == expected
    np.testing.assert_equal(found.cross_attentions, expected.cross_attentions)


@pytest.mark.parametrize("beams", [4, 512])
def test_a_bad_row_is_named_before_any_work(model, take_turns, beams):
    take_turns(beams)
    runs, prefixes = state(model)["runs"], [[]] * 11 + [[7] * 4, []]
    with pytest.raises(ValueError, match="prefix of row 11 has 4 tokens"):
        model.generate(
            ROWS, prefix_ids=prefixes, max_new_tokens=3, num_return_sequences=2, **SAMPLE
        )
    assert state(model)["runs"] == runs


def test_an_idle_seed_of_a_file_is_named_as_given(model):
    with pytest.raises(ValueError, match="seed=7 would have no effect"):
        model.translate(["w7"], prefix="", seed=7)
