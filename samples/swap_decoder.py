"""Times a model of your own three ways: your loop, your loop on the swap, and the fused search."""

import argparse
import os
import time
from collections.abc import Callable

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
    def encode(self, source: paddle.Tensor) -> paddle.Tensor:
        return self.encoder(self.words(source) + self.positions.weight[: source.shape[1]])

    @paddle.no_grad()
    def greedy(self, memory: paddle.Tensor, steps: int) -> list[int]:
        cache = self.decoder.gen_cache(memory)
        tokens = [paddle.zeros([1, 1], "int64")]
        for step in range(steps):
            x = self.words(tokens[-1]) + self.positions.weight[step]
            hidden, cache = self.decoder(x, memory, cache=cache)
            tokens.append(self.head(hidden).argmax(-1))
        return paddle.concat(tokens[1:]).numpy().ravel().tolist()


def timed(decode: Callable[[int], list[int]], steps: int) -> tuple[list[int], float]:
    decode(2)  # The first call of each kind is slower.
    started = time.perf_counter()
    return decode(steps), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--precision", help="float16, bfloat16 or int8; by default no bit is lost")
    arguments = parser.parse_args()
    # Random weights repeat their tokens, which would let drafts flatter the fused search.
    os.environ["PADDLE_FAST_TOKENS_PER_STEP"] = "1"
    paddle.seed(0)
    model = MyModel(arguments.width)
    model.eval()
    memory = model.encode(paddle.randint(0, 1000, [1, 24]))

    expected, plain = timed(lambda steps: model.greedy(memory, steps), arguments.steps)
    print(f"plain:   {plain:.3f} s")

    def report(name: str, decode: Callable[[int], list[int]]) -> None:
        tokens, seconds = timed(decode, arguments.steps)
        print(
            f"{name:8} {seconds:.3f} s, {plain / seconds:.1f}x; same tokens: {tokens == expected}"
        )

    # The swap changes one line, and keeps your loop.
    model.decoder = pf.accelerate(model.decoder, arguments.precision)
    report("swapped:", lambda steps: model.greedy(memory, steps))

    # The fused search replaces the loop.
    search = pf.FasterGenerator(
        model.decoder,
        word_embedding=model.words,
        head=model.head,
        positions=model.positions,
        end_id=None,
        precision=arguments.precision or "auto",
    )
    report("fused:", lambda steps: search.generate(memory, max_new_tokens=steps).sequences[0][0])


if __name__ == "__main__":
    main()
