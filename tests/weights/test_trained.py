"""What each precision costs a trained model, against transformers in float32."""

import numpy as np
import pytest
import transformers

import paddle_fast as pf
from paddle_fast.weights._formats import FORMATS
from tests.support import SENTENCES
from tests.support.hugging_face import target_scores

NAME = "google-t5/t5-small"
# The mean error of a token's log-probability. The weights fit both 16-bit types, or nearly.
BOUNDS = {
    "float32": 1e-4,
    "float16": 1e-4,
    "bfloat16": 1e-4,
    "bfloat16_dynamic": 3e-3,
    "int8": 2e-2,
    "int8_dynamic": 4e-2,
    "int4": 8e-2,
}


@pytest.fixture(scope="module")
def scored():
    """Sources, their translations by transformers, and those tokens' log-probabilities."""
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    texts = [f"translate English to German: {sentence}" for sentence in SENTENCES[:6]]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    made = theirs.generate(**batch, max_new_tokens=20).tolist()
    sources, targets = tokenizer(texts).input_ids, [[i for i in ids if i] for ids in made]
    scores = [target_scores(theirs, *pair) for pair in zip(sources, targets, strict=True)]
    return sources, targets, np.concatenate(scores)


@pytest.mark.parametrize("precision", FORMATS)
def test_scores_are_close_and_the_same_in_any_batch(scored, precision):
    sources, targets, expected = scored
    model = pf.load(NAME, precision, "cpu")
    found = model.score(sources, targets)
    assert np.abs(np.concatenate(found) - expected).mean() < BOUNDS[precision]
    np.testing.assert_array_equal(model.score(sources[:1], targets[:1])[0], found[0])
    house = model.generate("translate English to German: The house is wonderful.")
    assert house.texts == [["Das Haus ist wunderbar."]]
