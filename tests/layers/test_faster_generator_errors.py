"""FasterGenerator refuses, by name, the parts and inputs that it would get wrong."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import stacks
from tests.support.own_models import WIDTH, OwnModel, Scaled, Shifted, best, memory_of

MEMORY = memory_of([4, 4])


def embedding(forward, rows=13):
    """An embedding whose `forward` is given its plain lookup and the ids."""
    method = lambda self, ids: forward(super(kind, self).forward, ids)  # noqa: E731
    kind = type("Own", (nn.Embedding,), {"forward": method})
    return kind(rows, WIDTH)


def adapted():
    layer = embedding(lambda lookup, ids: lookup(ids))
    layer.up = layer.create_parameter([2, WIDTH], is_bias=True)
    return layer


def zeros_first():
    layer = Scaled(40, WIDTH)
    layer.weight.set_value(layer.weight.numpy() * (np.arange(40) > 30)[:, None])
    return layer


def hooked(layer):
    layer.register_forward_post_hook(lambda _layer, _inputs, output: -output)
    return layer


def patched(layer):
    layer.forward = lambda ids: -ids
    return layer


class Capped(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def one_odd_id(lookup, ids):
    return lookup(ids) * (ids != 2500).astype("float32").unsqueeze(-1)


def by_place(lookup, ids):
    return lookup(paddle.arange(ids.shape[1]).expand(ids.shape))


REFUSED = [
    ("word_embedding", lambda: Scaled(13, WIDTH), "word_embedding is a Scaled.*embedding_scale, 1"),
    ("word_embedding", lambda: Shifted(13, WIDTH), "word_embedding is a Shifted"),
    ("word_embedding", lambda: embedding(lambda f, i: f(i).tanh()), "word_embedding is a Own"),
    ("word_embedding", lambda: embedding(one_odd_id, 3000), "word_embedding is a Own"),
    ("word_embedding", lambda: embedding(lambda f, i: (f(i), i)), "word_embedding is a Own"),
    ("word_embedding", adapted, "word_embedding .* a parameter 'up'"),
    (
        "word_embedding",
        lambda: hooked(nn.Embedding(13, WIDTH)),
        "word_embedding has a forward hook",
    ),
    ("word_embedding", lambda: patched(Scaled(13, WIDTH)), "word_embedding .* own forward"),
    ("word_embedding", lambda: nn.Embedding(12, WIDTH), "head has 13 tokens.* the 12 of word_emb"),
    ("word_embedding", lambda: nn.Embedding(13, 8), "word_embedding is 8 wide.* 24"),
    ("word_embedding", lambda: None, "word_embedding is a NoneType"),
    ("positions", lambda: Shifted(14, WIDTH), "positions is a Shifted.*position_offset, 0"),
    ("positions", lambda: embedding(by_place), "positions is a Own"),
    ("positions", lambda: embedding(lambda f, i: f(i.batch)), "positions .* fails on a tensor"),
    ("positions", lambda: paddle.zeros([2, 6, WIDTH]), r"positions has the shape \[2, 6, 24\]"),
    ("positions", lambda: paddle.zeros([6, WIDTH], "int32"), "positions is .*int32"),
    ("positions", lambda: np.zeros((6, WIDTH)), "positions is a ndarray"),
    ("position_offset", lambda: 12, "position_offset is 12.* the 12 rows of positions"),
    ("head", lambda: Capped(WIDTH, 13), "head is a Capped with its own forward"),
    ("head", lambda: embedding(lambda f, i: f(i)), "head is a Own with its own forward"),
    ("word_embedding", zeros_first, "word_embedding is a Scaled"),
    ("head", lambda: 2 * nn.Embedding(13, WIDTH).weight, "head is computed from a trainable"),
    ("head", lambda: nn.Linear(8, 13), "head takes 8 features"),
    ("head", lambda: paddle.zeros([WIDTH, 13]), "head is 13 wide"),
    ("embedding_norm", lambda: nn.BatchNorm1D(WIDTH), "embedding_norm is a BatchNorm1D"),
    ("embedding_norm", lambda: nn.LayerNorm(8), "embedding_norm is 8 wide"),
    ("decoder", lambda: hooked(stacks.decoder()), "decoder has a forward hook"),
    ("decoder", lambda: [*stacks.decoder().layers, nn.ReLU()], "decoder.2 is a ReLU"),
    ("decoder", lambda: [nn.LayerNorm(WIDTH)], "decoder has no layer"),
    ("decoder", nn.ReLU, "decoder is a ReLU"),
    ("start_id", lambda: 13, "start_id is 13; it must be from 0 to 12"),
    ("end_id", lambda: -1, "end_id is -1"),
    ("precision", lambda: None, "precision is None"),
    ("bos_id", lambda: 0, "its name is 'start_id'"),
    ("beam_size", lambda: 4, "use num_beams"),
    ("seed", lambda: 4, "seed belongs to one call"),
    ("max_new_tokens", lambda: 13, "13 tokens; the model has positions for 12"),
]


@pytest.mark.parametrize(("name", "make", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_refused_when_it_is_made(name, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        OwnModel().generator(**{name: make()})


def test_an_embedding_that_changes_later():
    model = OwnModel(scale=3.0)
    search = model.generator()
    model.words.scale = 2.0
    with pytest.raises(TypeError, match=r"word_embedding is a Scaled.*embedding_scale, 3"):
        search.generate(MEMORY)
    model.words.scale = 3.0
    assert best(search.generate(MEMORY, max_new_tokens=4)) == model.expected(MEMORY, [4, 4], 4)[0]


def test_an_offset_that_zeros_hide_until_training():
    model = OwnModel(positions="shifted")
    trained = model.positions.weight.numpy()
    model.positions.weight.set_value(0 * trained)
    search = model.generator(position_offset=0)
    model.positions.weight.set_value(trained)
    with pytest.raises(TypeError, match=r"positions is a Shifted.*position_offset, 0"):
        search.generate(MEMORY)


def test_paddlenlps_class_needs_attention_to_the_encoder():
    model = OwnModel()
    parts = stacks.encoder(), model.words, model.positions, model.head
    with pytest.raises(TypeError, match="decoder has no attention to the encoder"):
        pf.InferTransformerDecoding(*parts, 2, 3, WIDTH)


def test_bad_calls_leave_it_working():
    model = OwnModel()
    search = model.generator()
    for inputs, options, message in [
        ([MEMORY[0]], {}, r"memory is float32 \[4, 24\]"),
        ([MEMORY[:, :, :8]], {}, r"memory has the shape \[2, 4, 8\].* 24"),
        ([MEMORY[:, :0]], {}, "a length of at least 1"),
        ([MEMORY, [4, 5]], {}, r"memory_lengths\[1\] is 5; it must be from 1 to 4"),
        ([MEMORY, [0, 4]], {}, r"memory_lengths\[0\] is 0"),
        ([MEMORY, np.ones((2, 4), bool)], {}, r"memory_lengths is bool \[2, 4\]"),
        ([MEMORY], {"attention_mask": [4, 4]}, "takes memory.* and memory_lengths"),
        ([MEMORY], {"stop_strings": "."}, "tokenizer"),
        ([MEMORY], {"max_new_tokens": 13}, "positions for 12"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            search.generate(*inputs, **options)
    for name in ("end_id", "beam_size"):
        with pytest.raises(AttributeError, match=f"{name} cannot be set"):
            setattr(search, name, 3)
    assert search.generate(np.zeros((0, 4, WIDTH), np.float32)).sequences == []
    assert best(search.generate(MEMORY, max_new_tokens=4)) == model.expected(MEMORY, [4, 4], 4)[0]
