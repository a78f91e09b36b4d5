"""Folders from PaddleNLP and PaddleFormers, against what those libraries generated from them."""

import json
import pickle
import re
import shutil

import numpy as np
import paddle
import pytest
import safetensors.numpy

import paddle_fast as pf
from paddle_fast.formats._pdparams import read_pdparams
from tests.support import recorded, tiny
from tests.support.graphs import predictor_of
from tests.support.ids import trimmed


def copy_of(case, tmp_path):
    return shutil.copytree(recorded.FOLDER / case, tmp_path / case)


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_there_are_cases():
    assert len(recorded.CASES) == 17


@pytest.mark.parametrize("case", recorded.CASES)
def test_ids_and_scores_also_after_export(case, tmp_path):
    (inputs, searches), ours = recorded.read(case), pf.load(recorded.FOLDER / case)
    for search in searches:
        recorded.assert_generates(ours, inputs, *search)
    recorded.assert_exports(ours, inputs, *searches[2], tmp_path)


def test_graph_with_layout_inputs_samples_copies_in_a_predictor(tmp_path):
    (inputs, searches), ours = recorded.read("nlp2-unimo"), pf.load(recorded.FOLDER / "nlp2-unimo")
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "max_new_tokens": 9}
    pf.export(ours, tmp_path, layout_inputs=True, **options)
    tensors = recorded.graph_inputs(inputs)
    ids, lengths, _ = predictor_of(tmp_path / "model", True)(*tensors, paddle.to_tensor([7]))
    assert trimmed(ids, lengths) == [row * 2 for row in searches[0][1]]
    with pytest.raises(ValueError, match="this model has no token types"):
        pf.export(pf.load(recorded.FOLDER / "nlp3-gpt-fused"), tmp_path, layout_inputs=True)


@pytest.mark.parametrize("case", ["nlp2-unimo", "nlp3-unified-roles"])
def test_score_and_stream_read_the_same_layout(case):
    (inputs, _), ours = recorded.read(case), pf.load(recorded.FOLDER / case)
    ids = inputs.pop("input_ids")
    made = ours.generate(ids, **inputs, max_new_tokens=6)
    scored = ours.score(ids, [row[0] for row in made.sequences], **inputs)
    streamed = list(ours.stream(ids, **inputs, max_new_tokens=6))
    for row, (expected,) in enumerate(made.log_probabilities):
        assert scored[row] == pytest.approx(expected, abs=1e-5)
        assert [token.log_probability for token in streamed if token.row == row] == expected


def test_layouts_that_are_refused():
    (inputs, _), ours = recorded.read("nlp2-unimo"), pf.load(recorded.FOLDER / "nlp2-unimo")
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    odd = mask.copy()
    odd[0, 0, 3, 5] = -1e4
    for keywords, message in [
        ({"attention_mask": odd}, r"attention_mask\[0\] has a pattern of its own"),
        ({"attention_mask": mask / 1e4}, "holds -1.0; with 4 axes"),
        ({"attention_mask": mask[:, 0]}, r"has the shape \[4, 11, 11\]"),
        ({"token_type_ids": ids}, "token_type_ids holds 5; it must hold 0 to 3"),
        ({"role_ids": ids * 0}, "role_ids would have no effect"),
        ({"position_ids": ids[:2]}, r"position_ids is int64 \[2, 11\]"),
        ({"position_ids": ids + 40}, "position_ids holds 55; the model has positions for 48"),
        ({"position_ids": ids * 0 + 45, "max_new_tokens": 4}, "has positions for 48"),
        ({"position_ids": np.stack([ids] * 3)}, r"position_ids .*\[3, 4, 11\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.generate(ids, **keywords)
    with pytest.raises(TypeError, match="sees itself whole"):
        ours(ids)
    # A limit that the caller did not give stops at the end of the position table.
    cut = ours.generate(ids[:1], position_ids=ids[:1] * 0 + 45, min_new_tokens=9)
    assert (cut.lengths, cut.finish_reasons) == ([[2]], [["length"]])


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("nlp2-t5", "t5.decoder.block.1.layer.2.DenseReluDense.wi.weight"),
        ("nlp2-pegasus", "pegasus.decoder.decoder_layernorm.bias"),
        ("nlp3-bart", "bart.encoder.encoder.layers.0.linear1.weight"),
        ("nlp3-gpt-fused", "gpt.decoder.layers.1.self_attn.qkv_proj.bias"),
        ("nlp3-opt-gelu", "opt.decoder.final_layer_norm.bias"),
        ("nlp3-unified-roles", "unified_transformer.embeddings.role_embeddings.weight"),
        ("nlp2-llama", "lm_head.weight"),
        ("formers-ernie-untied", "model.layers.1.self_attn.qkv_proj.weight"),
    ],
)
def test_faulty_weight_is_named_as_the_file_has_it(tmp_path, case, name):
    folder = copy_of(case, tmp_path)
    (path,) = [*folder.glob("*.pdparams"), *folder.glob("*.safetensors")]
    is_pickle = path.suffix == ".pdparams"
    state = pickle.loads(path.read_bytes()) if is_pickle else safetensors.numpy.load_file(path)
    shape = [*state[name].shape[:-1], 1]
    for changed, message in [
        ({key: state[key] for key in state if key != name}, f"lacks the weights {name}"),
        (state | {f"{name}.extra": state[name]}, f"no use for the weights {name}.extra"),
        (state | {name: np.zeros(shape, "f4")}, f"{name} has the shape {shape}"),
    ]:
        if is_pickle:
            path.write_bytes(pickle.dumps(changed, 4))
        else:
            safetensors.numpy.save_file(
                changed, path, {"format": "pt" if "formers" in case else "np"}
            )
        with pytest.raises(ValueError, match=re.escape(message)):
            pf.load(folder)


