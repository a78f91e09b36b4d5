"""FasterTransformer's T5 in double-precision NumPy, with its `.w` lists and its folders."""

import configparser
import math
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import paddle_fast as pf
from tests.support.reference import ACTIVATIONS, log_softmax, norm

START, END = 0, 1
_ACTIVATIONS = {"re": "relu", "ge": "gelu_tanh", "si": "silu"}
_ADAPTERS = [
    f"{place}_adapter_{part}" for place in ("attention", "ffn") for part in ("wi", "wo", "g", "b")
]
_ENCODER = ["norm0", "q", "k", "v", "o", "norm2", "wi", "wi2", "wo", "final"]
_DECODER = ["norm0", "qkv", "o", "norm1", "xq", "xk", "xv", "xo", *_ENCODER[5:]]
_LISTS = {
    "encoder": [*_ENCODER, "table", "words", *(f"{k}_b" for k in _ENCODER), "gate", *_ADAPTERS],
    "decoder": [
        *(*_DECODER, "words", "head", "table"),
        *(*(f"{k}_b" for k in _DECODER), "head_b", "gate", *_ADAPTERS),
    ],
}


def bucket(r, buckets, max_distance, encoder):
    n, base = (abs(r), buckets // 2 * (r > 0)) if encoder else (max(-r, 0), 0)
    count = buckets // 2 if encoder else buckets
    half, f = count // 2, np.float32
    if n < half:
        return base + n
    beyond = np.log(f(n) / f(half)) / np.log(f(max_distance / half)) * f(count - half)
    return base + min(count - 1, half + int(beyond))


@dataclass
class T5:
    """Random weights in `self.weights[side][key]`: one array, or a list with one for each layer."""

    width: int = 20
    heads: int = 2
    head_size: int = 10
    inner: int = 36
    vocabulary: int = 37
    layers: int = 2
    encoder_layers: int = 2
    memory_width: int = 0  # The encoder's width; 0 means the same as `width`.
    buckets: int = 32
    max_distance: int = 128
    q_scaling: float = 1.0
    with_bias: bool = False
    absolute: bool = False
    activation: str = "relu"
    tied: bool = True
    experts: int = 0
    moe_k: int = 0
    moe_layers: tuple = ()
    adapter: int = 0
    adapter_position: str = "pre"
    seed: int = 0
    ranks: tuple = (1, 1)  # The tensor and pipeline ranks of the classes under test.
    dtype: type = np.float32

    def __post_init__(self):
        self._rng = np.random.default_rng(self.seed)
        self.gated = "gated" in self.activation or "glu" in self.activation.lower()
        self.widths = {"encoder": self.memory_width or self.width, "decoder": self.width}
        self.depths = {"encoder": self.encoder_layers, "decoder": self.layers}
        self.weights = {side: self._random(side) for side in self.widths}
        encoder, decoder = self.weights.values()
        if not self.memory_width:
            encoder["words"] = decoder["words"]
            if self.absolute:
                encoder["table"] = decoder["table"]
        sizes, distances = (self.buckets, self.max_distance), range(-300, 301)
        self._buckets = {
            side: np.array([bucket(r, *sizes, side == "encoder") for r in distances])
            for side in ([] if self.absolute else self.widths)
        }

    def _normal(self, *shape, spread=0.3, centre=0.0):
        return self._rng.normal(centre, spread, shape).astype(self.dtype)

    def _random(self, side):
        width, attended = self.widths[side], self.heads * self.head_size
        sizes = {key: (width, attended) for key in "qkv"} | {"o": (attended, width)}
        sizes |= {"wi": (width, self.inner), "wo": (self.inner, width)}
        if self.gated:
            sizes["wi2"] = sizes["wi"]
        if side == "decoder":
            remembered = (self.widths["encoder"], attended)
            sizes |= {"xq": sizes["q"], "xk": remembered, "xv": remembered, "xo": sizes["o"]}
        w = {}
        for i in range(self.depths[side]):
            layer = {}
            for key, (inputs, outputs) in sizes.items():
                lead = [self.experts] if i in self.moe_layers and key in ("wi", "wo") else []
                layer[key] = self._normal(*lead, inputs, outputs, spread=inputs**-0.5)
                layer[f"{key}_b"] = self._normal(*lead, outputs)
            for key in ["norm0", "norm2", *["norm1"] * (side == "decoder")]:
                layer[key], layer[f"{key}_b"] = self._normal(width, centre=1), self._normal(width)
            if not self.with_bias:
                layer = {key: value for key, value in layer.items() if not key.endswith("_b")}
            if self.moe_layers:
                layer["gate"] = self._normal(width, self.experts) if i in self.moe_layers else None
            for at in ["attention_adapter", "ffn_adapter"] if self.adapter else []:
                layer[f"{at}_wi"] = self._normal(width, self.adapter)
                layer[f"{at}_wo"] = self._normal(self.adapter, width)
                layer[f"{at}_g"] = self._normal(width, centre=1)
                layer[f"{at}_b"] = self._normal(width)
            for key, value in layer.items():
                w.setdefault(key, []).append(value)
        w["final"], w["words"] = self._normal(width, centre=1), self._normal(self.vocabulary, width)
        shape = (self.buckets, width) if self.absolute else (self.heads, self.buckets)
        w["table"] = self._normal(*shape, spread=1)
        if side == "decoder":
            w["head"] = w["words"] if self.tied else self._normal(self.vocabulary, width)
        if self.with_bias:
            w["final_b"] = self._normal(width)
            if side == "decoder":
                w["head_b"] = self._normal(self.vocabulary)
        return w

    # ---- arithmetic, for one sequence

    def _norm(self, x, w, key):
        return norm(x, "layer" if self.with_bias else "rms", 1e-6, w[key], w.get(f"{key}_b", 0))

    def _attend(self, x, source, w, prefix, bias):
        def heads(rows, key):
            projected = rows @ w[prefix + key] + w.get(f"{prefix}{key}_b", 0)
            return projected.reshape(len(rows), self.heads, -1).swapaxes(0, 1)

        q, k, v = heads(x, "q"), heads(source, "k"), heads(source, "v")
        scores = q @ k.swapaxes(1, 2) / math.sqrt(self.head_size) / self.q_scaling
        p = np.exp(log_softmax(scores + bias))
        mixed = (p @ v).swapaxes(0, 1).reshape(len(x), -1)
        return mixed @ w[f"{prefix}o"] + w.get(f"{prefix}o_b", 0), p

    def _adapt(self, y, w, at):
        if not self.adapter:
            return y

        def g(z):
            return ACTIVATIONS["silu"](z @ w[f"{at}_wi"]) @ w[f"{at}_wo"]

        def layer_norm(z):
            return norm(z, "layer", 1e-6, w[f"{at}_g"], w[f"{at}_b"])

        return y + (g(layer_norm(y)) if self.adapter_position == "pre" else layer_norm(g(y)))

    def _feed_forward(self, u, w):
        act = ACTIVATIONS[_ACTIVATIONS[self.activation.removeprefix("gated-").lower()[:2]]]
        if w.get("gate") is None:
            inner = act(u @ w["wi"] + w.get("wi_b", 0))
            if self.gated:
                inner = inner * (u @ w["wi2"] + w.get("wi2_b", 0))
            return self._adapt(inner @ w["wo"] + w.get("wo_b", 0), w, "ffn_adapter")
        p = np.exp(log_softmax(u @ w["gate"]))
        kept, y = np.argsort(-p, 1, kind="stable")[:, : self.moe_k], 0
        for e in range(self.experts):
            bi, bo = (w[key][e] if self.with_bias else 0 for key in ("wi_b", "wo_b"))
            share = p[:, e] * (kept == e).any(1)
            y = y + share[:, None] * (act(u @ w["wi"][e] + bi) @ w["wo"][e] + bo)
        return y

    def _stack(self, side, x, memory=None):
        every, x, attentions = self.weights[side], np.asarray(x, np.float64), []
        r = np.arange(len(x))[None] - np.arange(len(x))[:, None]
        bias = 0 if self.absolute else every["table"][:, self._buckets[side][r + 300]]
        if self.absolute:
            x = x + every["table"][: len(x)]
        if side == "decoder":
            bias = bias + np.where(r > 0, -np.inf, 0)
        for i in range(self.depths[side]):
            w = {key: value[i] for key, value in every.items() if isinstance(value, list)}
            u = self._norm(x, w, "norm0")
            x = x + self._adapt(self._attend(u, u, w, "", bias)[0], w, "attention_adapter")
            if side == "decoder":
                y, p = self._attend(self._norm(x, w, "norm1"), memory, w, "x", 0)
                x, attentions = x + y, [*attentions, p]
            x = x + self._feed_forward(self._norm(x, w, "norm2"), w)
        return self._norm(x, every, "final"), np.array(attentions)

    def encode(self, source):
        """Encodes one source, which is given as ids or as embeddings."""
        words = self.weights["encoder"]["words"]
        return self._stack("encoder", words[source] if np.ndim(source) == 1 else source)[0]

    def decode(self, memory, made):
        """The logits [T, V] from which each token came, and the attentions [L, H, T, S]."""
        w = self.weights["decoder"]
        hidden, attentions = self._stack("decoder", w["words"][[START, *made[:-1]]], memory)
        alpha = self.width**-0.5 if self.tied and not self.with_bias else 1
        return alpha * hidden @ w["head"].T + w.get("head_b", 0), attentions

    # ---- the forms that FasterTransformer keeps weights in

    def _stored(self, side):
        w = dict(self.weights[side])
        for end in ["", *["_b"] * self.with_bias] if side == "decoder" else []:
            parts = zip(*(w.pop(key + end) for key in "qkv"), strict=True)
            w[f"qkv{end}"] = [np.stack(three, -2) for three in parts]
        return w

    def weight_list(self, side):
        def entry(value):
            if not isinstance(value, list):
                return value.copy()
            value = [one for one in value if one is not None]
            same = len({one.shape for one in value}) == 1
            return np.stack(value) if same else np.concatenate([one.ravel() for one in value])

        w = self._stored(side)
        return [entry(w[k]) if k in w else np.zeros((1, 1), self.dtype) for k in _LISTS[side]]

    def _file(self, side, key, i, deepspeed):
        """Returns the name of a weight's file, and the axis on which the ranks split the weight."""
        if key in _ADAPTERS:
            at, _, part = key.rpartition("_")
            name = {"g": "layer_norm.weight", "b": "layer_norm.bias"}.get(part)
            name = name or f"DenseSiluDense.{part}.weight"
            return f"{side}.block.{i}.after_{at}.{name}", {"wi": 1, "wo": 0}.get(part)
        if key == "table" and not self.absolute:
            return f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", 0
        if whole := {
            "words": ("shared.weight_T", "word_embeddings.weight"),
            "head": ("lm_head.weight", "word_embeddings.weight"),
            "head_b": ("shared.bias", "shared.bias"),
            "table": ("shared.ape", "position_embeddings.weight"),
        }.get(key):
            return whole[deepspeed], None
        key, kind = key.removesuffix("_b"), "bias" if key.endswith("_b") else "weight"
        if key == "final":
            return f"{side}.final_layer{'' if deepspeed else '_'}norm.{kind}", None
        n, sparse = 1 + (side == "decoder"), "deepspeed_moe.experts.deepspeed_experts."
        mlp = f"mlp.{sparse if i in self.moe_layers else ''}"
        long = {"q": "query", "k": "key", "v": "value", "o": "dense", "qkv": "query_key_value"}
        names = {
            "norm0": ("0.layer_norm", "input_layernorm"),
            "norm1": ("1.layer_norm", "post_attention_layernorm"),
            "norm2": (f"{n}.layer_norm", f"post_{'inter_' * (n - 1)}attention_layernorm"),
            "wi": (f"{n}.DenseReluDense.wi", f"{mlp}dense_h_to_4h"),
            "wi2": (f"{n}.DenseReluDense.wi2", None),
            "wo": (f"{n}.DenseReluDense.wo", f"{mlp}dense_4h_to_h"),
            "gate": (None, "mlp.deepspeed_moe.gate.wg"),
            **{k: (f"0.SelfAttention.{k}", f"attention.{v}") for k, v in long.items()},
            **{
                f"x{k}": (f"1.EncDecAttention.{k}", f"inter_attention.{v}") for k, v in long.items()
            },
        }
        at = f"{side}.layers.{i}" if deepspeed else f"{side}.block.{i}.layer"
        if key.endswith("o"):
            axis = -2 if kind == "weight" else None
        else:
            axis = None if key.startswith(("norm", "gate")) else -1
        return f"{at}.{names[key][deepspeed]}.{kind}", axis

    def write_folder(self, folder, ranks=1, deepspeed=False):
        folder.mkdir(exist_ok=True)
        ini = configparser.ConfigParser()
        for side in self.widths:
            for key, value in self._stored(side).items():
                for i, array in enumerate(value if isinstance(value, list) else [value]):
                    if array is None:
                        continue
                    name, axis = self._file(side, key, i, deepspeed)
                    if axis is None:
                        array.tofile(folder / f"{name}.bin")
                        continue
                    for rank, part in enumerate(np.split(array, ranks, axis)):
                        part.tofile(folder / f"{name}.{rank}.bin")
            ini[side] = {
                **vars(self.config(side)),
                "d_kv": self.head_size,
                "d_ff": self.inner,
                "num_heads": self.heads,
                "num_experts": self.experts,
                "relative_attention_num_buckets_or_max_pos_seq_len": self.buckets,
                "relative_attention_max_distance": self.max_distance,
                "weight_data_type": f"fp{8 * np.dtype(self.dtype).itemsize}",
                "adapter_norm_position": self.adapter_position,
                **({} if self.activation == "gelu" else {"feed_forward_proj": self.activation}),
            }
        ini["decoder"].update(decoder_start_token_id=str(START), eos_token_id=str(END))
        ini["decoder"]["tie_word_embeddings"] = str(self.tied)
        ini["structure"] = {
            "t5_with_bias": int(self.with_bias),
            "use_gated_activation": str(self.gated).lower(),
            "position_embedding_type": "absolute" if self.absolute else "relative",
            "t5_with_moe": int(bool(self.moe_layers)),
            **{f"moe_layers_in_{side}": list(self.moe_layers) for side in self.widths},
            **({"moe_k": self.moe_k} if self.experts else {}),
        }
        with (folder / "config.ini").open("w") as file:
            ini.write(file)
        return folder

    # ---- the classes under test

    def config(self, side):
        return SimpleNamespace(
            num_layers=self.depths[side],
            d_model=self.widths[side],
            vocab_size=self.vocabulary,
            adapter_inter_size=self.adapter,
        )

    def weight_class(self, side):
        return (pf.FTT5EncoderWeight if side == "encoder" else pf.FTT5DecodingWeight)(
            *(self.config(side), *self.ranks),
            t5_with_bias=self.with_bias,
            use_gated_activation=self.gated,
            t5_with_moe=bool(self.moe_layers),
            position_embedding_type=int(self.absolute),
            weight_data_type=self.dtype,
        )

    def encoder(self, weights=None, remove_padding=True):
        return pf.FTT5Encoder(
            self.weight_list("encoder") if weights is None else weights,
            *(None, self.heads, self.head_size, self.inner, self.widths["encoder"]),
            *(remove_padding, self.encoder_layers, self.buckets, self.experts, self.moe_layers),
            *(self.max_distance, False, self.q_scaling, *self.ranks, self.with_bias),
            *(int(self.absolute), self.moe_k, self.activation, self.adapter, self.adapter_position),
        )

    def decoding(self, weights=None):
        return pf.FTT5Decoding(
            self.weight_list("decoder") if weights is None else weights,
            *(None, self.heads, self.head_size, self.inner, self.widths["encoder"], self.width),
            *(self.layers, START, END, self.vocabulary, self.q_scaling, self.buckets, self.experts),
            *(self.moe_layers, self.max_distance, *self.ranks, self.with_bias, int(self.absolute)),
            *(self.moe_k, self.activation, self.tied, self.adapter, self.adapter_position),
        )

    def whole(self):
        return pf.FTT5(self.encoder(), self.decoding())
