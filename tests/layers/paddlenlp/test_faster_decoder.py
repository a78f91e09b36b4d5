import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import tiny
from tests.support.paddlenlp_models import assert_equals_plain_paddle, decode, faster_decoder


def test_greedy_layout():
    ids, scores = faster_decoder()(paddle.to_tensor(tiny.SOURCES))
    case = tiny.CASES["beam"]["v1_beam1"]
    assert (ids.dtype, scores.dtype) == (paddle.int64, paddle.float32)
    np.testing.assert_array_equal(ids.numpy(), np.transpose(case["ids"], (0, 2, 1)))
    np.testing.assert_allclose(scores.numpy(), case["scores"], atol=1e-3)


@pytest.mark.parametrize("name", [name for name in tiny.CASES["beam"] if "forced" not in name])
def test_beam_search_equals_paddlenlp(name):
    case = tiny.CASES["beam"][name]
    v1 = name.startswith("v1")
    # PaddleNLP's v1 makes one token more than its limit; v2's lower beams depend on its batch.
    options = {**case["kwargs"], "max_out_len": case["kwargs"]["max_out_len"] + v1}
    compared = slice(None if v1 else 1)
    found, scores = decode(faster_decoder(**options))
    assert [row[compared] for row in found] == [row[compared] for row in case["hypotheses"]]
    expected = np.array(case["scores"])[:, compared]
    np.testing.assert_allclose(scores[:, compared], expected, atol=1e-3)


def test_float16_weights_leave_the_parameters_alone():
    model = faster_decoder(use_fp16_decoder=True)
    _, scores = decode(model)
    expected = tiny.CASES["greedy"]["sum_log_prob"]
    np.testing.assert_allclose(scores[:, 0], expected, atol=0.02)
    assert np.abs(scores[:, 0] - expected).max() > 1e-4
    stored = paddle.load(str(tiny.CHECKPOINT), return_numpy=True)
    assert list(model.state_dict()) == list(stored)
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), stored[name])


@pytest.mark.parametrize("shared", [True, False])
def test_weights_from_the_constructor(shared):
    paddle.seed(1)
    model = pf.FasterDecoder(
        60, 60 if shared else 37, 20, 1, 3, 5, 50, 33, 0.1, shared, max_out_len=9
    )
    assert_equals_plain_paddle(model)


def test_weights_from_a_parents_set_state_dict_and_from_an_optimiser():
    model = pf.FasterDecoder(**tiny.ARGUMENTS, max_out_len=24)
    decode(model)
    stored = paddle.load(str(tiny.CHECKPOINT))
    nn.Sequential(model).set_state_dict({f"0.{name}": value for name, value in stored.items()})
    assert [made for (made,) in decode(model)[0]] == tiny.GREEDY

    weight = model.transformer.decoder.layers[0].linear2.weight
    (weight**2).sum().backward()
    paddle.optimizer.SGD(0.3, parameters=[weight]).step()
    assert_equals_plain_paddle(model)


@pytest.mark.parametrize("options", [{"max_length": 30}, {"max_out_len": 64, "rel_len": True}])
def test_shorter_position_table_and_relative_limit_past_the_table(options):
    found, _ = decode(faster_decoder(**options))
    assert [made for (made,) in found] == tiny.GREEDY


def test_sliced_and_transposed_input():
    model, expected = faster_decoder(), tiny.GREEDY
    views = [paddle.to_tensor(tiny.SOURCES.T.copy()).T, paddle.to_tensor(tiny.SOURCES)[1::3, :]]
    for view, rows in zip(views, [expected, expected[1::3]], strict=True):
        assert [tiny.until_eos(row[0]) for row in model(view)[0].numpy()] == rows


def test_batch_of_no_rows():
    ids, scores = faster_decoder(beam_size=2)(paddle.zeros([0, 5], "int64"))
    assert (ids.shape[:2], scores.shape) == ([0, 2], [0, 2])


def test_checkpoint_that_does_not_fit_changes_nothing():
    model = pf.FasterDecoder(**{**tiny.ARGUMENTS, "d_inner_hid": 100})
    before = model.trg_word_embedding.word_embedding.weight.numpy()
    with pytest.raises(ValueError, match=r"linear1.weight has the shape \[64, 128\]; the model's"):
        model.load(tiny.CHECKPOINT)
    np.testing.assert_array_equal(model.trg_word_embedding.word_embedding.weight.numpy(), before)
    with pytest.raises(ValueError, match=r"no use for the weights transformer\.decoder\.layers\.1"):
        faster_decoder(num_decoder_layers=1)
    with pytest.raises(ValueError, match=r"lacks the weights linear\.weight"):
        faster_decoder(weight_sharing=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 0}, "beam_size is 0; it must be at least 1"),
        ({"beam_search_version": "v3"}, "'v3'; it must be one of 'v1', 'v2'"),
        ({"n_head": 5}, "n_head is 5; it must divide d_model, 64"),
        ({"eos_id": 60}, "eos_id is 60; it must be from 0 to 59"),
        ({"alpha": float("nan")}, "alpha is nan"),
        ({"max_out_len": 66}, "limit is 66 tokens; the model has positions for 65"),
    ],
)
def test_bad_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        decode(faster_decoder(**options))
