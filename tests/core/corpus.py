"""Valid calls that between them use every record and field of docs/formats.md."""

import itertools
import re
from dataclasses import dataclass, field

import numpy as np

from paddle_fast.engine import _description as d
from paddle_fast.engine._records import number_inputs, record
from paddle_fast.weights._formats import FORMATS, format_rule
from paddle_fast.weights._packing import pack

WIDTH, VOCABULARY, BATCH = 12, 19, 3
_names = (f"w{number}" for number in itertools.count())


@dataclass
class Case:
    function: str
    model: str
    weights: list
    request: str
    inputs: list
    opening: str = ""  # If it has any, the case runs in a session that is opened with this text.
    draft_weights: list = field(default_factory=list)
    changes: list = field(default_factory=list)


def _array(*shape):
    return d.Array((next(_names),), (shape,))


def _linear(inputs, outputs):
    return d.Linear(d.matrix(next(_names), inputs, outputs), _array(outputs))


def _norm(kind="layer", width=WIDTH):
    return d.Norm(kind, 1e-5, _array(width), _array(width) if kind == "layer" else None)


def _adapter(position):
    return d.Adapter(_linear(WIDTH, 5), _linear(5, WIDTH), _norm(), position)


def _attention(kind, source=WIDTH, **parts):
    """4 heads of 8, which share 2 of the cache."""
    linears = [_linear(WIDTH, 32), _linear(source, 16), _linear(source, 16), _linear(32, WIDTH)]
    return d.attention(kind, 4, 8, 0.3, linears, cache_heads=2, norm_before=_norm(), **parts)


def _dense(**parts):
    return d.feed_forward("gelu", _linear(WIDTH, 70), _linear(70, WIDTH), **parts)


def _experts():
    ups, downs = ([_linear(*sizes) for _ in range(3)] for sizes in [(WIDTH, 9), (9, WIDTH)])
    return d.experts("relu", _linear(WIDTH, 3), 2, ups, downs, 2, norm_before=_norm("rms"))


def _ends(**embedding):
    table = d.matrix(next(_names), WIDTH, VOCABULARY)
    return d.embedding(table, 2.0, **embedding), d.head(d.Linear(table, _array(VOCABULARY)), 0.5, 9)


def _encoder():
    words, _ = _ends(positions=_array(16, WIDTH), zero_id=0, norm=_norm())
    own = _attention("self", distance_bias=_array(4, 7), adapter=_adapter("pre"))
    return [d.stack(WIDTH, _norm()), words, own, _experts(), _dense(norm_after=_norm())]


def _decoder(memory=WIDTH):
    words, head = _ends(positions=_array(16, WIDTH))
    layers = [_attention("self"), _attention("cross", memory, soft_cap=4), _experts()]
    return [d.stack(WIDTH, _norm(), memory), words, *layers, _dense(adapter=_adapter("post")), head]


def _language_model():
    norms = {"query_norm": _norm("rms", 8), "key_norm": _norm("rms", 8), "norm_output": _norm()}
    own = _attention("self", window=3, rotary=_array(4), rotary_scale=1.1, soft_cap=5, **norms)
    words, head = _ends()
    return [d.stack(WIDTH, _norm("rms")), words, own, _dense(gate=_linear(WIDTH, 70)), head]


def _prefix_model():
    words, _ = _ends(positions=_array(16, WIDTH), types=_array(3, WIDTH))
    own = _attention("self", rotary=_array(4), rotary_sections=(1, 2, 1))
    transform = d.Transform(_linear(WIDTH, 80), "gelu", _norm(width=80))
    head = d.head(_linear(80, VOCABULARY), transform=transform)
    return [d.stack(WIDTH, None, bidirectional_prompts=True), words, own, _dense(), head]


def _cache(layout, positions, batch=BATCH):
    axes = {"t": positions, "b": batch, "w": 16, "h": 2, "d": 8, "c": 2, "x": 4}
    return np.zeros((2, *(axes[axis] for axis in layout)), np.float32), layout


