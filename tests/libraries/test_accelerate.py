"""After `accelerate`, a model's own `generate` gives what it gave before."""

import contextlib
import copy
import gc
import importlib
import warnings
import weakref

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.libraries import models as m
from tests.libraries.library import IS_PADDLEFORMERS, IS_PADDLENLP_2, NAME, package

peft = importlib.import_module(f"{NAME}.peft")

ANY = "llama" if IS_PADDLEFORMERS else "t5"


@contextlib.contextmanager
def fused(model):
    """Fails if the library's own loop runs, which it does only through the model's forward."""
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.filterwarnings("error", "generate runs without")
        patch.setattr(paddle.nn.Layer, "__call__", lambda *_, **__: pytest.fail("a forward ran"))
        yield


def assert_equal(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert found[0].tolist() == expected[0].tolist()
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-4, atol=1e-4)


def assert_served(model, *calls):
    expected = [model.generate(**call) for call in calls]
    assert pf.accelerate(model) is model
    with fused(model):
        for call, theirs in zip(calls, expected, strict=True):
            assert_equal(model.generate(**call), theirs)
    pf.restore(model)


@pytest.mark.parametrize("case", m.CASES)
def test_padded_batch(case):
    model = m.build(case)
    inputs = m.tensors(m.inputs(case, model))
    assert_served(model, *(inputs | m.as_paddlenlp(search) for search in m.SEARCHES))


@pytest.mark.parametrize("case", [case for case in m.CASES if "-" not in case])
def test_defaults_for_mask_and_positions(case):
    model = m.build(case)
    ids = m.inputs(case, model)["input_ids"]
    inner = np.array([[5, m.PAD, 9, 7], [m.PAD, m.PAD, 6, 8]])
    calls = [{"input_ids": ids}, {"input_ids": inner[1:] if case == "t5" else inner}]
    if case in ("llama", "qwen2", "gemma") and not IS_PADDLEFORMERS:  # These need a mask.
        calls = [call | {"attention_mask": (call["input_ids"] != m.PAD) * 1} for call in calls]
    assert_served(model, *map(m.tensors, calls))


def test_arguments():
    model = m.build(ANY)
    inputs = m.tensors(m.inputs(ANY, model))
    beams = {"decode_strategy": "beam_search", "num_beams": 3}
    settings = package.generation.GenerationConfig(max_new_tokens=5, num_beams=2, pad_token_id=4)
    calls = [
        {},
        {"use_fast": True, "use_fp16_decoding": False, "max_new_tokens": 3, "use_cache": True},
        {"num_beams": 4},  # Without a decode_strategy, the search stays greedy.
        {"max_length": 4, "max_new_tokens": 6, "min_length": 3},
        {"max_length": 1, **beams},
        {"eos_token_id": [7, 12, 2], "pad_token_id": 1},
        {"forced_eos_token_id": 9, "forced_bos_token_id": 5, "max_length": 4, **beams},
        {"trunc_input": False},
        {"generation_config": settings, "length_penalty": -1.0},
        {"decode_strategy": "sampling", "top_k": 1, "temperature": 0.6, "num_return_sequences": 2},
        {"decode_strategy": "sampling", "top_k": 0, "top_p": 0.0},
    ]
    assert_served(model, *(inputs | call for call in calls))
    model.config.num_beams, model.config.max_length = 3, 6
    assert_served(model, inputs)


@pytest.mark.skipif(IS_PADDLEFORMERS, reason="PaddleFormers has no model with an encoder")
def test_inputs_of_an_encoder():
    model = m.build("mbart", forced_bos_token_id=None)
    inputs = m.tensors(m.inputs("mbart", model))
    additive = (inputs["attention_mask"].astype("float32") - 1).unsqueeze([1, 2]) * 1e4
    embeds = paddle.randn([*inputs["input_ids"].shape, 12])
    assert_served(
        model,
        inputs | {"attention_mask": additive},
        inputs | {"decoder_start_token_id": 9},
        {"inputs_embeds": embeds, "attention_mask": inputs["attention_mask"]},
    )


