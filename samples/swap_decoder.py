"""Swaps the decoder in a model of your own, keeps your own loop, and prints the speed-up."""

import argparse
import time

import paddle
from paddle import nn

import paddle_fast as pf


class MyModel(nn.Layer):
    def __init__(self, width: int, vocabulary: int = 1000) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(1024, width)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 8, 4 * width), 2)
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(width, 8, 4 * width), 6)
        self.head = nn.Linear(width, vocabulary)

    @paddle.no_grad()
    def greedy(self, source: paddle.Tensor, steps: int) -> paddle.Tensor:
        memory = self.encoder(self.words(source) + self.positions.weight[: source.shape[1]])
        cache = self.decoder.gen_cache(memory)
        tokens = [paddle.zeros([source.shape[0], 1], "int64")]
        for step in range(steps):
            x = self.words(tokens[-1]) + self.positions.weight[step]
            hidden, cache = self.decoder(x, memory, cache=cache)
            tokens.append(self.head(hidden).argmax(-1))
        return paddle.concat(tokens[1:], axis=1)


def timed(model: MyModel, source: paddle.Tensor, steps: int) -> tuple[list[list[int]], float]:
    model.greedy(source, 2)  # The first call of each kind is slower.
    started = time.perf_counter()
    tokens = model.greedy(source, steps).numpy().tolist()
    return tokens, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=48)
    arguments = parser.parse_args()
    paddle.seed(0)
    model, source = MyModel(arguments.width), paddle.randint(0, 1000, [1, 24])
    model.eval()

    expected, before = timed(model, source, arguments.steps)
    model.decoder = pf.accelerate(model.decoder)  # The one line that changes.
    tokens, after = timed(model, source, arguments.steps)
    print(f"same tokens: {tokens == expected}")
    print(f"{before:.3f} s before, {after:.3f} s after: {before / after:.1f}x")


if __name__ == "__main__":
    main()
