"""Models as users write them, and their searches in plain Paddle, to check FasterGenerator."""

import numpy as np
import paddle
from paddle import nn

import paddle_fast as pf
from tests.support import stacks

WIDTH, VOCABULARY, POSITIONS, START, END = 24, 13, 12, 2, 1


class Scaled(nn.Embedding):
    scale = 3.0

    def forward(self, ids):
        return nn.Embedding.forward(self, ids) * self.scale


class Shifted(nn.Embedding):
    def forward(self, ids):
        return nn.Embedding.forward(self, ids + 2)


class OwnModel(nn.Layer):
    """`positions` is "learned", "shifted", "sinusoid" or None. The weights are random."""

    def __init__(self, scale=1.0, positions="learned", tied=False, pre=True, norm=False, seed=0):
        super().__init__()
        self.scale, self.kind = scale, positions
        self.decoder = stacks.decoder(normalize_before=pre, norm=pre, activation="gelu")
        self.words = (Scaled if scale == Scaled.scale else nn.Embedding)(VOCABULARY, WIDTH, 0)
        self.head = None if tied else nn.Linear(WIDTH, VOCABULARY)
        self.embedding_norm = nn.LayerNorm(WIDTH, 1e-3) if norm else None
        if positions == "learned":
            self.positions = nn.Embedding(POSITIONS, WIDTH)
        elif positions == "shifted":
            self.positions = Shifted(POSITIONS + 2, WIDTH, padding_idx=3)
        elif positions == "sinusoid":
            angles = np.arange(POSITIONS)[:, None] * 0.01 ** (np.arange(WIDTH) // 2 * 2 / WIDTH)
            table = np.where(np.arange(WIDTH) % 2, np.cos(angles), np.sin(angles))
            self.register_buffer("positions", paddle.to_tensor(table[None], "float32"), False)
        stacks.randomise(self, seed)

    def generator(self, **changes):
        arguments = {
            "decoder": self.decoder,
            "word_embedding": self.words,
            "head": self.words if self.head is None else self.head,
            "positions": self.positions if self.kind else None,
            "start_id": START,
            "end_id": END,
            "embedding_scale": self.scale,
            "position_offset": 2 * (self.kind == "shifted"),
            "embedding_norm": self.embedding_norm,
        }
        return pf.FasterGenerator(**arguments | changes)

    def embed(self, ids):
        ids = paddle.to_tensor(ids)
        x = self.words(ids) * (1.0 if isinstance(self.words, Scaled) else self.scale)
        if self.kind == "sinusoid":
            x += self.positions[:, : ids.shape[1]]
        elif self.kind:
            x += self.positions(paddle.arange(ids.shape[1]))
        return x if self.embedding_norm is None else self.embedding_norm(x)

    def project(self, hidden):
        return hidden @ self.words.weight.T if self.head is None else self.head(hidden)

    def forward(self, memory, ids):
        """The logits after each of the `ids` [B, T]."""
        return self.project(self.decoder(self.embed(ids), memory, stacks.causal(len(ids[0]))))

    @paddle.no_grad()
    def following(self, memory, made):
        """The log-probabilities of the token after each list in `made`, for one memory [S, D]."""
        tiled = paddle.to_tensor(np.stack([memory] * len(made)))
        logits = self(tiled, [[START, *ids] for ids in made])[:, -1]
        return nn.functional.log_softmax(logits).numpy().astype(np.float64)

    def greedy(self, memory, limit):
        made, total = [], 0.0
        while len(made) < limit and made[-1:] != [END]:
            (scores,) = self.following(memory, [made])
            made, total = [*made, int(scores.argmax())], total + scores.max()
        return made, total

    def beam(self, memory, limit, beams):
        """Ranks by the mean log-probability, and stops once `beams` hypotheses have ended."""
        live, ended = [(0.0, [])], []
        for length in range(1, limit + 1):
            scores = self.following(memory, [ids for _, ids in live])
            longer = [
                (total + score, [*ids, token])
                for (total, ids), row in zip(live, scores, strict=True)
                for token, score in enumerate(row)
            ]
            longer.sort(reverse=True)
            best = longer[:beams]
            ended += [(s / length, ids) for s, ids in best if ids[-1] == END or length == limit]
            live = [each for each in longer if each[1][-1] != END][:beams]
            if len(ended) >= beams:
                break
        score, ids = max(ended)
        return ids, score

    def expected(self, memory, lengths, limit, beams=1):
        """Each row's best ids, and their scores."""
        rows = [row[:length] for row, length in zip(memory.numpy(), lengths, strict=True)]
        found = [self.beam(r, limit, beams) if beams > 1 else self.greedy(r, limit) for r in rows]
        return [ids for ids, _ in found], [score for _, score in found]


def memory_of(lengths):
    """The padding is NaN, so that a search which reads it fails."""
    values = 2 * np.random.default_rng(1).normal(size=(len(lengths), max(lengths), WIDTH))
    values[np.arange(max(lengths)) >= np.array(lengths)[:, None]] = np.nan
    return paddle.to_tensor(values, "float32")


def best(generation):
    return [row[0] for row in generation.sequences]
