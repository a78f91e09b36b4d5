"""Trains a small model in plain Paddle to reverse sequences, and decodes it with FasterDecoder.

The model has the state keys of PaddleNLP's TransformerModel, which is all that FasterDecoder needs.
"""

import tempfile

import numpy as np
import paddle
from paddle import nn

import paddle_fast as pf

BOS, EOS, VOCABULARY, LONGEST = 0, 1, 12, 5
WIDTH, HEADS, INNER, POSITIONS, STEPS = 32, 4, 64, 8, 400


class Reverser(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        spread = paddle.ParamAttr(initializer=nn.initializer.Normal(0, WIDTH**-0.5))
        words = nn.Embedding(VOCABULARY, WIDTH, padding_idx=BOS, weight_attr=spread)
        positions = nn.Embedding(POSITIONS, WIDTH, weight_attr=nn.initializer.Normal())
        self.src_word_embedding = self.trg_word_embedding = nn.LayerDict({"word_embedding": words})
        self.src_pos_embedding = self.trg_pos_embedding = nn.LayerDict({"pos_encoder": positions})
        self.transformer = nn.Transformer(WIDTH, HEADS, 1, 1, INNER, 0.0, normalize_before=True)

    def forward(self, source: paddle.Tensor, target: paddle.Tensor) -> paddle.Tensor:
        words = self.src_word_embedding["word_embedding"]
        positions = self.src_pos_embedding["pos_encoder"].weight
        x, y = (words(ids) * WIDTH**0.5 + positions[: ids.shape[1]] for ids in (source, target))
        keep = (source != BOS).unsqueeze([1, 2])
        causal = paddle.to_tensor(np.tri(target.shape[1], dtype=bool))
        hidden = self.transformer(x, y, keep, causal, keep)
        return paddle.matmul(hidden, words.weight, transpose_y=True)


def examples(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Sources and targets: tokens, EOS, then padding. A target starts with BOS."""
    sources, targets = (np.full((count, LONGEST + extra), BOS) for extra in (1, 2))
    for source, target in zip(sources, targets, strict=True):
        tokens = rng.integers(2, VOCABULARY, rng.integers(1, LONGEST + 1))
        source[: len(tokens) + 1] = [*tokens, EOS]
        target[1 : len(tokens) + 2] = [*tokens[::-1], EOS]
    return sources, targets


def train(rng: np.random.Generator) -> Reverser:
    model = Reverser()
    rate = paddle.optimizer.lr.CosineAnnealingDecay(0.01, STEPS)
    optimiser = paddle.optimizer.Adam(rate, parameters=model.parameters())
    for _ in range(STEPS):
        source, target = map(paddle.to_tensor, examples(rng, 64))
        logits = model(source, target[:, :-1])
        nn.functional.cross_entropy(logits, target[:, 1:], ignore_index=BOS).backward()
        optimiser.step()
        optimiser.clear_grad()
        rate.step()
    return model


def main() -> None:
    paddle.seed(0)
    rng = np.random.default_rng(0)
    decoder = pf.FasterDecoder(
        src_vocab_size=VOCABULARY,
        trg_vocab_size=VOCABULARY,
        max_length=POSITIONS,
        num_encoder_layers=1,
        num_decoder_layers=1,
        n_head=HEADS,
        d_model=WIDTH,
        d_inner_hid=INNER,
        dropout=0.0,
        weight_sharing=True,
        max_out_len=LONGEST + 1,
    )
    with tempfile.TemporaryDirectory() as folder:
        paddle.save(train(rng).state_dict(), f"{folder}/transformer.pdparams")
        decoder.load(f"{folder}/transformer.pdparams")

    sources, targets = examples(rng, 100)
    ids, _ = decoder(paddle.to_tensor(sources))
    made = ids.numpy()[:, 0]
    expected = np.where(targets == BOS, EOS, targets)[:, 1 : 1 + made.shape[1]]
    print(f"{sources[0].tolist()} -> {made[0].tolist()}")
    print(f"{(made == expected).all(axis=1).sum()} of 100 new sequences reversed")


if __name__ == "__main__":
    main()
