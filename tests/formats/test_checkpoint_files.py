"""Each stored weight and setting acts as in transformers, or is refused by name."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers

import paddle_fast as pf
from paddle_fast.cli._main import main
from tests.support import decoders
from tests.support import text_folders as t
from tests.support.hugging_face import expected_outputs, target_scores

SOURCE, TARGET = [5, 9, 17, 3], [7, 4, 11]


def assert_same_scores(folder, theirs=None):
    has_encoder = json.loads((folder / "config.json").read_text()).get("is_encoder_decoder")
    read = transformers.AutoModelForSeq2SeqLM.from_pretrained if has_encoder else decoders.read
    expected = target_scores(theirs or read(folder), SOURCE, TARGET)
    np.testing.assert_allclose(pf.load(folder).score(SOURCE, TARGET), [expected], atol=1e-4)


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("family", ["bart", "marian", "t5", "gemma"])
def test_tied_weight_with_values_of_its_own(tmp_path, family):
    state = state_of(t.save_model(tmp_path, family))
    tables = [name for name, tensor in state.items() if tensor.shape[0] == t.VOCABULARY]
    assert len(tables) > 1
    for name in tables:
        own = {**state, name: torch.randn_like(state[name])}
        alone = {key: tensor for key, tensor in own.items() if key == name or key not in tables}
        for tensors in (own, alone) if "shared" in name or "head" in name else (own,):
            safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
            assert_same_scores(tmp_path)


def test_shards_of_pickled_parameters(tmp_path):
    theirs = t.save_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    parameters, homes = dict(theirs.named_parameters()), {}
    for shard in (0, 1):
        file, names = f"pytorch_model-0000{shard + 1}-of-00002.bin", list(parameters)[shard::2]
        torch.save({name: parameters[name] for name in names}, tmp_path / file)
        homes |= dict.fromkeys(names, file)
    t.write(tmp_path, **{"pytorch_model.bin.index": {"weight_map": homes}})
    assert_same_scores(tmp_path, theirs)
    (tmp_path / file).unlink()
    with pytest.raises(FileNotFoundError, match=file):
        pf.load(tmp_path)


def test_weights_that_the_config_names(tmp_path):
    state = {name: 2 * tensor for name, tensor in state_of(t.save_model(tmp_path, "llama")).items()}
    safetensors.torch.save_file(state, tmp_path / "other.safetensors")
    decoders.edit_config(tmp_path, transformers_weights="other.safetensors")
    assert_same_scores(tmp_path)
    eight = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in state.items()}
    safetensors.torch.save_file(eight, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="is F8_E4M3; it must have 16 bits or more"):
        pf.load(tmp_path)


@pytest.mark.parametrize(
    ("metadata", "signs", "turned"),
    [
        ({"format": "np"}, {"source": "paddle"}, ("_proj.weight",)),
        (None, {"source": "paddle"}, ("_proj.weight",)),
        ({"format": "np"}, {"paddlenlp_version": "3.0.0b4"}, ("_proj.weight", "lm_head.weight")),
        ({"format": "pt"}, {"source": "paddle"}, ()),
        (None, {"paddleformers_version": "1.2.0"}, ()),
    ],
)
def test_layout_of_square_matrices_comes_from_the_signs(tmp_path, metadata, signs, turned):
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 24)
    theirs = decoders.save("llama", tmp_path, **sizes, num_key_value_heads=6, head_dim=4)
    state = {
        n: (w.T if n.endswith(turned) else w).numpy().copy() for n, w in state_of(theirs).items()
    }
    safetensors.numpy.save_file(state, tmp_path / "model.safetensors", metadata)
    decoders.edit_config(tmp_path, **signs)
    assert_same_scores(tmp_path, theirs)
    if turned:
        for change in [{"alibi": True}, {"alibi": False, "rope_scaling_type": "ntk"}]:
            decoders.edit_config(tmp_path, **change)
            with pytest.raises(ValueError, match=f"{list(change)[-1]} in"):
                pf.load(tmp_path)
        decoders.edit_config(tmp_path, model_type="gemma2")
        with pytest.raises(ValueError, match="Paddle wrote the weights"):
            pf.load(tmp_path)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bart", {"num_attention_heads": 4}),
        ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 8}),
        ("gemma", {"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"}),
    ],
    ids=str,
)
def test_keys_of_other_versions_act(tmp_path, family, settings):
    t.save_model(tmp_path, family)
    decoders.edit_config(tmp_path, **settings)
    assert_same_scores(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_activation", "relu"),
        ("is_causal", False),
        ("sliding_window", 4),
        ("quantization_config", {"bits": 4}),
    ],
)
def test_keys_that_cannot_act_are_refused(tmp_path, key, value):
    t.save_model(tmp_path, "gemma")
    decoders.edit_config(tmp_path, **{key: value})
    with pytest.raises(ValueError, match=f"{key} in .*config.json"):
        pf.load(tmp_path)


def test_generation_keys_of_an_old_bart(tmp_path):
    t.save_model(tmp_path, "bart")
    (tmp_path / "generation_config.json").unlink()
    old = {"force_bos_token_to_be_generated": True, "bos_token_id": 7}
    decoders.edit_config(tmp_path, without=["decoder_start_token_id"], **old)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected, scores = expected_outputs(theirs, SOURCE, max_new_tokens=4)
    result = pf.load(tmp_path).generate(SOURCE, max_new_tokens=4)
    assert result.sequences == [expected] and expected[0][0] == 7
    np.testing.assert_allclose(result.scores, [scores], atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_default_length_of_a_whole_context(tmp_path, family):
    theirs = t.save_model(tmp_path, family)
    decoders.edit_config(tmp_path, max_position_embeddings=131072)
    ((first, *_),), _ = expected_outputs(theirs, SOURCE, max_new_tokens=1)
    t.write(tmp_path, generation_config={"max_length": 131072, "eos_token_id": first})
    assert pf.load(tmp_path).generate(SOURCE).sequences == [[[first]]]


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"do_sample": True, "num_beams": 3}, {"do_sample": False}),
        ({"sequence_bias": [[[1], 2.0]]}, {"sequence_bias": []}),
        ({"min_length": 9}, {"min_length": 0}),
        ({"forced_bos_token_id": 9}, {"forced_bos_token_id": None}),
        ({"num_beams": 3, "num_beam_groups": 3}, {"num_beam_groups": 1}),
        ({"token_healing": True}, {"token_healing": False}),
        ({"do_sample": True, "top_k": 1, "top_h": 0.5}, {"top_h": None}),
    ],
    ids=str,
)
def test_default_that_we_lack_names_its_file_and_the_cure(tmp_path, settings, cure):
    theirs = t.save_model(tmp_path, "llama")
    t.write(tmp_path, generation_config={**settings, "eta_cutoff": 0 if "top_h" in cure else 0.1})
    ours, ((name, value),) = pf.load(tmp_path), cure.items()
    advice = re.escape(f"{name}={value!r}")
    with pytest.raises(ValueError, match=rf"generation_config\.json .* {advice}"):
        ours.generate(SOURCE)
    beams = settings.get("num_beams", 1)
    expected, _ = expected_outputs(theirs, SOURCE, max_new_tokens=3, num_beams=beams)
    assert ours.generate(SOURCE, max_new_tokens=3, **cure).sequences == [expected]


def test_command_and_export_do_without_a_default(tmp_path):
    theirs = t.save_model(tmp_path, "llama")
    t.write(tmp_path, generation_config={"suppress_tokens": [1], "max_new_tokens": 3})
    main(["export", str(tmp_path), str(tmp_path / "out"), "--without", "suppress_tokens"])
    expected, _ = expected_outputs(theirs, SOURCE, max_new_tokens=3)
    assert pf.load(tmp_path / "out").generate(SOURCE).sequences == [expected]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("constraints", "constraints is not supported"),
        ("diversity_penalty", "diversity_penalty is not supported"),
        ("patience", "patience is not supported"),
        ("decode_strategy", "use do_sample=True to sample, or num_beams"),
        ("max_length", "use max_new_tokens, which counts only new tokens"),
        ("sampling_topk", "use top_k, with do_sample=True"),
        ("target_prefix", "use prefix_ids"),
        ("input_ids", "use inputs"),
        ("skip_special_tokens", "use decode"),
        ("num_beam", "did you mean num_beams"),
        ("colour", "the options are max_new_tokens"),
    ],
)
def test_other_libraries_names(tiny_folder, name, advice):
    with pytest.raises(TypeError, match=advice):
        pf.load(tiny_folder).generate(**{name: 3})


def test_neutral_value_of_a_setting_that_acts_is_refused(tiny_folder):
    with pytest.raises(TypeError, match="use min_new_tokens"):
        pf.load(tiny_folder).generate("w7", min_length=0)


def test_other_libraries_names_for_load(tiny_folder):
    with pytest.raises(TypeError, match="'compute_type'; its name is 'precision'"):
        pf.load(tiny_folder, compute_type="int8")
