"""Folders and objects give the ids and scores of the library's own `generate`."""

import functools

import pytest

import paddle_fast as pf
from tests.libraries import models as m
from tests.libraries.library import IS_PADDLEFORMERS, package
from tests.support.recorded import assert_generates


@functools.cache
def reference(case):
    model = m.build(case)
    return model, [(search, *m.expected(case, model, search)) for search in m.SEARCHES]


def assert_same(ours, case):
    model, searches = reference(case)
    for search in searches:
        assert_generates(ours, m.inputs(case, model), *search)


@pytest.mark.parametrize("form", m.FORMS)
@pytest.mark.parametrize("case", m.CASES)
def test_folder(tmp_path, case, form):
    m.build(case).save_pretrained(str(tmp_path), **m.FORMS[form])
    assert "shards" not in form or list(tmp_path.glob("*.index.json"))
    assert_same(pf.load(tmp_path), case)


@pytest.mark.parametrize("case", m.CASES)
def test_object(case):
    assert_same(pf.load(reference(case)[0]), case)


@pytest.mark.parametrize("second", m.FORMS)
@pytest.mark.parametrize("first", ["default", "safetensors"])
def test_folder_that_was_loaded_and_saved_again(tmp_path, first, second):
    """Its config may keep the signs of the first folder's layout."""
    case, folders = "llama", [str(tmp_path / name) for name in ("first", "second")]
    model = m.build(case)
    model.save_pretrained(folders[0], **m.FORMS[first])
    options = {}
    if IS_PADDLEFORMERS and first == "safetensors":
        options = {"load_checkpoint_format": "", "convert_from_hf": False}
    type(model).from_pretrained(folders[0], **options).save_pretrained(
        folders[1], **m.FORMS[second]
    )
    assert_same(pf.load(folders[1]), case)


@pytest.mark.parametrize("form", m.FORMS)
def test_bfloat16_folder(tmp_path, form):
    model = m.build("llama")
    for tensor in model.parameters():
        tensor.set_value(tensor.astype("bfloat16").astype("float32"))
    expected = m.expected("llama", model, {})
    model.to(dtype="bfloat16")
    model.config.dtype = "bfloat16"
    model.save_pretrained(str(tmp_path), **m.FORMS[form])
    for ours in (pf.load(tmp_path), pf.load(model)):
        assert_generates(ours, m.inputs("llama", model), {}, *expected)


@pytest.mark.parametrize("edited", ["config", "generation_config"])
def test_generation_settings_of_a_folder(tmp_path, edited):
    case = "llama" if IS_PADDLEFORMERS else "bart"
    model = m.build(case)
    settings = {"num_beams": 3, "max_length": 7, "min_length": 5, "length_penalty": 0.3}
    if edited == "config":
        model.config.update(settings)
    else:
        model.generation_config = package.generation.GenerationConfig(**settings)
    inputs = m.inputs(case, model, m.ROWS[:1])
    ids, scores = model.generate(**m.tensors(inputs))
    model.save_pretrained(str(tmp_path))
    if edited != "config":  # PaddleFormers leaves this file out.
        model.generation_config.save_pretrained(str(tmp_path))
    for ours in (pf.load(tmp_path), pf.load(model)):
        found = ours.generate(m.ROWS[:1])
        assert found.sequences == [ids.tolist()]
        assert found.scores[0] == pytest.approx(scores[0].tolist(), abs=1e-4)


@pytest.mark.skipif(IS_PADDLEFORMERS, reason="only PaddleNLP has OPT")
def test_opt_with_narrow_embeddings(tmp_path):
    """The library's own head has the wrong width for such a model, so it is made anew."""
    model = m.build("opt", word_embed_proj_dim=8, normalize_before=False)
    model.lm_head.decoder_weight = model.opt.embeddings.word_embeddings.weight
    model.save_pretrained(str(tmp_path))
    for search in m.SEARCHES[::2]:
        expected = m.expected("opt", model, search)
        assert_generates(pf.load(tmp_path), m.inputs("opt", model), search, *expected)


def test_object_that_is_no_model_with_a_head():
    model = m.build("llama")
    with pytest.raises(TypeError, match="a LlamaModel; it must be a folder"):
        pf.load(next(iter(model.children())))
    with pytest.raises(ValueError, match="revision is 'main'"):
        pf.load(model, revision="main")


@pytest.mark.skipif(IS_PADDLEFORMERS, reason="only PaddleNLP has these")
@pytest.mark.parametrize("case", ["bart", "mbart", "pegasus", "opt"])
def test_folder_of_a_model_without_its_head(tmp_path, case):
    getattr(m.build(case), case).save_pretrained(str(tmp_path))
    with pytest.raises(ValueError, match=r"lacks the weights lm_head[._\w]*weight;"):
        pf.load(tmp_path)
