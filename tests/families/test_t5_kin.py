"""mT5 and Switch Transformers against transformers."""

import shutil

import numpy as np
import pytest
import torch

import paddle_fast as pf
from tests.support.decoders import edit_config
from tests.support.encoder_decoders import SWITCH, T5_SOURCES, save_t5
from tests.support.hugging_face import assert_same_generation, target_scores

LENGTHS = {"min_new_tokens": 40, "max_new_tokens": 40}


def test_mt5(tmp_path):
    theirs = save_t5(tmp_path, own_head=True, family="MT5")
    assert_same_generation(pf.load(tmp_path), theirs, T5_SOURCES[2:], **LENGTHS)
    # As the published checkpoints have it.
    edit_config(tmp_path, tie_word_embeddings=False)
    assert_same_generation(pf.load(tmp_path), theirs, T5_SOURCES, num_beams=3, max_new_tokens=9)


@pytest.mark.parametrize(
    ("layers", "sparse", "settings"),
    [
        ((4, 2), (2, 2), {}),
        ((3, 3), (4, 0), {"router_bias": True, "own_head": True, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_switch(tmp_path, layers, sparse, settings):
    depths = dict(zip(["num_layers", "num_decoder_layers"], layers, strict=True))
    depths |= {"num_sparse_encoder_layers": sparse[0], "num_sparse_decoder_layers": sparse[1]}
    theirs = save_t5(tmp_path, **SWITCH, **depths, **settings)
    assert any("expert_3" in name for name in theirs.decoder.state_dict())
    ours = pf.load(tmp_path)
    assert_same_generation(ours, theirs, T5_SOURCES[2:], **LENGTHS)
    assert_same_generation(ours, theirs, T5_SOURCES, num_beams=3, max_new_tokens=9)


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    """Two layers of experts in each stack, which fill up only after many tokens."""
    folder = tmp_path_factory.mktemp("switch")
    sparse = {"num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2}
    settings = SWITCH | sparse | {"expert_capacity": 20, "num_decoder_layers": 2}
    return folder, save_t5(folder, **settings)


def test_switch_fills_its_experts_anew_for_each_source_and_target(switch):
    folder, theirs = switch
    # A pass has 512 tokens: some rows share one, and a target goes on in the next.
    rows = [np.random.default_rng(n).integers(2, 37, n).tolist() for n in (90, 3, 530, 100)]
    ours = pf.load(folder)
    for source, target, found in zip(rows, rows[::-1], ours.score(rows, rows[::-1]), strict=True):
        expected = target_scores(theirs, source, target)
        np.testing.assert_allclose(found, expected, atol=1e-3)
        np.testing.assert_array_equal(found, ours.score([source], [target])[0])


def test_switch_attentions_are_those_of_the_generation(switch):
    folder, theirs = switch
    options = {"min_new_tokens": 60, "max_new_tokens": 60, "output_attentions": True}
    theirs.set_attn_implementation("eager")
    made = theirs.generate(torch.tensor(T5_SOURCES[2:]), return_dict_in_generate=True, **options)
    expected = torch.cat([torch.cat(step) for step in made.cross_attentions], 2)
    result = pf.load(folder).generate(T5_SOURCES[2], **options)
    np.testing.assert_allclose(result.cross_attentions[0][0], expected, atol=1e-4)


def with_settings(original, folder, file, **settings):
    edit_config(shutil.copytree(original, folder, dirs_exist_ok=True), file=file, **settings)
    return folder


def test_switch_ignores_the_settings_that_transformers_ignores(switch, tmp_path):
    settings = {"router_ignore_padding_tokens": True, "num_selected_experts": 2}
    settings |= {"is_gated_act": True, "feed_forward_proj": "gated-gelu", "use_cache": False}
    settings |= {"batch_prioritized_routing": True, "scale_decoder_outputs": False}
    with_settings(switch[0], tmp_path, "config.json", **settings)
    theirs = type(switch[1]).from_pretrained(tmp_path)
    assert_same_generation(pf.load(tmp_path), theirs, T5_SOURCES, max_new_tokens=4)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "router_dtype", "bfloat16"),
        ("config.json", "expert_capacity", 0),
        ("generation_config.json", "use_cache", False),
    ],
)
def test_switch_refuses_by_name(switch, tmp_path, file, key, value):
    with pytest.raises(ValueError, match=f"{key} in .*/{file} is"):
        pf.load(with_settings(switch[0], tmp_path, file, **{key: value}))
