"""The trained t5-small and GPT-2, saved by PaddleNLP's own classes, against PaddleNLP."""

import paddle
import pytest
import tokenizers

import paddle_fast as pf
from benchmarks import paddlenlp_models as trained
from benchmarks.common import T5_PREFIX, TRANSLATOR
from tests.libraries.library import IS_PADDLEFORMERS
from tests.support import SENTENCES

pytestmark = [
    pytest.mark.skipif(IS_PADDLEFORMERS, reason="PaddleFormers has neither class"),
    pytest.mark.filterwarnings("error:generate runs without"),
]


@pytest.mark.parametrize(
    ("make", "name", "text", "start"),
    [
        (trained.t5_small, TRANSLATOR, f"{T5_PREFIX}The house is wonderful.", "Das Haus ist"),
        (trained.gpt_2, trained.GPT_2, "The capital of France is", " the capital"),
    ],
)
def test_folder_and_accelerated_object(tmp_path, make, name, text, start):
    model = make()
    tokenizer = tokenizers.Tokenizer.from_file(str(trained.download(name) / "tokenizer.json"))
    model.save_pretrained(str(tmp_path))
    ours = pf.load(tmp_path)
    for source, beams in [(text, 1), (T5_PREFIX + SENTENCES[1], 3)]:
        ids = paddle.to_tensor([tokenizer.encode(source).ids])
        strategy = "beam_search" if beams > 1 else "greedy_search"
        call = {"max_length": 14, "num_beams": beams, "decode_strategy": strategy}
        expected, score = pf.restore(model).generate(ids, **call)
        assert beams > 1 or tokenizer.decode(expected[0].tolist()).startswith(start)
        score = pytest.approx(score.item(), rel=1e-4, abs=1e-4)
        made = ours.generate(ids, max_new_tokens=14, num_beams=beams)
        assert (made.sequences[0], made.scores[0][0]) == (expected.tolist(), score)
        fused = pf.accelerate(model).generate(ids, use_fast=True, **call)
        assert (fused[0].tolist(), fused[1].item()) == (expected.tolist(), score)
