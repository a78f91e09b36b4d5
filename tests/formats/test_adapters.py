"""A PEFT adapter gives the scores of PEFT's own model, or is refused by name."""

import tracemalloc

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import paddle_fast as pf
from paddle_fast.cli import _job
from paddle_fast.weights._lora import Update, merged
from tests.support import byte_llama, decoders
from tests.support import text_folders as t
from tests.support.commands import translated
from tests.support.hub import serving
from tests.support.hugging_face import target_scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SOURCE, TARGET = [5, 9, 17, 3], [7, 4, 11]
WEIGHTS = "adapter_model.safetensors"
AT = "base_model.model.model.layers.0.self_attn.v_proj"


def save_base(folder, family="llama", **settings):
    if family == "llama":
        return decoders.save(family, folder, **settings)
    if family != "gpt2":
        return t.save_model(folder, family)
    config = transformers.GPT2Config(vocab_size=67, n_embd=24, n_layer=2, n_head=3, eos_token_id=2)
    model = decoders.randomise(transformers.GPT2LMHeadModel(config))
    model.transformer.save_pretrained(folder)  # As in OpenAI's folder, the names have no root.
    return model


def train(model, folder, seed=1, saving=None, **settings):
    """Saves an adapter with random values, and returns the scores of the model that has it."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, adapted.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, **{"save_embedding_layers": False} | (saving or {}))
    return target_scores(adapted, SOURCE, TARGET)


def assert_scores(model, expected):
    np.testing.assert_allclose(model.score(SOURCE, TARGET), [expected], atol=1e-4)


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.fixture
def lora(tmp_path):
    return tmp_path / "lora"


@pytest.fixture
def expected(base, lora):
    return train(save_base(base), lora)


TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True}
BOTH = ["embed_tokens", "lm_head"]
CASES = {
    "bfloat16 base": ({"dtype": "bfloat16", "shard": "20KB"}, {}),
    "pickle": ({}, {"saving": {"safe_serialization": False}}),
    "rslora": ({}, {"use_rslora": True}),
    "patterns": ({}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 9}}),
    "dora": ({}, {"use_dora": True, "target_modules": ["q_proj", "down_proj", "embed_tokens"]}),
    "biases": (BIASED, {"bias": "all", "target_modules": ["q_proj"]}),
    "saved modules": ({}, {"modules_to_save": [*BOTH, "input_layernorm"]}),
    "tables": ({}, {"target_modules": BOTH, "saving": {"save_embedding_layers": True}}),
    "tied head": (TIED, {"target_modules": ["lm_head"]}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied and saved head": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied and saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "t5": ({"family": "t5"}, {}),
    "t5 tables": ({"family": "t5"}, {"target_modules": BOTH}),
    "bart": ({"family": "bart"}, {"bias": "lora_only", "modules_to_save": ["lm_head"]}),
    "bart positions": ({"family": "bart"}, {"modules_to_save": ["embed_positions"]}),
    "gemma": ({"family": "gemma"}, {"target_modules": ["embed_tokens", "o_proj"]}),
    "gpt2": ({"family": "gpt2"}, {"use_dora": True}),
    "gpt2 tables": ({"family": "gpt2"}, {"target_modules": ["wte", "wpe", "lm_head"]}),
}


@pytest.mark.parametrize(("model", "settings"), CASES.values(), ids=CASES)
def test_scores_are_pefts(base, lora, model, settings):
    expected = train(save_base(base, **model), lora, **settings)
    assert_scores(pf.load(base, adapter=lora), expected)


@pytest.mark.parametrize("model", [{}, TIED, {"family": "t5"}])
def test_added_tokens(base, lora, model):
    theirs = save_base(base, **model)
    theirs.resize_token_embeddings(theirs.config.vocab_size + 5, mean_resizing=False)
    decoders.randomise(theirs.get_input_embeddings().requires_grad_(False))
    expected = train(theirs, lora, saving={"save_embedding_layers": True})
    assert_scores(pf.load(base, adapter=lora), expected)


def test_adapter_alone_or_beside_its_base(base, lora, expected):
    assert_scores(pf.load(lora), expected)
    for name, error, message in [
        (None, ValueError, "does not name its base; .* adapter="),
        (f"{base}/gone", FileNotFoundError, "base_model_name_or_path .* does not exist.*adapter="),
    ]:
        decoders.edit_config(lora, file="adapter_config.json", base_model_name_or_path=name)
        with pytest.raises(error, match=message):
            pf.load(lora)
    for file in lora.glob("adapter_*"):
        (base / file.name).write_bytes(file.read_bytes())
    assert_scores(pf.load(base), expected)
    assert_scores(pf.load(base, adapter=base), expected)
    with pytest.raises(ValueError, match="has an adapter of its own"):
        pf.load(base, adapter=lora)


def test_adapter_on_the_hub(base, lora, expected, tmp_path, monkeypatch):
    settings = {"base_model_name_or_path": "org/base", "revision": "old"}
    decoders.edit_config(lora, file="adapter_config.json", **settings)
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.models = {"org/base": {"old": base}, "org/lora": {"main": lora}}
        assert_scores(pf.load(base, adapter="org/lora"), expected)
        assert hub.downloads == ["adapter_config.json", WEIGHTS]
        assert_scores(pf.load("org/lora"), expected)
        hub.models["org/plain"] = {"main": base}
        with pytest.raises(FileNotFoundError, match="'org/plain' on the hub has no adapter"):
            pf.load(base, adapter="org/plain")
        hub.stop()
        assert_scores(pf.load("org/lora"), expected)


def test_adapters_tokenizer_is_used(base, lora):
    train(decoders.read(byte_llama.save(base)), lora)
    theirs = transformers.AutoTokenizer.from_pretrained(base)
    theirs.add_tokens(["<tool>"])
    theirs.save_pretrained(lora)
    model, text = pf.load(lora), "a<tool>"
    assert model.score(text, TARGET) == model.score(theirs(text).input_ids, TARGET)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [3]},
        {"trainable_token_indices": [0]},
        {"lora_bias": True},
        {"use_newer_idea": True},
        {"rank_pattern": {"(": 2}},
        {"r": 0},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_setting_is_refused_by_name(base, lora, expected, setting):
    decoders.edit_config(lora, file="adapter_config.json", **setting)
    with pytest.raises(ValueError, match=rf"^{next(iter(setting))} in .*adapter_config\.json"):
        pf.load(base, adapter=lora)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (f"{AT}.lora_B.weight", None, r"v_proj\.lora_B is missing"),
        (f"{AT}.lora_A.weight", (4, 42), r"v_proj\.lora_A has the shape \[4, 42\].* \[3, any\]"),
        (f"{AT}.lora_A.weight", (3, 41), r"v_proj is for a matrix of the shape \[20, 41\]"),
        (f"{AT}.lora_magnitude_vector", (20,), "lora_magnitude_vector has no use"),
        (f"{AT}.lora_E.weight", (3,), r"v_proj\.lora_E\.weight has no place"),
        ("base_model.model.score.weight", (2, 42), r"score\.weight has no place"),
        ("base_model.model.model.norm.weight", (41,), r"model\.norm\.weight has the shape \[41\]"),
    ],
)
def test_tensor_is_refused_by_name(base, lora, expected, name, shape, message):
    tensors = safetensors.numpy.load_file(lora / WEIGHTS)
    tensors.pop(name, None)
    tensors |= {name: np.ones(shape, np.float32)} if shape else {}
    safetensors.numpy.save_file(tensors, lora / WEIGHTS)
    with pytest.raises(ValueError, match=message):
        pf.load(base, adapter=lora)


def test_wrong_folders(base, lora, expected, tmp_path, tiny_folder):
    save_base(tmp_path / "short", num_hidden_layers=2)
    pf.export(pf.load(base), tmp_path / "export")
    for model, adapter, error, message in [
        (tmp_path / "short", lora, ValueError, r"adapter's model\.layers\.2\..* has no place"),
        (tmp_path / "export", lora, ValueError, "take no adapter"),
        (tiny_folder, lora, ValueError, "adapter"),
        (base, base, FileNotFoundError, "holds no adapter"),
        (base, lora / "gone", FileNotFoundError, "the adapter folder .* does not exist"),
        (base, lora / WEIGHTS, NotADirectoryError, "the folder that holds the adapter"),
    ]:
        with pytest.raises(error, match=message):
            pf.load(model, adapter=adapter)
    (lora / WEIGHTS).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {WEIGHTS}"):
        pf.load(lora)


@pytest.mark.parametrize("transposed", [False, True])
def test_merging_makes_one_copy(transposed):
    weight, factor = np.ones((4096, 4096), np.float16), np.ones((4096, 4), np.float16)
    tracemalloc.start()
    result = merged("w", weight, Update("w", factor, factor.T, 0.5, factor[:, 0]), transposed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * result.nbytes
    assert (result == 1 / 64).all()


def test_job_resumes_only_with_the_same_weights(base, lora, tmp_path, monkeypatch, capsys):
    other = tmp_path / "other"
    for seed, folder in enumerate([lora, other]):
        train(decoders.read(byte_llama.save(base)), folder, seed)
    train(decoders.read(base), byte_llama.save(tmp_path / "tuned"), seed=2)
    monkeypatch.setattr(_job.Journal, "remove", lambda _: None)  # As if each job were killed.

    def resumes(*flags):
        flags = "--prefix", "", "--max-new-tokens", "2", *map(str, flags)
        translated("org/base", "ab\ncd", tmp_path, *flags)
        return "finished by an earlier run" in capsys.readouterr().err

    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.models["org/base"] = {"main": base, "tuned": tmp_path / "tuned"}
        jobs = [(), ("--adapter", lora), ("--adapter", other), ("--revision", "tuned")]
        assert [resumes(*flags) for flags in jobs * 2] == [False] * 4 + [True] * 4
