"""Plain double-precision versions of the arithmetic and of PaddleNLP's search rules."""

import math

import numpy as np

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def norm(x, kind, epsilon, gain=1.0, bias=0.0):
    x = np.asarray(x, np.float64)
    if kind == "layer":
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain + bias


def log_softmax(x):
    x = np.asarray(x, np.float64)
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def kept_distribution(logits, temperature, top_k, top_p):
    """Keeps the top_k likeliest tokens, and then the fewest of them that hold top_p."""
    p = np.exp(log_softmax(np.asarray(logits, np.float64) / temperature))
    falling = np.sort(p)[::-1][: top_k or None]
    last = min(np.searchsorted(np.cumsum(falling), top_p * falling.sum()), len(falling) - 1)
    p[p < falling[last]] = 0
    return p / p.sum()


def chi_square_is_plausible(counts, probabilities):
    """Wrongly gives False for about one sample in a million. Rare outcomes are pooled."""
    counts, expected = np.asarray(counts), np.sum(counts) * np.asarray(probabilities)
    if counts[expected == 0].any():
        return False
    rare = expected < 10
    counts = np.append(counts[~rare], counts[rare].sum())
    expected = np.append(expected[~rare], expected[rare].sum())
    statistic = np.sum((counts - expected) ** 2 / np.maximum(expected, 1))
    freedom = len(counts) - 1
    # Wilson and Hilferty's approximation of the quantile.
    return statistic < freedom * (1 - 2 / (9 * freedom) + 4.75 * math.sqrt(2 / (9 * freedom))) ** 3


class Transformer:
    """PaddleNLP's pre-norm TransformerModel with shared weights, uncached, one sentence a call."""

    def __init__(self, state, heads):
        self.state = {name: np.asarray(value, np.float64) for name, value in state.items()}
        self.heads = heads
        self.table = self.state["trg_word_embedding.word_embedding.weight"]

    def _linear(self, x, name):
        return x @ self.state[f"{name}.weight"] + self.state[f"{name}.bias"]

    def _norm(self, x, name):
        return norm(x, "layer", 1e-5, self.state[f"{name}.weight"], self.state[f"{name}.bias"])

    def _attention(self, x, source, name, causal=False):
        q, k, v = (
            self._linear(rows, f"{name}.{part}_proj").reshape(len(rows), self.heads, -1)
            for rows, part in [(x, "q"), (source, "k"), (source, "v")]
        )
        scores = np.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1])
        if causal:
            scores = np.where(np.tri(len(x), dtype=bool), scores, -np.inf)
        mixed = np.einsum("hqk,khd->qhd", np.exp(log_softmax(scores)), v)
        return self._linear(mixed.reshape(x.shape), f"{name}.out_proj")

    def stack(self, x, memory=None):
        """Runs the encoder or, if the encoder's output is given as `memory`, the decoder."""
        side = "transformer.encoder" if memory is None else "transformer.decoder"
        i = 0
        while f"{side}.layers.{i}.norm1.weight" in self.state:
            at, i = f"{side}.layers.{i}", i + 1
            normed = self._norm(x, f"{at}.norm1")
            x = x + self._attention(normed, normed, f"{at}.self_attn", causal=memory is not None)
            if memory is not None:
                x = x + self._attention(self._norm(x, f"{at}.norm2"), memory, f"{at}.cross_attn")
            normed = self._norm(x, f"{at}.norm{2 if memory is None else 3}")
            inner = np.maximum(self._linear(normed, f"{at}.linear1"), 0)
            x = x + self._linear(inner, f"{at}.linear2")
        return self._norm(x, f"{side}.norm")

    def _embed(self, ids):
        words = self.table[ids] * (np.array(ids) != 0)[:, None] * math.sqrt(self.table.shape[1])
        return words + self.state["trg_pos_embedding.pos_encoder.weight"][: len(ids)]

    def encode(self, source):
        return self.stack(self._embed(list(source)))

    def log_probabilities(self, memory, made):
        """Returns [len(made) + 1, vocabulary]: a row before each token, and one after the last."""
        return log_softmax(self.stack(self._embed([0, *made]), memory) @ self.table.T)

    def score(self, memory, made):
        return self.log_probabilities(memory, made[:-1])[np.arange(len(made)), made].sum()


