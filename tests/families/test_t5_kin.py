"""mT5, Switch Transformers and FasterTransformer's `load_from_model`, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import paddle_fast as pf
from tests.families.test_t5 import SENTENCES, SOURCES, saved_model
from tests.support.hugging_face import assert_same_generation, expected_outputs, teacher_forced

SWITCH = {"family": "SwitchTransformers", "num_experts": 4, "expert_capacity": 2}
LENGTHS = {"min_new_tokens": 40, "max_new_tokens": 40}


def test_mt5(tmp_path):
    theirs = saved_model(tmp_path, own_head=True, family="MT5")
    assert_same_generation(pf.load(tmp_path), theirs, SOURCES[2:], **LENGTHS)
    # As the published checkpoints have it.
    path = tmp_path / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "tie_word_embeddings": False}))
    assert_same_generation(pf.load(tmp_path), theirs, SOURCES, num_beams=3, max_new_tokens=9)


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
    theirs = saved_model(tmp_path, **SWITCH, **depths, **settings)
    assert any("expert_3" in name for name in theirs.decoder.state_dict())
    ours = pf.load(tmp_path)
    assert_same_generation(ours, theirs, SOURCES[2:], **LENGTHS)
    assert_same_generation(ours, theirs, SOURCES, num_beams=3, max_new_tokens=9)


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    """Two layers of experts in each stack, which fill up only after many tokens."""
    folder = tmp_path_factory.mktemp("switch")
    depths = {
        "num_decoder_layers": 2,
        "num_sparse_encoder_layers": 2,
        "num_sparse_decoder_layers": 2,
    }
    return folder, saved_model(folder, **{**SWITCH, "expert_capacity": 20}, **depths)


def test_switch_fills_its_experts_anew_for_each_source_and_target(switch):
    folder, theirs = switch
    # A pass has 384 tokens: some rows share one, and a target goes on in the next.
    rows = [np.random.default_rng(n).integers(2, 37, n).tolist() for n in (90, 3, 400, 100)]
    ours = pf.load(folder)
    for source, target, found in zip(rows, rows[::-1], ours.score(rows, rows[::-1]), strict=True):
        expected = teacher_forced(theirs, source, target)[range(len(target)), target]
        np.testing.assert_allclose(found, expected, atol=1e-3)
        np.testing.assert_array_equal(found, ours.score([source], [target])[0])


def test_switch_attentions_are_those_of_the_generation(switch):
    folder, theirs = switch
    options = {"min_new_tokens": 60, "max_new_tokens": 60, "output_attentions": True}
    theirs.set_attn_implementation("eager")
    made = theirs.generate(torch.tensor(SOURCES[2:]), return_dict_in_generate=True, **options)
    expected = torch.cat([torch.cat(step) for step in made.cross_attentions], 2)
    result = pf.load(folder).generate(SOURCES[2], **options)
    np.testing.assert_allclose(result.cross_attentions[0][0], expected, atol=1e-4)


def with_settings(original, folder, file, **settings):
    path = shutil.copytree(original, folder, dirs_exist_ok=True) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def test_switch_ignores_the_settings_that_transformers_ignores(switch, tmp_path):
    settings = {"router_ignore_padding_tokens": True, "num_selected_experts": 2}
    settings |= {"is_gated_act": True, "feed_forward_proj": "gated-gelu", "use_cache": False}
    settings |= {"batch_prioritized_routing": True, "scale_decoder_outputs": False}
    with_settings(switch[0], tmp_path, "config.json", **settings)
    theirs = type(switch[1]).from_pretrained(tmp_path)
    assert_same_generation(pf.load(tmp_path), theirs, SOURCES, max_new_tokens=4)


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


def weights_of(model, **options):
    options.setdefault("use_gated_activation", model.config.is_gated_act)
    encoder = pf.FTT5EncoderWeight(
        model.encoder.config, 1, 1, weight_data_type=np.float32, **options
    )
    decoder = pf.FTT5DecodingWeight(
        model.decoder.config, 1, 1, weight_data_type=np.float32, **options
    )
    encoder.load_from_model(model)
    decoder.load_from_model(model)
    return encoder, decoder


def layers_of(config, encoder, decoder):
    sizes = ("lib/libth_transformer.so", config.num_heads, config.d_kv, config.d_ff, config.d_model)
    shared = {"q_scaling": config.d_kv**-0.5, "activation_type": config.feed_forward_proj}
    with pytest.warns(UserWarning, match="libth_transformer.so"):
        return pf.FTT5(
            pf.FTT5Encoder(encoder.w, *sizes, True, config.num_layers, **shared),
            pf.FTT5Decoding(
                *(decoder.w, *sizes, config.d_model, config.num_decoder_layers, 0, 1),
                config.vocab_size,
                tie_word_embeddings=config.scale_decoder_outputs,
                **shared,
            ),
        )


def assert_same_search(ours, theirs, given, beams, limit, **options):
    ids, lengths = ours(given, None, beams, limit, 1, 0.0, **options)
    search = {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": limit}
    if beams > 1:
        search |= {"early_stopping": True, "length_penalty": options.get("len_penalty", 0.0)}
    search |= {name: options[name] for name in {"repetition_penalty"} & set(options)}
    for row, (source, mask) in enumerate(
        zip(given["input_ids"], given["attention_mask"], strict=True)
    ):
        expected, _ = expected_outputs(theirs, source[mask == 1].tolist(), **search)
        assert [ids[row, k, : lengths[row, k]].tolist() for k in range(beams)] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"num_decoder_layers": 1},
        {"own_head": True, "tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"},
    ],
    ids=str,
)
def test_load_from_model(tmp_path, settings):
    theirs = saved_model(tmp_path, **settings)
    encoder, decoder = weights_of(theirs)
    assert decoder.w[1].shape == [theirs.config.num_decoder_layers, 50, 3, 18]
    assert (encoder.w[10].shape, encoder.w[30].shape) == ([3, 32], [1, 1])
    ours, ids = (
        layers_of(theirs.config, encoder, decoder),
        torch.tensor([[5, 9, 3, 1], [4, 1, 0, 0]]),
    )
    given = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    assert_same_search(ours, theirs, given, 1, 20, repetition_penalty=1.5)
    assert_same_search(ours, theirs, given, 4, 20, len_penalty=0.6, repetition_penalty=1.5)

    with pytest.raises(ValueError, match=r"lacks the weights encoder\.block\.0.*Dense\.wi"):
        weights_of(theirs, use_gated_activation=not theirs.config.is_gated_act)
    with pytest.raises(ValueError, match="reads no biases"):
        weights_of(theirs, t5_with_bias=True)
    with pytest.raises(TypeError, match="model is a FTT5; it must be a T5 of transformers"):
        encoder.load_from_model(ours)


def test_trained_model_in_float16():
    """Its encoder's residual stream passes 65,504."""
    name = "google/flan-t5-small"
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(name)
    texts = [f"translate English to German: {sentence}" for sentence in SENTENCES[:2]]
    given = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    weights = weights_of(theirs)
    for one in weights:
        one.to_half()
    assert_same_search(layers_of(theirs.config, *weights), theirs.half().float(), given, 3, 24)
