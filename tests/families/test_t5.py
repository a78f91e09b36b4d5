"""T5 against transformers: random models for the switches, and two trained ones."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Attention

import paddle_fast as pf
from paddle_fast.families._t5 import buckets_by_distance
from tests.support import SENTENCES
from tests.support.decoders import edit_config
from tests.support.encoder_decoders import T5_SOURCES, save_t5
from tests.support.hugging_face import assert_same_generation, target_scores


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"own_head": True, "tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"},
        {
            "feed_forward_proj": "gelu",
            "num_layers": 3,
            "num_decoder_layers": 1,
            "layer_norm_epsilon": 0.1,
        },
        {"feed_forward_proj": "gated-silu", "d_kv": 80, "dtype": torch.bfloat16},
        {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_model_switches_past_the_last_bucket(tmp_path, settings):
    theirs = save_t5(tmp_path, **settings)
    lengths = {"min_new_tokens": 200, "max_new_tokens": 200}
    ours = pf.load(tmp_path)
    assert_same_generation(ours, theirs, T5_SOURCES[2:], **lengths)
    # Sampled, since a random model's greedy output soon repeats one token.
    drawn = ours.generate(T5_SOURCES[2], do_sample=True, seed=0, eos_token_id=[], **lengths)
    ((made,),) = drawn.sequences
    expected = target_scores(theirs, T5_SOURCES[2], made)
    errors = np.abs(drawn.log_probabilities[0][0] - expected)
    assert errors.max() < 3e-3
    assert np.median(errors) < 3e-5  # This tells the exact GELU from its tanh form.


def test_defaults_come_from_generation_config(tmp_path):
    theirs = save_t5(tmp_path)
    assert len(pf.load(tmp_path).generate([[5]], min_new_tokens=256).sequences[0][0]) == 256
    theirs.generation_config.update(num_beams=3, max_length=9, min_length=5, length_penalty=2.0)
    theirs.generation_config.save_pretrained(tmp_path)
    assert_same_generation(pf.load(tmp_path), theirs, T5_SOURCES)


@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (8, 20), (64, 256), (32, 1024)])
@pytest.mark.parametrize("both_ways", [True, False])
def test_buckets(buckets, reach, both_ways):
    distances = torch.arange(-2 * reach, 2 * reach + 1)
    expected = T5Attention._relative_position_bucket(distances, both_ways, buckets, reach)
    found = buckets_by_distance(buckets, reach, both_ways)
    np.testing.assert_array_equal(np.pad(found, reach, "edge"), expected)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_trained_model(name):
    ours, theirs = pf.load(name), transformers.T5ForConditionalGeneration.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [f"translate English to German: {sentence}" for sentence in SENTENCES[:4]]
    sources = tokenizer(texts).input_ids
    for beams in (1, 4):
        assert_same_generation(ours, theirs, sources, num_beams=beams, max_new_tokens=40)
    result = ours.generate(texts)
    assert result == ours.generate(sources)
    best = [row[0] for row in result.sequences]
    expected = tokenizer.batch_decode(best, skip_special_tokens=True)
    assert [row[0] for row in result.texts] == expected
    # The activations overflow float16, but only the weights are stored in it.
    assert pf.load(name, "float16").generate(texts[0]).texts == result.texts[:1]


def test_bad_checkpoints(tmp_path):
    state = save_t5(tmp_path).state_dict()
    path = tmp_path / "model.safetensors"
    name = "encoder.block.1.layer.1.DenseReluDense.wi.weight"

    def save(**changes):
        tensors = {k: v.clone() for k, v in {**state, **changes}.items() if v is not None}
        safetensors.torch.save_file(tensors, path)

    for changes, precision, message in [
        ({name: None}, "auto", f"lacks the weights {name}"),
        ({"extra": torch.ones(1)}, "auto", "no use for the weights extra"),
        ({name: state[name].T.contiguous()}, "auto", r"shape \[50, 70\]; .* need \[70, 50\]"),
        ({name: state[name].int()}, "auto", "is int32; it must be a float type"),
        ({name: state[name] * 1e6}, "float16", "too large for float16"),
    ]:
        save(**changes)
        with pytest.raises(ValueError, match=message):
            pf.load(tmp_path, precision)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        pf.load(tmp_path)

    save()
    for file, change, message in [
        ("generation_config.json", {"forced_eos_token_id": 37}, "forced_eos_token_id in .* is 37"),
        ("config.json", {"feed_forward_proj": "gated-tanh"}, "feed_forward_proj .* 'gated-tanh'"),
        ("config.json", {"model_type": "bert"}, "model_type in .* is 'bert'"),
    ]:
        edit_config(tmp_path, file=file, **change)
        with pytest.raises(ValueError, match=message):
            pf.load(tmp_path)