def random_state(seed, vocabulary, width, inner, layers=1, positions=40):
    """Weights for `Transformer`, with gains and biases that are not neutral."""
    rng = np.random.default_rng(seed)
    state = {}

    def add(name, shape, centre=0.0):
        spread = shape[0] ** -0.5 if len(shape) == 2 else 0.2
        state[f"{name}.weight"] = centre + spread * rng.normal(size=shape)
        state[f"{name}.bias"] = 0.2 * rng.normal(size=shape[-1])

    for side, attentions in [("encoder", ["self"]), ("decoder", ["self", "cross"])]:
        add(f"transformer.{side}.norm", (width,), 1)
        for at in (f"transformer.{side}.layers.{i}" for i in range(layers)):
            for name in (f"{a}_attn.{p}_proj" for a in attentions for p in ("q", "k", "v", "out")):
                add(f"{at}.{name}", (width, width))
            for number in range(1, len(attentions) + 2):
                add(f"{at}.norm{number}", (width,), 1)
            add(f"{at}.linear1", (width, inner))
            add(f"{at}.linear2", (inner, width))
    words = rng.normal(size=(vocabulary, width)) * width**-0.5
    places = rng.normal(size=(positions, width))
    for side in ("src", "trg"):
        state[f"{side}_word_embedding.word_embedding.weight"] = words
        state[f"{side}_pos_embedding.pos_encoder.weight"] = places
    return {name: value.astype(np.float32) for name, value in state.items()}


def search_v2(model, source, beams, limit, alpha, prefix=(), steps=None, eos=1):
    """PaddleNLP's v2 for one sentence, as (tokens, score) pairs.

    With `steps`, it goes on for that many, as it does in a batch that holds a slower sentence.
    """
    memory = model.encode(source)
    live, finished = [([], 0.0)], []
    for step in range(steps or limit):
        if step < len(prefix):
            candidates = [([*made, prefix[step]], total) for made, total in live]
        else:
            candidates = [
                ([*made, token], total + score)
                for made, total in live
                for token, score in enumerate(model.log_probabilities(memory, made)[-1])
            ]
        best = sorted(candidates, key=lambda candidate: -candidate[1])[: 2 * beams]
        finished += [(m, total / ((5 + len(m)) / 6) ** alpha) for m, total in best if m[-1] == eos]
        finished = sorted(finished, key=lambda entry: -entry[1])[:beams]
        live = [candidate for candidate in best if candidate[0][-1] != eos][:beams]
        if not steps and finished and finished[-1][1] > live[0][1] / ((5 + limit) / 6) ** alpha:
            break
    return finished + live[len(finished) :]


LEVELS = np.array([-55, -41, -31, -23, -16, -10, -5, 0, 5, 10, 16, 22, 30, 39, 52, 72])


def quantised_values(tensor, inputs, outputs):
    """The matrix that an 8-bit or 4-bit tensor stands for (docs/weights.md)."""
    row, column = np.indices((inputs, outputs))
    panel, group, r, c = column // 64, row // 64, row % 64, column % 64
    if tensor.shape[2] == 4224:
        values = tensor.view(np.int8)[panel, group, r // 2 * 128 + c * 2 + r % 2]
    else:
        byte = tensor[panel, group, r // 8 * 256 + c * 4 + r % 4]
        values = LEVELS[np.where(r % 8 < 4, byte % 16, byte // 16)]
    scales = tensor.view(np.uint16)[panel, group, c - 64].astype(np.uint32) << 16
    return values * scales.view(np.float32).astype(np.float64)