def test_generation_settings_have_paddlenlps_meanings(tmp_path):
    folder, (inputs, searches) = copy_of("nlp2-t5", tmp_path), recorded.read("nlp2-t5")
    settings = folder / "generation_config.json"
    beams = {"num_beams": 3, "num_return_sequences": 2, "max_length": 9}
    for file, changes, (_, expected, _) in [
        (folder / "config.json", beams, searches[2]),
        (settings, {"_from_model_config": False, "max_length": 9}, searches[0]),
        (settings, {"num_beams": 3, "decode_strategy": "greedy_search"}, searches[0]),
        (settings, {**beams, "decode_strategy": None, "do_sample": True}, searches[2]),
    ]:
        edit(file, **changes)
        assert pf.load(folder).generate(inputs["input_ids"]).sequences == expected


def test_paddlenlps_section_without_a_quantisation_is_not_one(tmp_path):
    folder, idle = copy_of("nlp2-llama", tmp_path), {"llm_int8_threshold": 6.0, "quant_type": None}
    edit(folder / "config.json", quantization_config=idle | {"weight_quantize_algo": None})
    inputs, searches = recorded.read("nlp2-llama")
    recorded.assert_generates(pf.load(folder), inputs, *searches[0])
    edit(folder / "config.json", quantization_config=idle | {"weight_quantize_algo": "nf4"})
    with pytest.raises(ValueError, match=r"quantization_config in .* is not supported"):
        pf.load(folder)


def test_paddleformers_default_folder_may_keep_an_older_sign(tmp_path):
    folder, (inputs, searches) = copy_of("formers-ernie", tmp_path), recorded.read("formers-ernie")
    edit(folder / "config.json", source="paddle", paddlenlp_version="3.0.0b4")
    recorded.assert_generates(pf.load(folder), inputs, *searches[0])


def test_pickle_that_is_written_during_the_load(tmp_path):
    path = copy_of("nlp2-t5", tmp_path) / "model_state.pdparams"
    tensors = read_pdparams(path)
    path.write_bytes((recorded.FOLDER / "nlp2-pegasus" / path.name).read_bytes())
    with pytest.raises(OSError, match="was written while it was being loaded"):
        tensors["t5.shared.weight"]


def test_folders_that_need_another_step_say_which(tmp_path):
    folder = copy_of("nlp2-t5", tmp_path).rename(tmp_path / "checkpoint-2")
    with pytest.raises(FileNotFoundError, match=r"give a checkpoint, such as .*point-2"):
        pf.load(tmp_path)
    weights = (folder / "model_state.pdparams").rename(folder / "model_state.tp00.pdparams")
    with pytest.raises(ValueError, match=r"tp00\.pdparams is one rank's part"):
        pf.load(folder)
    weights.rename(folder / "model_state.pdparams")
    (folder / "config.json").write_text('{"init_class": "T5ForConditionalGeneration"}')
    for name in ("config.json", "model_config.json"):
        (folder / "config.json").rename(folder / name)
        with pytest.raises(ValueError, match="Open it with PaddleNLP's from_pretrained"):
            pf.load(folder)


@pytest.mark.parametrize("stray", ["model_config.json", "checkpoint-2/config.json"])
def test_translation_folder_loads_beside_such_files(tmp_path, stray):
    path = tiny.write_folder(tmp_path) / stray
    path.parent.mkdir(exist_ok=True)
    path.write_text("{}")
    found = pf.load(tmp_path).generate(tiny.ROWS).sequences
    assert found == [[tiny.until_eos(row[0])] for row in tiny.BEST]


def test_what_is_no_model():
    for given in (paddle.nn.Linear(2, 2), None, 3):
        with pytest.raises(TypeError, match=f"a {type(given).__name__}; it must be a folder"):
            pf.load(given)