def test_sampling_follows_the_seed():
    model = pf.accelerate(m.build(ANY))
    call = m.tensors(m.inputs(ANY, model)) | {"decode_strategy": "sampling", "temperature": 2.0}
    drawn = []
    with fused(model):
        for seed in (1, 1, 2):
            paddle.seed(seed)
            drawn.append(model.generate(**call)[0].tolist())
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize("case", ["ernie"] if IS_PADDLEFORMERS else ["t5", "bart"])
def test_it_still_trains_and_saves(tmp_path, case):
    plain, model = m.build(case), pf.accelerate(m.build(case))
    call = m.tensors(m.inputs(case, model))
    before = model.generate(**call)
    for each in (plain, model):
        each.train()
        paddle.seed(0)
        logits = each(call["input_ids"], labels=call["input_ids"], return_dict=True).logits
        logits.square().mean().backward()
        paddle.optimizer.SGD(0.5, each.parameters()).step()
        each.eval()
    expected = plain.generate(**call)
    assert not np.allclose(expected[1], before[1], atol=1e-2)
    twin = copy.deepcopy(model)
    model.save_pretrained(str(tmp_path))
    with fused(model):
        assert_equal(model.generate(**call), expected)
        model.set_state_dict(m.build(case).state_dict())
        assert_equal(model.generate(**call), before)
        assert_equal(twin.generate(**call), expected)
    assert f'"{type(plain).__name__}"' in (tmp_path / "config.json").read_text()


class _Ban(package.generation.LogitsProcessor):
    def __call__(self, input_ids, logits):
        logits[:, ::2] = -1e9
        return logits


class _Stop(package.generation.StoppingCriteria):
    def __call__(self, input_ids, scores, **keywords):
        return bool((input_ids[:, -1] % 2).any())


def _with_hook(model):
    model.get_input_embeddings().register_forward_post_hook(lambda _, __, out: -out)


def _with_own_method(model):
    adjusted = {"adjust_logits_during_generation": lambda self, logits: -logits}
    object.__setattr__(model, "__class__", type(type(model))("Mine", (type(model),), adjusted))


def _with_instance_method(model):
    model.adjust_logits_during_generation = lambda logits: -logits


@pytest.mark.parametrize(
    ("change", "call", "reason"),
    [
        (None, {"logits_processors": [_Ban()]}, "takes no logits_processors"),
        (
            None,
            {"stopping_criteria": package.generation.StoppingCriteriaList([_Stop()])},
            "stopping",
        ),
        (None, {"decode_strategy": "beam_search", "num_beams": 4, "num_beam_groups": 2}, "groups"),
        (_with_hook, {}, "has a hook"),
        (_with_own_method, {}, "adjust_logits_during_generation of its own"),
        (_with_instance_method, {}, "adjust_logits_during_generation of its own"),
    ],
)
def test_call_that_the_op_cannot_serve_warns_once(change, call, reason):
    plain, model = m.build(ANY), pf.accelerate(m.build(ANY))
    inputs = m.tensors(m.inputs(ANY, model))
    model.generate(**inputs)
    for each in (plain, model) if change else ():
        change(each)
    expected = plain.generate(**inputs, **call)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_equal(model.generate(**inputs, **call), expected)
    (ours,) = (str(w.message) for w in caught if "fused op" in str(w.message))
    assert reason in ours


@pytest.mark.skipif(IS_PADDLEFORMERS, reason="its models have no dropout")
def test_dropout_is_left_to_the_library():
    model = pf.accelerate(m.build("t5"))
    model.train()
    with pytest.warns(UserWarning, match=r"call its eval\(\) first"):
        model.generate(paddle.to_tensor(m.ROWS[:1]))


def assert_falls_back(model, call, reason):
    expected = pf.restore(model).generate(**call)
    with pytest.warns(UserWarning, match=f"without the fused op: .*{reason}"):
        assert_equal(pf.accelerate(model).generate(**call), expected)


