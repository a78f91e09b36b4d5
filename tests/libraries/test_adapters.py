"""A LoRA adapter that the live library saved gives the scores of that library's LoRAModel."""

import importlib
import json

import numpy as np
import pytest

from tests.libraries import library  # isort: skip  (It must come before Paddle.)

import paddle

import paddle_fast as pf

peft = importlib.import_module(f"{library.NAME}.peft")

SOURCE, TARGET = [5, 9, 17, 3], [7, 4, 11]
DECODER = {
    "vocab_size": 67,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
if library.IS_PADDLEFORMERS:
    DECODER |= {"head_dim": 8, "fuse_rms_norm": False}
T5 = {"vocab_size": 67, "d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 3}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}

only_paddlenlp = pytest.mark.skipif(library.IS_PADDLEFORMERS, reason="PaddleNLP's")
only_paddlenlp_3 = pytest.mark.skipif(not library.IS_PADDLENLP_3, reason="PaddleNLP 3's")
only_paddleformers = pytest.mark.skipif(not library.IS_PADDLEFORMERS, reason="PaddleFormers'")


def shake(parameters, spread):
    for parameter in parameters:
        parameter.set_value(parameter + spread * paddle.randn(parameter.shape))


def build(family, **settings):
    paddle.seed(0)
    sizes, task = (T5, "ConditionalGeneration") if family == "T5" else (DECODER, "CausalLM")
    config = getattr(library.transformers, f"{family}Config")(**sizes | settings)
    model = getattr(library.transformers, f"{family}For{task}")(config)
    shake(model.parameters(), 0.1)
    return model


def scores(model):
    model.eval()
    if model.config.model_type == "t5":
        shifted = paddle.to_tensor([[0, *TARGET[:-1]]])
        result = model(paddle.to_tensor([SOURCE]), decoder_input_ids=shifted, return_dict=True)
    else:
        ids = paddle.to_tensor([SOURCE + TARGET[:-1]])
        result = model(ids, attention_mask=paddle.ones_like(ids), return_dict=True)
    logits = result.logits[0, -len(TARGET) :].astype("float64")
    return paddle.nn.functional.log_softmax(logits).numpy()[range(len(TARGET)), TARGET]


def train(model, folder, saving=None, **settings):
    """Saves an adapter with random values, and returns the scores of the model that has it."""
    targets = [r".*(_proj|\.[qkvo]|\.w[io])"]
    config = peft.LoRAConfig(r=4, lora_alpha=6, target_modules=targets, **settings)
    adapted = peft.LoRAModel(model, config)
    shake([p for p in adapted.parameters() if not p.stop_gradient], 0.1)
    adapted.save_pretrained(str(folder), **saving or {})
    return scores(adapted.model)


def assert_scores(model, expected):
    np.testing.assert_allclose(model.score(SOURCE, TARGET), [expected], atol=1e-4)


TRAINED = {"trainable_modules": [".*norm.*", ".*embed_tokens.*", ".*shared.*", ".*lm_head.*"]}
AS_PADDLE = {"save_checkpoint_format": "", "save_to_hf": False}


@pytest.mark.parametrize(
    ("family", "model", "saving", "settings"),
    [
        ("Llama", {}, {}, {}),
        ("Llama", {}, {}, {"rslora": True}),
        ("Llama", {}, {}, TRAINED),
        ("Llama", {"tie_word_embeddings": True}, {}, TRAINED),
        pytest.param("Llama", {}, {}, {"merge_weights": True}, marks=only_paddlenlp),
        pytest.param("Llama", FUSED, {"safe_serialization": True}, {}, marks=only_paddlenlp),
        pytest.param("Llama", {}, {}, {"lora_use_mixer": True}, marks=only_paddlenlp_3),
        pytest.param("Qwen2", {}, {}, {"trainable_bias": "all"}, marks=only_paddlenlp_3),
        pytest.param("T5", {}, {}, TRAINED, marks=only_paddlenlp),
        pytest.param("Ernie4_5", {}, {}, {}, marks=only_paddleformers),
        pytest.param("Ernie4_5", {}, {"save_checkpoint_format": ""}, {}, marks=only_paddleformers),
        pytest.param("Ernie4_5", {}, AS_PADDLE, TRAINED, marks=only_paddleformers),
    ],
)
def test_scores_are_the_librarys(tmp_path, family, model, saving, settings):
    theirs = build(family, **model)
    theirs.save_pretrained(str(tmp_path / "base"), **saving)
    expected = train(theirs, tmp_path / "lora", saving, **settings)
    assert_scores(pf.load(tmp_path / "base", adapter=tmp_path / "lora"), expected)


@only_paddlenlp
def test_base_in_hugging_faces_layout(tmp_path):
    import safetensors.numpy

    theirs = build("Llama")
    tensors = {}
    for name, tensor in theirs.state_dict().items():
        array = tensor.numpy() if "embed_tokens" in name else tensor.numpy().T
        tensors[name.replace("llama.", "model.")] = np.ascontiguousarray(array)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **DECODER}))
    trained = {"trainable_modules": [*TRAINED["trainable_modules"], ".*0.self_attn.q_proj.*"]}
    expected = train(theirs, tmp_path / "lora", **trained)
    assert_scores(pf.load(tmp_path, adapter=tmp_path / "lora"), expected)


@pytest.mark.skipif(library.IS_PADDLENLP_2, reason="It has no LoRA-GA")
def test_lora_ga(tmp_path):
    theirs = build("Llama")
    theirs.save_pretrained(str(tmp_path / "base"))
    config = peft.LoRAConfig(r=4, lora_alpha=6, target_modules=[".*_proj"], loraga=True)
    adapted = peft.LoRAModel(theirs, config)
    # The library's own start needs a GPU. It takes the first factors' product out of each weight.
    for name, layer in theirs.named_sublayers():
        if name.endswith("_proj"):
            shake([layer.lora_B], 0.1)
            layer.weight.set_value(layer.weight - layer.get_delta_weight())
            for part in ("lora_A", "lora_B"):
                adapted.loraga_init_dict[f"{name}.{part}"] = getattr(layer, part).clone().detach()
            shake([layer.lora_A, layer.lora_B], 0.1)
    adapted.save_pretrained(str(tmp_path / "lora"), save_checkpoint_format="")
    assert_scores(pf.load(tmp_path / "base", adapter=tmp_path / "lora"), scores(theirs))


def test_adapter_alone(tmp_path):
    build("Llama").save_pretrained(str(tmp_path / "base"))
    train(build("Llama"), tmp_path / "lora")
    with pytest.raises(ValueError, match=r"does not name its base; .* adapter="):
        pf.load(tmp_path / "lora")
    base = {"base_model_name_or_path": str(tmp_path / "base")}
    expected = train(build("Llama"), tmp_path / "lora", **base)
    assert_scores(pf.load(tmp_path / "lora"), expected)


@only_paddlenlp
def test_pissa_is_refused(tmp_path):
    train(build("Llama"), tmp_path, pissa=True)
    with pytest.raises(ValueError, match=r"pissa in .*lora_config\.json is True"):
        pf.load(tmp_path)