def cases(seed, loss=0.0):
    """`loss` is the chance that a record, part, input or field is left out, with its tensors."""
    rng = np.random.default_rng(seed)

    def thinned(items, chance=loss):
        return [item for item in items if rng.random() >= chance]

    def without_some_parts(fields):
        parts = [
            key for key, value in fields.items() if isinstance(value, d.Norm | d.Adapter | d.Array)
        ]
        return {
            key: fields[key]
            for key in [*(key for key in fields if key not in parts), *thinned(parts)]
        }

    def ids(*shape):
        return rng.integers(2, VOCABULARY, shape)

    def floats(*shape):
        return rng.normal(0, 0.4, shape).astype(np.float32)

    def packed(records):
        records = [(name, without_some_parts(own)) for name, own in thinned(records)]
        precision = str(rng.choice(list(FORMATS)))
        model, weights = d.serialise(records, rng.random() < 0.5, format_rule(precision))
        if precision == "int8_dynamic" and rng.random() < 0.5:  # as the first exports said it
            model = model.replace("version=1", "version=1 byte_inputs=1")
            model = re.sub(r" \S+\.format=\w+", "", model)
        model = d.with_cache_precision(model, str(rng.choice(["float32", "float16", "bfloat16"])))
        stored = {n: floats(*s) for w in weights for n, s in zip(w.names, w.shapes, strict=True)}
        return model, [array.copy() for array in pack(weights, stored, precision)]

    def case(kind, records, inputs, caches=(), draft=(), **fields):
        inputs, fields = (dict(thinned(given.items(), loss / 3)) for given in (inputs, fields))
        names, tensors = number_inputs(inputs)
        fields = {key.replace("__", "."): value for key, value in fields.items()}
        lines = [record(kind, {**names, **fields, "threads": None if "deliver" in fields else 2})]
        for array, layout in thinned(caches):
            parts = [
                f"{key}={len(tensors)} {key}.layout={layout} {key}.plane={plane}"
                for plane, key in enumerate(["keys", "values"])
            ]
            lines.append(" ".join(["cache", *parts]))
            tensors.append(array)
        made = Case(f"pf_{kind}", *packed(records), "\n".join(lines), tensors)
        if "deliver" in fields:
            made.opening = record("session", {"threads": 2, "copy_decoder": not draft})
        if draft:
            description, made.draft_weights = packed(draft)
            made.opening += f"\n{description}"
        return made

    lengths, mask = np.array([5, 2, 4], np.int32), np.array([[1] * 5, [0, 0, 1, 1, 1], [1] * 5])
    source, both = {"source": ids(BATCH, 5), "source_mask": mask}, _encoder() + _decoder()
    memory = {"memory": floats(BATCH, 5, 7), "memory_lengths": lengths}
    target = {"target": np.where(np.arange(4) < lengths[:, None, None], ids(BATCH, 2, 4), -1)}
    search = {"start_id": 0, "fill_id": 1, "end_ids": [1, 2], "max_new_tokens": 6}
    prompted = {**search, "start_id": None, "rule": "v1"}
    lone = {**prompted, "end_ids": None, "max_new_tokens": 11, "deliver": "rows"}
    texts = {
        "token_bytes": rng.integers(97, 100, 2 * VOCABULARY).astype(np.uint8),
        "token_starts": np.arange(VOCABULARY + 1, dtype=np.int32) * 2,
    }
    layout = {"source_positions": ids(3, BATCH, 5) % 7, "source_types": ids(BATCH, 5) % 3}
    layout["bidirectional_lengths"] = np.array([5, 0, 3])
    return [
        case(
            *("generate", _prefix_model(), {**source, **layout, "source": floats(BATCH, 5, WIDTH)}),
            **{**prompted, "rule": "paddlenlp", "beams": 2, "first_id": [3, -1, 4]},
            **{"force_words": [1, 8, 2, 9, 9], "force_words__sizes": [2, 0, 3]},
            **{"first_bad_words": [1, 5], "repetition_penalty": 1.2, "penalised_id": [-1, 0, 7]},
        ),
        case(
            *("generate", _prefix_model(), {"source": ids(1, 5), "seeds": ids(1)}),
            **{**prompted, "sample": True, "min_p": 0.2, "mean_scores": True},
        ),
        case("score", _prefix_model(), {**source, **layout, **target}),
        case(
            *("generate", both, {**source, "prefix": ids(BATCH, 2)}),
            **{**search, "max_new_tokens": [6, 3, 9], "rule": "hugging_face", "beams": 3},
            **{"returned": 2, "length_penalty": [1, 0, 2], "early_stopping": "never"},
            **{"diversity_rate": 0.1, "renormalize": True, "min_new_tokens": [2, 0, 1]},
            **{"prefix_pad_id": 0, "repetition_penalty": 1.2, "no_repeat_ngram_size": [2, 0, 3]},
            **{"bad_words": [1, 5, 2, 6, 7], "bad_words__sizes": [2, 0, 3], "stop_words": [1, 9]},
        ),
        case(
            *("generate", both, {"source": floats(BATCH, 5, WIDTH)}),
            **{**search, "rule": "v2", "beams": 2, "relative_length": True},
            **{"first_id": 4, "last_id": 1},
        ),
        case(
            *("generate", _decoder(7), {**memory, **texts, "seeds": ids(BATCH)}),
            **{**search, "rule": "v1", "sample": True, "seed_per_row": True, "top_k": [0, 3, 30]},
            **{"top_p": [0.5, 1, 0.9], "temperature": 0.8, "presence_penalty": 0.5},
            **{"stop_texts": [3, 97, 98, 97, 1, 99], "stop_texts__sizes": [4, 2, 0]},
        ),
        case("generate", _language_model(), source, **prompted, beams=2, max_positions=9),
        case(
            *("generate", _language_model(), {**source, "seeds": ids(1)}),
            **{**prompted, "sample": True},
            **{"max_positions": 30, "whole_limit": True},
        ),
        case(
            *("generate", _language_model(), {"source": ids(BATCH, 12)}),
            **{**prompted, "deliver": "tokens", "hold": True, "timeout_ms": 10**6},
        ),
        case("generate", both, source, **search, rule="v1", beams=2, deliver="whole", live_beams=4),
        case(
            *("generate", _decoder(7), {**memory, **texts}),
            **{**search, "rule": "v1", "deliver": "rows", "live_tokens": 7}
            | {"max_new_tokens": [6, 1, 6], "stop_texts": [2, 97, 98]},
        ),
        case("generate", _language_model(), {"source": ids(1, 5)}, **lone),
        case("generate", _prefix_model(), {"source": floats(1, 5, WIDTH)}, **lone),
        case("generate", _language_model(), {"source": ids(1, 5)}, draft=_prefix_model(), **lone),
        case(
            *("generate", _encoder() + [r for r in _decoder() if r[0] != "experts"]),
            **{"inputs": {"source": ids(1, 5)}, "draft": both, **lone, "start_id": 0},
        ),
        case("score", both, {**source, **target}, start_id=0, attentions=True),
        case("score", _decoder(7), {**memory, **target}, start_id=[0, 4, 2]),
        case("score", _language_model(), {**source, **target}),
        case("forward", _encoder(), {"tokens": ids(BATCH, 5), "lengths": lengths}),
        case("forward", _encoder(), {"hidden": floats(BATCH, 5, WIDTH).astype(np.float16)}),
        case(
            *("forward", _language_model()),
            {"tokens": ids(BATCH, 2), "places": np.array([3, 4]), "positions": ids(BATCH, 2)},
            [_cache("bhctx", 6)],
            causal=True,
        ),
        case(
            *("forward", _decoder(7)),
            {
                "hidden": floats(BATCH, 9, WIDTH),
                **memory,
                "self_mask": floats(BATCH, 1, 9, 9),
                "memory_mask": floats(1, 4, 1, 5),
                "step_tensor": np.array([0]),
            },
            [_cache("tbw", 10), _cache("btw", 5)],
        ),
        case("forward", _language_model(), {"tokens": ids(BATCH, 1)}, [_cache("btw", 4)], step=2),
    ]
