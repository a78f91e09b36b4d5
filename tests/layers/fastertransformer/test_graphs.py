"""FasterTransformer's layers under to_static, jit.save and Paddle Inference."""

import numpy as np
import paddle
import pytest
from paddle import nn

from tests.support.ft_inputs import EVERYTHING, EXPERTS, SOURCES, tokens, word_list
from tests.support.ft_reference import T5
from tests.support.graphs import IDS, assert_every_form_equals, input_spec, saved_forms
from tests.support.stacks import assert_close, normal

LENGTHS = ([None], "int32")
HIDDEN = ([None, None, 20], "float32")


def lengths(rng, batch, length):
    return paddle.to_tensor(rng.integers(length, size=batch) + 1, "int32")


def ids_and_lengths(rng, *shape):
    return paddle.to_tensor(rng.integers(2, 37, shape)), lengths(rng, *shape)


class Search(nn.Layer):
    """A graph's search arguments are constants."""

    def __init__(self, model, *arguments, **keywords):
        super().__init__()
        self.model, self.arguments, self.keywords = model, arguments, keywords

    def forward(self, input_ids, seq_len):
        given = {"input_ids": input_ids, "seq_len": seq_len}
        return self.model(given, None, *self.arguments, **self.keywords)


class Decode(nn.Layer):
    def __init__(self, decoding):
        super().__init__()
        self.decoding = decoding

    def forward(self, memory, seq_len):
        return self.decoding(
            3, 9, 0, 0, 0, 1, 1, 1.3, None, 2, 0, memory, seq_len, True, True, True
        )


def test_encoder(tmp_path):
    assert_every_form_equals(T5(adapter=5).encoder(), [IDS, LENGTHS], ids_and_lengths, tmp_path)


def test_decoding(tmp_path):
    def inputs(rng, *shape):
        return normal(rng, *shape, 20), lengths(rng, *shape)

    layer = Decode(T5(**EXPERTS, with_bias=True).decoding())
    assert_every_form_equals(layer, [HIDDEN, LENGTHS], inputs, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        ((4, 9, 0, 0), {**EVERYTHING, "bad_words_list": word_list([[3], [4, 5]])[0]}),
        ((1, 9, 5, 0.9), {"random_seed": 2**63 + 2**40 + 5}),
    ],
    ids=["beams", "seeded"],
)
def test_whole(arguments, keywords, tmp_path):
    reference = T5(dtype=np.float16, width=64, head_size=32, inner=64, vocabulary=64)
    layer = Search(reference.whole(), *arguments, **keywords)
    assert_every_form_equals(layer, [IDS, LENGTHS], ids_and_lengths, tmp_path)
    once = sum(entry.nbytes for side in reference.widths for entry in reference.weight_list(side))
    assert (tmp_path / "model.pdiparams").stat().st_size < 1.1 * once


def test_graph_follows_weights_loaded_after_tracing(tmp_path):
    given = {key: paddle.to_tensor(value) for key, value in vars(tokens(SOURCES)).items()}
    model, other = T5().whole(), T5(seed=1).whole()
    expected = other(given, None, 2, 9, 0, 0)
    paddle.jit.to_static(model, full_graph=True)
    assert not np.array_equal(model(given, None, 2, 9, 0, 0)[0], expected[0])
    model.set_state_dict(other.state_dict())
    assert_close(model(given, None, 2, 9, 0, 0), expected, 0)

    sampling = Search(T5().whole(), 1, 9, 0, 1.0, random_seed=None)
    inputs = ids_and_lengths(np.random.default_rng(0), 8, 3)
    for form in saved_forms(sampling, [IDS, LENGTHS], tmp_path):
        assert not np.array_equal(form(*inputs)[0], form(*inputs)[0])


def test_graphs_run_in_training_mode():
    reference, (ids, own) = T5(), ids_and_lengths(np.random.default_rng(0), 3, 5)

    def run(convert):
        return convert(Decode(reference.decoding()))(convert(reference.encoder())(ids, own), own)

    assert_close(run(lambda layer: paddle.jit.to_static(layer, full_graph=True)), run(lambda x: x))


def test_to_static_with_its_defaults():
    inputs = ids_and_lengths(np.random.default_rng(0), 3, 5)
    eager, translated = (Search(T5().whole(), 2, 9, 0, 0) for _ in range(2))
    assert_close(paddle.jit.to_static(translated)(*inputs), eager(*inputs), 0)


def test_an_option_cannot_be_an_input_of_the_graph():
    class Limited(Search):
        def forward(self, input_ids, seq_len):
            return self.model({"input_ids": input_ids, "seq_len": seq_len}, None, 1, seq_len, 0, 0)

    layer = paddle.jit.to_static(Limited(T5().whole()), input_spec([IDS, LENGTHS]), full_graph=True)
    with pytest.raises(TypeError, match="max_seq_len is a tensor of the static graph"):
        layer(*ids_and_lengths(np.random.default_rng(0), 3, 5))