@pytest.mark.parametrize(("size", "last"), [(1, 7), (2, m.PAD)])
def test_ngrams_that_take_in_padding(size, last):
    call = {
        "input_ids": np.array([[m.PAD, m.PAD, 5, 9, last]]),
        "attention_mask": np.array([[0, 0, 1, 1, 1]]),
    }
    options = m.as_paddlenlp({"no_repeat_ngram_size": size, "num_beams": 2})
    assert_falls_back(m.build("llama"), m.tensors(call) | options, "prompt's padding")


@pytest.mark.parametrize("method", ["forward", "adjust_logits_during_generation"])
def test_method_that_is_replaced_on_the_librarys_class(monkeypatch, method):
    model = m.build("llama")
    kind = type(next(part for name, part in model.named_sublayers() if name.endswith("mlp")))
    monkeypatch.setattr(kind if method == "forward" else type(model), method, lambda _, x: -x)
    assert_falls_back(model, m.tensors(m.inputs("llama", model)), method)


@pytest.mark.skipif(IS_PADDLEFORMERS, reason="only PaddleNLP has BART")
@pytest.mark.parametrize("setting", ["activation", "epsilon"])
def test_layer_that_departs_from_the_config(setting):
    model = m.build("bart")
    layer = model.bart.decoder.decoder.layers[0]
    if setting == "activation":
        layer.activation = paddle.nn.functional.relu
    else:
        layer.norm1._epsilon = 1e-3
    assert_falls_back(model, m.tensors(m.inputs("bart", model)), setting)


@pytest.mark.skipif(IS_PADDLEFORMERS, reason="only PaddleNLP has prefix tuning")
def test_prefix_tuning_is_left_to_the_library():
    sizes = {"num_attention_heads": 4, "num_hidden_layers": 2, "hidden_size": 16}
    base = m.build("llama", num_key_value_heads=4)
    model = peft.PrefixModelForCausalLM(
        base,
        peft.PrefixConfig(num_prefix_tokens=3, dtype="float32", **sizes),
        postprocess_past_key_value=peft.prefix.llama_postprocess_past_key_value,
    )
    model.eval()
    call = m.tensors(m.inputs("llama", base, m.ROWS[:1]))
    assert_falls_back(model, call, "prepare_inputs_for_generation")
    assert_served(base, call)


@pytest.mark.parametrize("case", ["llama"] if IS_PADDLEFORMERS else ["llama", "bart"])
def test_lora_layers_unmerged_merged_and_disabled(case):
    base = m.build(case)
    call = m.tensors(m.inputs(case, base))
    plain = base.generate(**call)
    settings = peft.LoRAConfig(target_modules=[".*q_proj", ".*v_proj"], r=2, lora_alpha=3)
    model = peft.LoRAModel(base, settings)
    for name, tensor in model.state_dict().items():
        if "lora_B" in name:
            tensor.set_value(paddle.randn(tensor.shape))
    model.eval()
    expected = model.generate(**call)
    assert expected[0].tolist() != plain[0].tolist()
    first = expected[0][0].tolist()
    ((found,),) = pf.load(model).generate(m.ROWS[:1], max_new_tokens=20).sequences
    assert found == first[: len(found)]
    with fused(pf.accelerate(model)):
        assert_equal(model.generate(**call), expected)
        if not IS_PADDLENLP_2:
            model.disable_lora()
            assert_equal(model.generate(**call), plain)
            model.enable_lora()
            model.merge()
            assert_equal(model.generate(**call), expected)


def test_a_subclass_that_extends_generate_reaches_the_op():
    model = m.build(ANY)
    call, kind = m.tensors(m.inputs(ANY, model)), type(model)
    expected = model.generate(**call, max_length=3)

    class Brief(kind):
        def generate(self, **keywords):
            return super().generate(**keywords, max_length=3)

    brief = Brief(model.config)
    brief.set_state_dict(model.state_dict())
    brief.eval()
    with fused(pf.accelerate(brief)):
        assert_equal(brief.generate(**call), expected)


def test_the_model_is_freed_without_the_collector():
    model = pf.accelerate(m.build(ANY))
    model.generate(**m.tensors(m.inputs(ANY, model)))
    gc.collect()
    alive = weakref.ref(model)
    del model
    assert alive() is None
