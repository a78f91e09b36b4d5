"""Prompts with embeddings, positions, types and bidirectional parts, whole and on split ranks."""

import functools
import json

import numpy as np
import pytest

from paddle_fast.families._registry import read_checkpoint
from tests.core.ranks import on_every_rank
from tests.support import ROOT
from tests.support.core import models

RECORDED = ROOT / "tests" / "data" / "libraries"
FIELDS = {"fill_id": 0, "end_ids": 2, "max_new_tokens": 9}


def search_recorded(case, copies, rank):
    """Runs the greedy search and the widest beam search, with each row so many times."""
    checkpoint = read_checkpoint(RECORDED / case)
    model = rank.model(checkpoint.records, checkpoint.tensors)
    given = json.loads((RECORDED / case / "expected.json").read_text())["inputs"]
    given = {name: np.repeat(value, copies, axis=0) for name, value in given.items()}
    inputs = {"source": given["input_ids"], "source_positions": given["position_ids"]}
    inputs["source_mask"] = mask = (given["input_ids"] != 0) * 1
    if "token_type_ids" in given:
        inputs |= {
            "source_types": given["token_type_ids"],
            "bidirectional_lengths": mask.sum(1) - 1,
        }
    beams = {"rule": "paddlenlp", "beams": 4, "length_penalty": 2.5, "diversity_rate": 0.2}
    searches = [{"rule": "v1", "mean_scores": True}, *[beams] * (copies == 1)]
    return [models.hypotheses(rank.core.generate(model, inputs, FIELDS | own)) for own in searches]


@pytest.mark.parametrize(
    ("case", "tensor", "stages", "copies"),
    [
        ("nlp2-unimo", 1, 1, 1),
        ("nlp2-unimo", 1, 2, 1),
        ("nlp2-unimo", 3, 2, 5),  # Several passes, each of several micro-batches.
        ("formers-ernie-untied", 2, 1, 1),
    ],
)
def test_paddlenlps_searches(one_core, case, tensor, stages, copies):
    searches = json.loads((RECORDED / case / "expected.json").read_text())["searches"]
    work = functools.partial(search_recorded, case, copies)
    for found in on_every_rank(one_core, tensor, stages, work):
        for (ids, scores), (_, expected, values) in zip(found, searches[::3], strict=False):
            assert ids == [row for row in expected for _ in range(copies)]
            np.testing.assert_allclose(scores, np.repeat(values, copies, axis=0), atol=1e-4)


def search_images(folder, inputs, rank):
    checkpoint = read_checkpoint(folder)
    model = rank.model(checkpoint.records, checkpoint.tensors)
    fields = FIELDS | {"rule": "v1", "max_new_tokens": 4}
    return models.hypotheses(rank.core.generate(model, inputs, fields))


@pytest.mark.parametrize("tensor", [1, 2])
def test_embeddings_with_three_positions(one_core, tmp_path, tensor):
    pytest.importorskip("transformers")
    from tests.support import image_prompts

    theirs = image_prompts.save(tmp_path)
    inputs = dict(
        zip(["source", "source_mask", "source_positions"], image_prompts.prompts(), strict=True)
    )
    work = functools.partial(search_images, tmp_path, inputs)
    for ids, scores in on_every_rank(one_core, tensor, 1, work):
        image_prompts.assert_greedy(theirs, ids)
        np.testing.assert_allclose(scores, image_prompts.sums(theirs, ids), atol=1e-4)
