"""A decoder-only model's inputs_embeds and position_ids, against transformers."""

import numpy as np
import paddle
import pytest
import torch

import paddle_fast as pf
from tests.support import decoders, image_prompts


@pytest.fixture(scope="module")
def ocr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ocr")
    theirs = image_prompts.save(folder)
    embeds, mask, positions = map(paddle.to_tensor, image_prompts.prompts())
    inputs = {"inputs_embeds": embeds, "attention_mask": mask, "position_ids": positions}
    return pf.load(folder, "float32"), theirs, inputs


def test_three_positions_for_each_token(ocr):
    ours, theirs, inputs = ocr
    made = ours.generate(**inputs, max_new_tokens=6)
    image_prompts.assert_greedy(theirs, made.sequences)
    beams = ours.generate(**inputs, max_new_tokens=4, num_beams=3, num_return_sequences=3)
    expected = image_prompts.sums(theirs, beams.sequences)
    np.testing.assert_allclose(beams.summed_log_probabilities, expected, atol=1e-4)
    scored = ours.score(None, [ids for (ids,) in made.sequences], **inputs)
    assert scored == [pytest.approx(row, abs=1e-5) for (row,) in made.log_probabilities]
    streamed = [token.id for token in ours.stream(**inputs, max_new_tokens=6) if token.row == 2]
    assert [streamed] == made.sequences[2]


def test_a_row_alone_and_its_sampled_copies(ocr):
    ours, _, inputs = ocr
    expected = ours.generate(**inputs, max_new_tokens=30).sequences
    copies = ours.generate(
        **inputs, max_new_tokens=30, do_sample=True, top_k=1, num_return_sequences=2
    )
    assert copies.sequences == [row * 2 for row in expected]
    embeds, _, positions = inputs.values()
    alone = ours.generate(
        inputs_embeds=embeds[2:], position_ids=positions[:, 2:], max_new_tokens=30
    )
    assert alone.sequences == expected[2:]  # A lone row is drafted.


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7, "suppress_tokens": [*range(30)]},
        {"no_repeat_ngram_size": 2, "begin_suppress_tokens": [*range(60)]},
        {"num_beams": 3, "no_repeat_ngram_size": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["gemma", "gpt2"])
def test_penalties_see_only_new_tokens(tmp_path, family, options):
    theirs = decoders.save_gpt2(tmp_path) if family == "gpt2" else decoders.save(family, tmp_path)
    embeds = theirs.get_input_embeddings()(torch.tensor([[40, 41, 50, 66]])).detach()
    expected = theirs.generate(inputs_embeds=embeds, max_new_tokens=10, **options).tolist()
    found = pf.load(tmp_path).generate(inputs_embeds=embeds.numpy(), max_new_tokens=10, **options)
    assert found.sequences == [expected]


def test_positions_of_ids(tmp_path):
    theirs, ids, positions = decoders.save_gpt2(tmp_path), [5, 9, 3], [20, 7, 11]
    ((made,),) = (
        pf.load(tmp_path).generate([ids], position_ids=[positions], max_new_tokens=4).sequences
    )
    logits = decoders.logits(theirs, [ids + made], [*positions, 12, 13, 14, 15])
    assert made == logits[0, 2:-1].argmax(1).tolist()


def test_what_is_refused(ocr, tmp_path):
    ours, _, inputs = ocr
    positions = inputs["position_ids"]
    for wrong, message in [
        (positions[:2], r"int64 \[2, 3, 9\]; it must be integers \[3, 9\] or \[3, 3, 9\]"),
        (positions.astype("float32"), "position_ids is float32"),
        (positions - 1, "position_ids holds -1 at row 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours.generate(**inputs | {"position_ids": wrong})
    with pytest.raises(ValueError, match="token_type_ids would have no effect"):
        ours.generate([[5]], token_type_ids=[[0]])
    decoders.save("llama", tmp_path)
    decoders.edit_config(tmp_path, rope_parameters={"mrope_section": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"mrope_section in .* add up to half a head, 5"):
        pf.load(tmp_path)
