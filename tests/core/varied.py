"""A decoder-only model with every kind of sublayer, and its arithmetic in double precision."""

import numpy as np

from paddle_fast.base._dtypes import DTYPES
from paddle_fast.engine import _description as d
from tests.support import reference
from tests.support.core import models

VOCABULARY, WIDTH, HEADS, SIZE, INNER, WINDOW = 23, 20, 4, 6, 30, 5
FREQUENCIES = (100.0 ** -np.linspace(0, 1, SIZE // 2)).astype(np.float32)

_rng = np.random.default_rng(0)
STATE = {"rotary": FREQUENCIES}


def _linear(name, inputs, outputs):
    STATE[name] = (_rng.normal(size=(inputs, outputs)) / inputs**0.5).astype(np.float32)
    return d.Linear(d.matrix(name, inputs, outputs))


def _norm(name, width=WIDTH):
    STATE[name] = _rng.normal(1, 0.2, width).astype(np.float32)
    return d.Norm("rms", 1e-6, d.vector(name, width))


def _adapter(at, position):
    linears = _linear(f"{at}.in", WIDTH, 7), _linear(f"{at}.back", 7, WIDTH)
    return d.Adapter(*linears, _norm(f"{at}.inner"), position)


def _attention(at, **parts):
    widths = {"q": HEADS * SIZE, "k": 2 * SIZE, "v": 2 * SIZE}
    linears = [_linear(f"{at}.{name}", WIDTH, width) for name, width in widths.items()]
    linears.append(_linear(f"{at}.out", HEADS * SIZE, WIDTH))
    parts |= {"norm_before": _norm(f"{at}.before"), "rotary": d.vector("rotary", SIZE // 2)}
    return d.attention("self", HEADS, SIZE, 0.5, linears, cache_heads=2, **parts)


_table = _linear("table", WIDTH, VOCABULARY).weight
RECORDS = [
    d.stack(WIDTH, _norm("final")),
    d.embedding(_table, scale=3.0),
    _attention("a", window=WINDOW, soft_cap=2.0, adapter=_adapter("a", "pre")),
    d.experts(
        "gelu",
        _linear("router", WIDTH, 3),
        2,
        [_linear(f"up{e}", WIDTH, INNER) for e in range(3)],
        [_linear(f"down{e}", INNER, WIDTH) for e in range(3)],
        norm_before=_norm("experts"),
    ),
    _attention(
        "b", query_norm=_norm("q", SIZE), key_norm=_norm("k", SIZE), norm_output=_norm("b.output")
    ),
    d.feed_forward(
        "silu",
        _linear("up", WIDTH, INNER),
        _linear("down", INNER, WIDTH),
        _linear("gate", WIDTH, INNER),
        norm_before=_norm("f.before"),
        adapter=_adapter("f", "post"),
    ),
    d.head(d.Linear(_linear("head", WIDTH, VOCABULARY).weight), scale=2.0, soft_cap=6.0),
]
DENSE = [each for each in RECORDS if each[0] != "experts"]  # Such a model gets drafts.
UNWINDOWED = [(kind, {**own, "window": None} if "window" in own else own) for kind, own in RECORDS]


def model(core, cache="float32", records=RECORDS):
    description, weights = models.packed(core, records, STATE)
    return d.with_cache_precision(description, cache), weights


def new_caches(core, batch, capacity, first_input, dtype="float32"):
    """Returns a zeroed cache, and the records that describe it as input `first_input`."""
    tensor = core.put(np.zeros((2, 2, batch, 2, capacity, SIZE), DTYPES[dtype]))
    return tensor, "".join(
        f"\ncache keys={first_input} values={first_input} keys.layout=bhtd values.layout=bhtd "
        f"keys.plane={2 * layer} values.plane={2 * layer + 1}"
        for layer in range(2)
    )


def _normed(x, name):
    return reference.norm(x, "rms", 1e-6, STATE[name])


def _attend(x, at, positions, cache, window=np.inf, cap=None):
    q, k, v = (
        (_normed(x, f"{at}.before") @ STATE[f"{at}.{name}"]).reshape(len(x), -1, SIZE)
        for name in "qkv"
    )
    if at == "b":
        q, k = _normed(q, "q"), _normed(k, "k")
    turn = np.exp(1j * np.outer(positions, FREQUENCIES))[:, None]
    q, k = ((h[..., : SIZE // 2] + 1j * h[..., SIZE // 2 :]) * turn for h in (q, k))
    if cache != "float32":
        real, imaginary, v = (h.astype(DTYPES[cache]).astype(float) for h in (k.real, k.imag, v))
        k = real + 1j * imaginary
    scores = 0.5 * np.einsum("qhd,khd->hqk", q, k.repeat(2, 1).conj()).real
    scores = cap * np.tanh(scores / cap) if cap else scores
    behind = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    weights = np.exp(
        reference.log_softmax(np.where((behind >= 0) & (behind < window), scores, -np.inf))
    )
    return (
        np.einsum("hqk,khd->qhd", weights, v.repeat(2, 1)).reshape(len(x), -1) @ STATE[f"{at}.out"]
    )


def logits(tokens, positions=None, capacity=np.inf, cache="float32"):
    """[len(tokens), vocabulary], uncached."""
    positions = range(len(tokens)) if positions is None else positions
    silu, gelu = reference.ACTIVATIONS["silu"], reference.ACTIVATIONS["gelu"]
    x = 3.0 * STATE["table"].T[list(tokens)].astype(np.float64)
    y = _attend(x, "a", positions, cache, WINDOW, 2.0)
    x = x + y + silu(_normed(y, "a.inner") @ STATE["a.in"]) @ STATE["a.back"]
    u = _normed(x, "experts")
    shares = np.exp(reference.log_softmax(u @ STATE["router"]))
    shares[shares == shares.min(1, keepdims=True)] = 0
    shares[np.cumsum(shares > 0, 0) > capacity] = 0
    x = x + sum(shares[:, [e]] * (gelu(u @ STATE[f"up{e}"]) @ STATE[f"down{e}"]) for e in range(3))
    x = x + _normed(_attend(x, "b", positions, cache), "b.output")
    u = _normed(x, "f.before")
    y = (silu(u @ STATE["up"]) * (u @ STATE["gate"])) @ STATE["down"]
    x = x + y + _normed(silu(y @ STATE["f.in"]) @ STATE["f.back"], "f.inner")
    return 6.0 * np.tanh(2.0 * _normed(x, "final") @ STATE["head"] / 6.0)


PROMPTS = [[4], [9, 2, 2, 17, 5, 11, 3, 8, 20, 6, 1], [7, 13]]
FIELDS = {"rule": "v1", "fill_id": 0, "pad_id": 0, "max_new_tokens": 5}


def log_probabilities(prompt, made, cache="float32"):
    every = reference.log_softmax(logits([*prompt, *made[:-1]], cache=cache)[len(prompt) - 1 :])
    return every[np.arange(len(made)), made]


def greedy(prompt, count):
    made = []
    for _ in range(count):
        made.append(int(logits(prompt + made)[-1].argmax()))
    return made
