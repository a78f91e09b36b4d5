"""Folders that PaddleNLP and PaddleFormers saved, and what their `generate` gave for them.

tests/libraries/record.py writes them.
"""

import json

import numpy as np
import paddle

import paddle_fast as pf
from tests.support import ROOT
from tests.support.ids import trimmed

FOLDER = ROOT / "tests" / "data" / "libraries"
CASES = sorted(path.name for path in FOLDER.glob("*/"))


def read(case):
    """Returns generate's inputs, and a list of its options with their ids and scores."""
    recorded = json.loads((FOLDER / case / "expected.json").read_text())
    return {name: np.array(value) for name, value in recorded["inputs"].items()}, recorded[
        "searches"
    ]


def assert_generates(ours, inputs, search, sequences, scores):
    inputs = dict(inputs)
    found = ours.generate(inputs.pop("input_ids"), **inputs, max_new_tokens=9, **search)
    assert found.sequences == sequences
    np.testing.assert_allclose(found.scores, scores, rtol=1e-4, atol=1e-4)


def graph_inputs(inputs):
    """Returns the tensors that an export takes for these inputs."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    if mask.ndim == 2:
        return [paddle.to_tensor(ids), paddle.to_tensor(mask)]
    mask, types = (mask[:, 0, -1] == 0) * 1, inputs["token_type_ids"]
    if "role_ids" in inputs:  # The recorded model has two types.
        types = types + 2 * (inputs["role_ids"] + 1)
    return list(map(paddle.to_tensor, [ids, mask, types, inputs["position_ids"], mask.sum(1) - 1]))


def assert_exports(ours, inputs, search, sequences, scores, folder):
    """Runs the export by `load`, and as a graph."""
    tensors = graph_inputs(inputs)
    pf.export(ours, folder, max_new_tokens=9, layout_inputs=len(tensors) > 2, **search)
    assert_generates(pf.load(folder), inputs, {}, sequences, scores)
    ids, lengths, found = paddle.jit.load(str(folder / "model"))(*tensors)
    assert trimmed(ids.numpy(), lengths.numpy()) == sequences
    np.testing.assert_allclose(found.numpy(), scores, rtol=1e-4, atol=1e-4)
