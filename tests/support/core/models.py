"""PaddleNLP-style models for the core, from a state dict."""

from dataclasses import replace

import numpy as np

from benchmarks.driver import packed
from paddle_fast.families import _transformer as t
from tests.support.ids import trimmed

IDS = {"start_id": 0, "fill_id": 1, "end_ids": 1}


def stack_records(state, heads, side):
    at = f"transformer.{side}"
    width, inner = state[f"{at}.layers.0.linear1.weight"].shape
    layer = t.LayerSettings(width, heads, inner)
    if side == "decoder":
        layer = replace(layer, cross_heads=heads)
    count = sum(name.startswith(at) and name.endswith("linear1.weight") for name in state)
    return t.stack(f"{at}.", [layer] * count, t.layer_norm(f"{at}.norm", width, 1e-5))


def translation_records(state, heads):
    stacks = [stack_records(state, heads, side) for side in ("encoder", "decoder")]
    vocabulary, positions = len(state[t.TARGET_EMBEDDING]), len(state[t.TARGET_POSITIONS])
    return t.translation_model(*stacks, (vocabulary, vocabulary), positions, True, 0)


def translator(core, state, heads, precision="float32"):
    return packed(core, translation_records(state, heads), state, precision)


def hypotheses(outputs):
    """Returns [row][hypothesis] lists of ids, and the scores, from a generation's buffers."""
    ids, lengths, scores = (buffer.read() for buffer in outputs[:3])
    return trimmed(ids, lengths), scores


def search(core, model, sources, inputs=None, **fields):
    fields = {"rule": "v1", "pad_id": 0, **IDS, **fields}
    return hypotheses(core.generate(model, {"source": np.array(sources), **(inputs or {})}, fields))
