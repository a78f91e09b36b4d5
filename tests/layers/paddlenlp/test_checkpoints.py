"""A training checkpoint reaches every whole-model class, by each way that scripts use."""

import inspect
import pickle

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import paddle_fast as pf
from paddle_fast.formats._pdparams import read_pdparams
from tests.support import tiny
from tests.support.graphs import predictor_of, static_mode
from tests.support.paddlenlp_models import STATE, blank, hypotheses

CLASSES = [
    pf.FasterDecoder,
    pf.FasterTransformer,
    pf.InferTransformerModel,
    pf.TransformerGenerator,
]


def as_the_scripts_leave_it():
    state = paddle.load(str(tiny.CHECKPOINT))
    for side in ("encoder", "decoder"):
        state[f"{side}.pos_encoder.weight"] = pf.position_encoding_init(65, 64)
    return state


def decode(model):
    ids = paddle.utils.flatten(model(paddle.to_tensor(tiny.SOURCES)))[0].numpy()
    axes = {pf.FasterDecoder: (2, 0, 1), pf.InferTransformerModel: (1, 0, 2)}
    return hypotheses(ids.transpose(axes.get(type(model), (0, 1, 2))))


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("method", ["load", "load_dict", "set_dict", "set_state_dict"])
def test_every_class_by_every_method(kind, method):
    model, state = blank(kind, beam_size=4), as_the_scripts_leave_it()
    if method == "load":
        model.load(state_dict=state)
    else:
        assert getattr(model, method)(state) == ([], [])
    assert decode(model) == tiny.HYPOTHESES


@pytest.mark.parametrize("kind", CLASSES)
def test_own_state_dict_has_only_the_trained_keys_and_loads(kind):
    model, other = blank(kind, beam_size=4), blank(kind, beam_size=4)
    model.load(tiny.CHECKPOINT)
    prefix = "transformer." if kind is pf.TransformerGenerator else ""
    assert list(model.state_dict()) == [prefix + name for name in STATE]
    other.set_state_dict(model.state_dict())
    assert decode(other) == tiny.HYPOTHESES


@pytest.mark.parametrize("as_numpy", [True, False])
def test_bfloat16_as_paddle_hands_it_out(as_numpy, tmp_path):
    rounded = {name: value.astype(ml_dtypes.bfloat16) for name, value in STATE.items()}
    path = str(tmp_path / "half.pdparams")
    paddle.save({name: paddle.to_tensor(v.view(np.uint16)) for name, v in rounded.items()}, path)
    model = blank(pf.InferTransformerModel)
    model.load_dict(paddle.load(path, return_numpy=as_numpy))
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), rounded[name].astype("float32"))


@pytest.mark.parametrize(
    ("options", "state", "message"),
    [
        ({"num_decoder_layers": 3}, STATE, "lacks the weights transformer.decoder.layers.2"),
        ({"weight_sharing": False}, STATE, "lacks the weights linear.weight"),
        ({}, {f"model.{name}": value for name, value in STATE.items()}, "no use for the weights"),
        ({}, {"transformer.decoder.norm.bias": np.zeros(3)}, r"has the shape \[3\]"),
        ({}, {"transformer.decoder.norm.bias": np.zeros(64, int)}, "must be a float type"),
    ],
)
def test_state_dict_that_does_not_fit_changes_nothing(options, state, message):
    model = blank(pf.TransformerGenerator, **options)
    before = {name: value.numpy() for name, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        model.load_dict(state)
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), before[name])


def test_a_few_tuned_weights_load_with_a_warning():
    model, name = blank(pf.FasterTransformer), "transformer.decoder.norm.bias"
    with pytest.warns(UserWarning, match="keep their values"):
        missing, stray = model.set_state_dict({name: STATE[name]})
    assert (len(missing), stray) == (len(STATE) - 1, [])
    np.testing.assert_array_equal(model.state_dict()[name].numpy(), STATE[name])


