"""GPT-2, Qwen2, Qwen3 and ERNIE 4.5 against transformers."""

import numpy as np
import pytest
import safetensors.torch
import transformers

import paddle_fast as pf
from tests.support import SENTENCES, decoders
from tests.support.hugging_face import assert_same_generation, target_scores

PROMPTS, TARGET = [[5, 9, 3], [8], [7, 7, *range(3, 30)]], [4, 60, 11, 11, 2]


def assert_same(folder, theirs):
    ours = pf.load(folder)
    expected = [target_scores(theirs, prompt, TARGET) for prompt in PROMPTS]
    np.testing.assert_allclose(ours.score(PROMPTS, [TARGET] * 3), expected, atol=1e-4)
    assert_same_generation(ours, theirs, PROMPTS[:2], num_beams=3, max_new_tokens=6)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_inner": 50, "activation_function": "relu", "layer_norm_epsilon": 0.1},
        {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
        {"scale_attn_weights": False},
    ],
    ids=str,
)
def test_random_gpt_2(tmp_path, settings):
    assert_same(tmp_path, decoders.save_gpt2(tmp_path, **settings))


def test_trained_gpt_2():
    name = "openai-community/gpt2"
    ours, theirs = pf.load(name), decoders.read(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = tokenizer(SENTENCES[:2]).input_ids
    made = assert_same_generation(ours, theirs, prompts, max_new_tokens=12)
    assert_same_generation(ours, theirs, prompts[:1], num_beams=3, max_new_tokens=8)
    texts = [[tokenizer.decode(ids, skip_special_tokens=True)] for (ids,) in made.sequences]
    assert ours.generate(SENTENCES[:2], max_new_tokens=12).texts == texts


@pytest.mark.parametrize(
    ("family", "settings", "edits"),
    [
        # The published Qwen2.5 names a window, and does not use it.
        ("qwen2", {"use_sliding_window": False}, {"sliding_window": 4, "layer_types": None}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, {"layer_types": None}),
        ("qwen3", {"attention_bias": False, "tie_word_embeddings": False}, {}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}, {}),
        ("ernie4_5", {"use_bias": False}, {}),
        ("ernie4_5", {}, {"without": ["rope_parameters", "rms_norm_eps", "tie_word_embeddings"]}),
    ],
    ids=str,
)
def test_random_kin_of_llama(tmp_path, family, settings, edits):
    decoders.save(family, tmp_path, **settings)
    decoders.edit_config(tmp_path, **edits)
    assert_same(tmp_path, decoders.read(tmp_path))


def test_weight_that_is_reordered_is_named_as_it_is_stored(tmp_path):
    state, name = (
        decoders.save("ernie4_5", tmp_path).state_dict(),
        "model.layers.2.self_attn.k_proj",
    )
    del state["lm_head.weight"]
    state[f"{name}.bias"] = state[f"{name}.bias"][:5].clone()
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=rf"{name}\.bias has the shape \[5\]; .* need \[20\]"):
        pf.load(tmp_path)


def test_opt_in_hugging_faces_layout_is_refused(tmp_path):
    decoders.save("llama", tmp_path)
    decoders.edit_config(tmp_path, model_type="opt")
    with pytest.raises(ValueError, match="opt is read only as PaddleNLP saves it"):
        pf.load(tmp_path)
