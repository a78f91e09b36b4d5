"""`cache_precision`, through a loaded model."""

import pickle

import numpy as np
import pytest

import paddle_fast as pf
from paddle_fast.cli._main import main
from tests.support import byte_llama, tiny
from tests.support.encoder_decoders import save_t5

NARROW = ["float16", "bfloat16"]


@pytest.mark.parametrize(("cache", "bound"), [("float16", 5e-3), ("bfloat16", 5e-2)])
def test_a_trained_model_keeps_paddlenlps_translations(tiny_folder, cache, bound):
    exact, narrow = (
        pf.load(tiny_folder, "float32", cache_precision=kind).generate(tiny.ROWS)
        for kind in (None, cache)
    )
    assert narrow.sequences == tiny.BEST
    assert 0 < np.abs(np.subtract(narrow.scores, exact.scores)).max() < bound


def test_attentions_read_a_narrow_cache(tmp_path):
    save_t5(tmp_path)
    options = {"prefix_ids": [4, 8, 6], "max_new_tokens": 3, "output_attentions": True}
    exact, *narrow = (
        np.array(
            pf.load(tmp_path, cache_precision=kind).generate([5, 9, 1], **options).cross_attentions
        )
        for kind in ("float32", *NARROW)
    )
    assert 0 < np.abs(narrow[0] - exact).max() < np.abs(narrow[1] - exact).max() < 0.05


@pytest.mark.parametrize("cache", NARROW)
def test_every_way_to_generate_uses_it(tmp_path, on_cuda, cache):
    if on_cuda:
        pytest.skip("only the CPU promises equal bits")
    folder, options = byte_llama.save(tmp_path), {"max_new_tokens": 8, "min_new_tokens": 8}
    model, asked = pf.load(folder, cache_precision=cache), [byte_llama.user("Hello")]
    expected = model.generate(asked, **options)
    assert expected.scores != pf.load(folder).generate(asked, **options).scores
    assert model.conversation().generate("Hello", **options).scores == expected.scores
    assert pickle.loads(pickle.dumps(model)).generate(asked, **options).scores == expected.scores
    streamed = [token.log_probability for token in model.stream(asked, **options)]
    assert streamed == expected.log_probabilities[0][0]

    ids, logits = np.array([model.encode(asked)]), []
    for dtype in (None, cache, "float32"):
        model.setup_caches(1, dtype)
        logits.append(model(ids, input_pos=np.arange(ids.size)).numpy().tobytes())
    assert logits[0] == logits[1] != logits[2]


def test_an_export_keeps_it_unless_told_otherwise(tiny_folder, tmp_path):
    def scores(folder, cache=None):
        return pf.load(folder, cache_precision=cache).generate(tiny.ROWS).scores

    main(["export", str(tiny_folder), str(tmp_path / "out"), "--cache-precision", "bfloat16"])
    assert scores(tmp_path / "out") == scores(tiny_folder, "bfloat16") != scores(tiny_folder)
    assert scores(tmp_path / "out", "float32") == scores(tiny_folder)


def test_a_bad_value_is_named(tiny_folder):
    with pytest.raises(ValueError, match=r"cache_precision is 'int8'; .* 'float16', 'bfloat16'"):
        pf.load(tiny_folder, cache_precision="int8")
