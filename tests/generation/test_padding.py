"""The same ids give the same answer in any container, against transformers on the bare rows."""

import json

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.support import decoders
from tests.support import text_folders as t
from tests.support.encoder_decoders import save_t5
from tests.support.hugging_face import expected_outputs, target_scores
from tests.support.ids import padded

CONTAINERS = [list, np.array, paddle.to_tensor]
ROWS = [[5, 0, 9, 1], [7, 1], [8, 0, 0, 6, 3, 1]]  # The pad id is a token within a row.


def llama(folder, pad, ends=(2,)):
    theirs = decoders.save("llama", folder, num_hidden_layers=1)
    settings = {"pad_token_id": pad, "eos_token_id": ends, "bos_token_id": 4}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return pf.load(folder), theirs


def assert_as_alone(ours, theirs, rows, inputs, mask=None):
    result = ours.generate(inputs, mask, max_new_tokens=3)
    for row, sequences, scores in zip(rows, result.sequences, result.scores, strict=True):
        expected, expected_scores = expected_outputs(theirs, row, max_new_tokens=3)
        assert sequences == expected
        np.testing.assert_allclose(scores, expected_scores, atol=1e-4)


@pytest.mark.parametrize("pad", ["T5's", 0, -1, 67])
def test_only_the_padded_end_is_padding(tmp_path, pad):
    if pad == "T5's":
        theirs, ours, pad = save_t5(tmp_path), pf.load(tmp_path), 0
    else:
        ours, theirs = llama(tmp_path, pad, ends=(2, 99))
    assert_as_alone(ours, theirs, ROWS, ROWS)
    assert_as_alone(ours, theirs, ROWS, [[*ROWS[0], pad], *ROWS[1:]])
    for container in CONTAINERS:
        for left in (False, True):
            inputs = container(padded(ROWS, pad, left, width=7).tolist())
            assert_as_alone(ours, theirs, ROWS, inputs)
        with pytest.raises(ValueError, match=r"inputs\[1\] starts .*\[0\] ends .* attention_mask"):
            ours.generate(container([[5, 1, pad], [pad, 7, 1]]))


@pytest.mark.parametrize(
    ("pad", "used", "clear", "unclear"),
    [
        (2, 2, [[[5, 2, 6]]], [[[2, 5]], [[5, 2]]]),
        (4, 4, [[[4, 5, 6], [4, 9, 7]]], [[[5, 4]]]),
        (None, 3, [[[3, 5, 3]]], []),
        (0, 2, [[[5, 2], [6, 2]]], []),
    ],
)
def test_pad_that_is_also_a_token(tmp_path, pad, used, clear, unclear):
    ours, theirs = llama(tmp_path, pad, ends=(2, 3))
    for container in CONTAINERS:
        for rows in clear:
            assert_as_alone(ours, theirs, rows, container(rows))
        for rows in [[[used, used, 5]], [[used, 5], [6, 7]], [[6, 7], [5, used]], *unclear]:
            with pytest.raises(ValueError, match="padding or a token; give attention_mask"):
                ours.generate(container(rows))
    ragged, mask = [[used, used, 5], [used, 7]], [[1, 1, 1], [0, 1]]
    assert_as_alone(ours, theirs, [ragged[0], [7]], ragged, mask)
    with pytest.raises(ValueError, match=r"targets\[0\] ends with the id"):
        ours.score([[5], [6]], [[7, used, used], [7, 8, 9]])


def test_pad_of_the_tokenizer(tmp_path):
    theirs = t.save_chat_model(tmp_path, pad_token="<unk>")
    assert_as_alone(pf.load(tmp_path), theirs, [[5, 6]], [[0, 0, 5, 6]])
    decoders.edit_config(tmp_path, pad_token_id=9)
    with pytest.raises(ValueError, match="starts with the id 0, which may be padding"):
        pf.load(tmp_path).generate([0, 0, 5, 6])
    with pytest.raises(ValueError, match=r"targets\[1\] ends with the id 9, which may be padding"):
        pf.load(tmp_path).score([[5], [6]], [[7, 8], [7, 9]])


@pytest.mark.parametrize("container", CONTAINERS)
def test_padded_targets(tmp_path, container):
    theirs = save_t5(tmp_path)
    found = pf.load(tmp_path).score(ROWS, container(padded(ROWS, width=7).tolist()))
    for row, values in zip(ROWS, found, strict=True):
        expected = target_scores(theirs, row, row)
        np.testing.assert_allclose(values, expected, atol=1e-4)
