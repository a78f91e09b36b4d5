"""The trained toy model in each of PaddleNLP's classes, and plain Paddle as their reference."""

import functools

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_fast as pf
from tests.support import tiny

STATE = paddle.load(str(tiny.CHECKPOINT), return_numpy=True)


def blank(kind, **options):
    """Returns a model of the toy model's sizes, with the weights of its constructor."""
    return kind(**{**tiny.ARGUMENTS, "max_out_len": 24, **options})


def trained(kind, **options):
    model = blank(kind, **options)
    model.load(tiny.CHECKPOINT)
    return model


faster_decoder = functools.partial(trained, pf.FasterDecoder)
faster_transformer = functools.partial(trained, pf.FasterTransformer)
generator = functools.partial(trained, pf.TransformerGenerator)


class OwnEncoder(nn.Layer):
    """A user's model: Paddle's encoder, then InferTransformerDecoding."""

    def __init__(self, **options):
        super().__init__()
        self.parts = parts = faster_transformer()
        words = parts.trg_word_embedding.word_embedding
        self.linear = nn.Linear(64, 60)
        self.linear.weight.set_value(words.weight.numpy().T.copy())
        layers = parts.transformer.decoder, words, parts.trg_pos_embedding.pos_encoder, self.linear
        self.decoding = pf.InferTransformerDecoding(
            *layers, 2, 4, 64, **{"max_out_len": 24, **options}
        )
        self.eval()

    def forward(self, src_word, trg_word=None):
        kept = src_word != 0
        positions = paddle.cumsum(paddle.ones_like(src_word), 1) - 1
        x = self.parts.src_word_embedding(src_word) + self.parts.src_pos_embedding(positions)
        memory = self.parts.transformer.encoder(x, kept.unsqueeze([1, 2]))
        return self.decoding(memory, kept.astype("int32").sum(1), trg_word)


def hypotheses(ids):
    """Returns [row][hypothesis] lists from ids of the shape [T, B, K]."""
    return [[tiny.until_eos(made) for made in row] for row in np.transpose(ids, (1, 2, 0))]


def decode(model, sources=tiny.SOURCES):
    ids, scores = model(paddle.to_tensor(sources))
    return [[tiny.until_eos(made) for made in row] for row in ids.numpy()], scores.numpy()


def plain_greedy(model, source, limit):
    """Decodes greedily with the model's parameters, in Paddle's layers and without a cache."""
    model.eval()

    def embed(side, ids):
        words = getattr(model, f"{side}_word_embedding")(paddle.to_tensor([ids]))
        return words + getattr(model, f"{side}_pos_embedding")(paddle.arange(len(ids)))

    memory, made, total = model.transformer.encoder(embed("src", source)), [], 0
    table = model.trg_word_embedding.word_embedding.weight
    while len(made) < limit and made[-1:] != [tiny.EOS]:
        causal = paddle.to_tensor(np.tri(len(made) + 1, dtype=bool))
        hidden = model.transformer.decoder(embed("trg", [0, *made]), memory, causal)[0, -1:]
        logits = model.linear(hidden) if "linear.weight" in model.state_dict() else hidden @ table.T
        scores = nn.functional.log_softmax(logits).numpy()[0]
        made, total = [*made, int(scores.argmax())], total + scores.max()
    return made, total


def assert_equals_plain_paddle(model):
    found, scores = decode(model, tiny.SOURCES[:3])
    for (made,), (score,), source in zip(found, scores, tiny.ROWS, strict=False):
        expected, total = plain_greedy(model, source, model.max_out_len)
        assert made == expected
        assert score == pytest.approx(total, abs=1e-3)
