"""Folders that PaddleNLP and PaddleFormers saved, and what their `generate` gave for them.

tests/libraries/record.py writes them.
"""

import json

import numpy as np

from tests.support import ROOT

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
