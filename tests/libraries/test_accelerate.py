"""After `accelerate`, a model's own `generate` gives what it gave before."""

import contextlib
import copy
import warnings

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.libraries import models as m
from tests.libraries.library import IS_PADDLEFORMERS, package

ANY = "llama" if IS_PADDLEFORMERS else "t5"


@contextlib.contextmanager
def fused(model):
    """Fails if the library's own generate runs."""
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.filterwarnings("error", "generate runs without")
        patch.setattr(type(model), "generate", _refusing(type(model).generate))
        yield


def _refusing(generate):
    def refuse(*arguments, **keywords):
        pytest.fail("the library's generate ran")

    refuse.__wrapped__ = generate
    return refuse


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