def test_weights_of_another_part_are_returned_with_a_warning():
    model = blank(pf.FasterTransformer)
    with pytest.warns(UserWarning, match="belong to no part"):
        left = model.set_state_dict({**STATE, "decoding_linear.bias": np.zeros(60)})
    assert left == ([], ["decoding_linear.bias"])
    assert decode(model) == tiny.HYPOTHESES


def test_integer_buffer_of_a_subclass_is_loaded():
    model = blank(pf.FasterTransformer)
    model.register_buffer("steps", paddle.to_tensor([0]))
    model.set_state_dict({**STATE, "steps": np.array([2**40 + 1])})
    assert model.steps.item() == 2**40 + 1


def test_load_dict_in_a_static_program():
    with static_mode():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            model = blank(pf.TransformerGenerator)
            ids = model(paddle.static.data("src_word", [None, None], "int64"))
        executor = paddle.static.Executor()
        executor.run(startup)
        model.load_dict(STATE)
        (found,) = executor.run(main, {"src_word": tiny.SOURCES}, [ids])
    assert hypotheses(found) == tiny.HYPOTHESES


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_export_script(version, tmp_path):
    model = blank(pf.InferTransformerModel, beam_search_version=version)
    model.load_dict(as_the_scripts_leave_it())
    model.eval()
    model = paddle.jit.to_static(model, input_spec=[InputSpec([None, None], "int64")])
    paddle.jit.save(model, str(tmp_path / "transformer"))
    (ids,) = predictor_of(tmp_path / "transformer", True)(paddle.to_tensor(tiny.SOURCES))
    best = [row[0] for row in hypotheses(ids[:, int(version == "v2") :].transpose(1, 0, 2))]
    assert best == [row[0] for row in tiny.CASES["beam"][f"{version}_beam4"]["hypotheses"]]


def test_beam_search_v2_gives_paddlenlps_scores():
    model, case = blank(pf.InferTransformerModel), tiny.CASES["beam"]["v2_beam4"]
    model.load(tiny.CHECKPOINT)
    ids, scores = model.beam_search_v2(paddle.to_tensor(tiny.SOURCES), max_len=24)
    assert (ids[:, :, 0] == 0).all()
    best = [tiny.until_eos(row[0, 1:]) for row in ids.numpy()]
    assert best == [row[0] for row in case["hypotheses"]]
    np.testing.assert_allclose(scores.numpy()[:, 0], np.array(case["scores"])[:, 0], atol=1e-3)


def sliced(path):
    """As paddle.save stores a large array under protocol 2."""
    name, state = "transformer.decoder.layers.0.linear1.weight", dict(STATE)
    whole, parts = state.pop(name), [f"{name}@@.{i}" for i in range(2)]
    state.update(zip(parts, np.split(whole.ravel(), 2), strict=True))
    state["UnpackBigParamInfor@@"] = {name: {"OriginShape": whole.shape, "slices": parts}}
    path.write_bytes(pickle.dumps(state, 2))


def as_safetensors(path):
    if "safetensors" not in inspect.getsource(paddle.save):
        pytest.skip("this Paddle cannot save safetensors")
    paddle.save(paddle.load(str(tiny.CHECKPOINT)), str(path), safetensors=True)


@pytest.mark.parametrize(
    "write", [sliced, as_safetensors, lambda path: path.write_bytes(pickle.dumps(STATE, 5))]
)
def test_every_file_that_paddle_loads(write, tmp_path):
    write(path := tmp_path / "model.pdparams")
    options = {"safetensors": True} if write is as_safetensors else {"return_numpy": True}
    expected, found = paddle.load(str(path), **options), read_pdparams(path)
    assert sorted(found) == sorted(expected) == sorted(STATE)
    for name, value in found.items():
        np.testing.assert_array_equal(value, np.array(expected[name]))


def test_learned_positions_of_another_length_are_not_replaced():
    learned = np.random.default_rng(0).normal(size=(70, 64)).astype(np.float32)
    state = {**STATE, **{f"{s}_pos_embedding.pos_encoder.weight": learned for s in ("src", "trg")}}
    with pytest.raises(ValueError, match="a position table of its own, with 70 rows"):
        blank(pf.FasterDecoder).load(state_dict=state)
