"""forced_bos_token_id, suppress_tokens, begin_suppress_tokens and min_p, against transformers."""

import json

import numpy as np
import pytest

import paddle_fast as pf
from tests.support import decoders
from tests.support.encoder_decoders import save_t5
from tests.support.hugging_face import (
    assert_same_generation,
    expected_outputs,
    filtered_distribution,
)

SOURCES = [[5, 9, 3, 1], [4], [7, 7, *range(2, 20)]]


@pytest.fixture(scope="module", params=["t5", "llama"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "llama":
        return folder, decoders.save("llama", folder)
    return folder, save_t5(folder, own_head=True, tie_word_embeddings=False)


@pytest.mark.parametrize("beams", [1, 3])
def test_suppressed_tokens_include_the_end_token(pair, beams):
    ours, theirs, search = pf.load(pair[0]), pair[1], {"num_beams": beams, "max_new_tokens": 6}
    ((plain,),) = ours.generate(SOURCES[:1], **search).sequences
    for option in ("suppress_tokens", "begin_suppress_tokens"):
        options = search | {option: plain[:2], "eos_token_id": plain[0]}
        assert assert_same_generation(ours, theirs, SOURCES, **options).lengths[0][0] > 1


@pytest.mark.parametrize("beams", [1, 3])
def test_forced_first_token_by_row(tmp_path, beams):
    theirs = save_t5(tmp_path, own_head=True, tie_word_embeddings=False)
    options = {"num_beams": beams, "max_new_tokens": 6, "begin_suppress_tokens": [*range(2, 30)]}
    forced, ours = [9, None, 20], pf.load(tmp_path)
    expected = [
        expected_outputs(theirs, source, forced_bos_token_id=token, **options)[0]
        for source, token in zip(SOURCES, forced, strict=True)
    ]
    assert ours.generate(SOURCES, forced_bos_token_id=forced, **options).sequences == expected
    assert ours.generate(SOURCES[:1], forced_bos_token_id=9, **options).sequences == expected[:1]
    assert ours.generate(SOURCES[:1], prefix_ids=[9], **options).sequences == expected[:1]


def test_min_p_comes_after_the_other_cuts(pair):
    options = {"min_p": 0.4, "temperature": 3.0, "top_p": 0.9}
    expected = filtered_distribution(pair[1], SOURCES[0], **options)
    uncut = filtered_distribution(pair[1], SOURCES[0], **options | {"min_p": None})
    assert 1 < np.count_nonzero(expected) < np.count_nonzero(uncut)
    options |= {"do_sample": True, "max_new_tokens": 1, "num_return_sequences": 2000, "seed": 0}
    (drawn,) = pf.load(pair[0]).generate(SOURCES[:1], **options).sequences
    shares = np.bincount(np.ravel(drawn), minlength=len(expected)) / len(drawn)
    assert np.array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.04)


def test_a_folders_values_apply_and_none_switches_them_off(tmp_path):
    theirs = save_t5(tmp_path, own_head=True, tie_word_embeddings=False)
    settings = {"forced_bos_token_id": 9, "suppress_tokens": [*range(10, 25)]}
    settings["begin_suppress_tokens"] = [*range(25, 37), 5000]
    decoders.edit_config(tmp_path, file="generation_config.json", max_new_tokens=5, **settings)
    ours, off = pf.load(tmp_path), dict.fromkeys(settings)
    expected = [
        expected_outputs(theirs, SOURCES[0], max_new_tokens=5, **s)[0] for s in (settings, off)
    ]
    assert [ours.generate(SOURCES[0], **own).sequences[0] for own in ({}, off)] == expected

    # The first release's exports keep these settings under other keys.
    pf.export(ours, tmp_path / "out")
    manifest = json.loads((tmp_path / "out" / "paddle_fast.json").read_text())
    profile = manifest["profile"]
    profile["first_id"] = profile["defaults"].pop("forced_bos_token_id")
    profile["lacking"] = {"min_p": 1.0}
    (tmp_path / "out" / "paddle_fast.json").write_text(json.dumps(manifest | {"format_version": 1}))
    (tmp_path / "out" / "paddle_fast.checksums").unlink()
    assert (
        pf.load(tmp_path / "out").generate(SOURCES[0], do_sample=True).sequences[0] == expected[0]
    )


def test_what_is_refused(pair):
    ours = pf.load(pair[0])
    for options, message in [
        ({"min_p": 0.1}, "min_p=0.1 would have no effect: it needs do_sample=True"),
        ({"min_p": 1.5, "do_sample": True}, "min_p is 1.5; it must be from 0 to 1"),
        ({"suppress_tokens": [3, 99]}, r"suppress_tokens\[1\] is 99"),
        ({"begin_suppress_tokens": [-1]}, r"begin_suppress_tokens\[0\] is -1"),
        ({"forced_bos_token_id": 99}, "forced_bos_token_id is 99|this model has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.generate(SOURCES, **options)
