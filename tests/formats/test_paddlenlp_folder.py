"""pf.load and generate on a PaddleNLP folder."""

import pickle
import shutil

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from tests.support import reference, tiny

GREEDY = [[ids] for ids in tiny.GREEDY]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return pf.load(tiny.write_folder(tmp_path_factory.mktemp("tiny")))


def test_yaml_supplies_the_defaults(model, tiny_folder):
    result = model.generate(tiny.ROWS, num_return_sequences=4)
    assert result.sequences == tiny.HYPOTHESES
    np.testing.assert_allclose(result.scores, tiny.SCORES, atol=1e-3)
    tiny.write_folder(tiny_folder, beam_search_version="v2", use_rel_len=True, max_out_len=1)
    expected = tiny.CASES["beam"]["v2_beam4_rel_len"]["hypotheses"]
    assert pf.load(tiny_folder).generate(tiny.ROWS).sequences == [row[:1] for row in expected]


def test_yaml_of_the_fused_samples_names_the_strategy(tiny_folder):
    def generate(**settings):
        return pf.load(tiny.write_folder(tiny_folder, **settings)).generate(tiny.ROWS)

    expected = np.array(tiny.CASES["beam"]["v2_beam4"]["scores"])[:, :1]
    found = generate(decoding_strategy="beam_search_v2").scores
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert generate(decoding_strategy="topp_sampling", topk=0, topp=1e-4).sequences == GREEDY
    assert generate(decoding_strategy="topk_sampling", topk=30).sequences != GREEDY
    with pytest.raises(ValueError, match="exactly one must be 0"):
        generate(decoding_strategy="topp_sampling", topp=0.9)


def test_bfloat16_tensor_is_read_by_its_values(model):
    mask = paddle.to_tensor((tiny.SOURCES != 0).astype("float32")).astype("bfloat16")
    assert model.generate(tiny.SOURCES, mask, num_beams=1).sequences == GREEDY
    with pytest.raises(ValueError, match="inputs is bfloat16"):
        model.generate(paddle.zeros([1, 3]).astype("bfloat16"))


def test_every_form_of_input(model):
    left = np.array([[9] * (11 - len(row)) + row for row in tiny.ROWS])
    mask = np.arange(11) >= 11 - np.array(tiny.CASES["src_lengths"])[:, None]
    for arguments in [
        (tiny.ROWS,),
        (tiny.SOURCES,),
        (tiny.SOURCES.tolist(),),
        (paddle.to_tensor(tiny.SOURCES, "int32"),),
        (paddle.to_tensor(left), paddle.to_tensor(mask)),
        (left.tolist(), mask.astype(int).tolist()),
        (tiny.LINES,),
    ]:
        result = model.generate(*arguments, num_beams=1)
        assert result.sequences == GREEDY
        assert result.texts == [[tiny.text(ids)] for (ids,) in GREEDY]
    assert model.generate("w7").sequences == model.generate([7, 1]).sequences == [[[6, 1]]]
    assert model.generate("w7 unheard-of") == model.generate([7, 2, 1])
    assert model.generate([]).sequences == []


def test_folder_without_vocabulary_takes_ids(tiny_folder):
    (tiny_folder / "vocab.txt").unlink()
    model = pf.load(str(tiny_folder))
    assert model.generate([[7, 1]]).sequences == [[[6, 1]]]
    assert model.generate([[7, 1]]).texts is None
    with pytest.raises(ValueError, match="no tokenizer"):
        model.generate("w7")
    (tiny.write_folder(tiny_folder, eos_idx=60) / "vocab.txt").unlink()
    with pytest.raises(ValueError, match=r"eos_idx in .* is 60"):
        pf.load(tiny_folder)


def test_files_with_byte_order_mark_and_crlf(model, tiny_folder):
    for name in ("vocab.txt", "transformer.yaml"):
        lines = (tiny_folder / name).read_text(encoding="utf-8").splitlines()
        (tiny_folder / name).write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    text = tiny.LINES
    assert pf.load(tiny_folder).generate(text) == model.generate(text)


def test_forced_prefix(model):
    case = tiny.CASES["beam"]["v1_beam4_forced"]
    prefixes = [[token for token in row if token] for row in case["trg_word"]]
    result = model.generate(tiny.ROWS, prefix_ids=prefixes, num_return_sequences=4)
    assert result.sequences == case["hypotheses"]


@pytest.mark.parametrize(
    "cuts", [(1.5, 0, 1.0), (2.0, 5, 1.0), *((2.0, 0, p) for p in (0.01, 0.9, 0.999, 1.0))], ids=str
)
def test_sampled_frequencies(model, cuts):
    options = dict(zip(["temperature", "top_k", "top_p"], cuts, strict=True))
    options |= {"do_sample": True, "seed": 0, "num_return_sequences": 20_000, "max_new_tokens": 1}
    counts = np.bincount(np.ravel(model.generate(tiny.ROWS[3], **options).sequences), minlength=60)
    logits = tiny.CASES["first_step_logits"]["values"][3]
    assert reference.chi_square_is_plausible(counts, reference.kept_distribution(logits, *cuts))
    assert not reference.chi_square_is_plausible(counts, np.exp(reference.log_softmax(logits)))


def test_sampling_without_a_seed_follows_paddle(model):
    def draw():
        return model.generate(tiny.ROWS, do_sample=True).sequences

    paddle.seed(3)
    first, second = draw(), draw()
    paddle.seed(3)
    assert draw() == first != second


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ([[7, 60]], {}, ValueError, r"inputs\[0\]\[1\] is 60; it must be from 0 to 59"),
        ([[7, 1.5]], {}, TypeError, r"inputs\[0\]\[1\] is 1.5; it must be an integer"),
        ([[7, 1], []], {}, ValueError, "row 1 is empty"),
        (None, {}, TypeError, "inputs is None"),
        (np.ones((1, 2)), {}, ValueError, r"inputs is float64 \[1, 2\]"),
        (tiny.SOURCES, {"attention_mask": np.ones((2, 2))}, ValueError, r"shape \[2, 2\]"),
        (tiny.SOURCES, {"attention_mask": tiny.SOURCES}, ValueError, "holds 28; it must hold only"),
        (["w7"], {"attention_mask": [[1]]}, ValueError, "goes with ids"),
        ("w7", {"num_beam": 2}, TypeError, "did you mean num_beams"),
        ("w7", {"num_beams": 0}, ValueError, "num_beams is 0"),
        ("w7", {"max_new_tokens": 66}, ValueError, "positions for 65"),
        ("w7", {"max_new_tokens": 3, "min_new_tokens": 4}, ValueError, "must not exceed"),
        ("w7", {"num_return_sequences": 5}, ValueError, "must not exceed num_beams, 4"),
        ("w7", {"length_penalty": 1.0}, ValueError, "no effect: .* v1"),
        ("w7", {"num_beams": 1, "diversity_rate": 1}, ValueError, "needs num_beams above 1"),
        ("w7", {"temperature": 0.5}, ValueError, "needs do_sample=True"),
        ("w7", {"seed": 1}, ValueError, "needs do_sample=True"),
        ("w7", {"do_sample": True, "num_beams": 2}, ValueError, "needs num_beams=1"),
        ("w7", {"do_sample": True, "top_p": 0}, ValueError, "top_p is 0"),
        ("w7", {"do_sample": True, "seed": [1, 2]}, ValueError, "seed has 2 entries"),
        ("w7", {"bad_words_ids": [[]]}, ValueError, r"bad_words_ids\[0\] is empty"),
        ("w7", {"prefix_ids": [5] * 25}, ValueError, "has 25 tokens; the output limit is 24"),
    ],
)
def test_bad_call_is_named_and_the_next_one_works(model, inputs, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(inputs, **options)
    neutral = {"do_sample": False, "temperature": 1.0, "min_new_tokens": 0, "length_penalty": 0}
    assert model.generate("w7", **neutral).sequences == [[[6, 1]]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_layer": 3}, "lacks the weights transformer.decoder.layers.2"),
        ({"n_layer": 1}, "no use for the weights transformer.decoder.layers.1"),
        ({"d_inner_hid": 100}, r"linear1.weight has the shape \[64, 128\]; .* need \[64, 100\]"),
        ({"n_head": 5}, "n_head in .* is 5; it must divide"),
        ({"beam_search_version": "v9"}, "beam_search_version in .* is 'v9'"),
    ],
)
def test_yaml_that_does_not_fit_is_named(tiny_folder, settings, message):
    with pytest.raises(ValueError, match=message):
        pf.load(tiny.write_folder(tiny_folder, **settings))


def test_bad_folders_and_arguments(tiny_folder):
    for options, message in [
        ({"precision": "int3"}, "precision is 'int3'"),
        ({"threads": 0}, "threads is 0"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": "gpu:99"}, "device is 'gpu:99', but"),
    ]:
        with pytest.raises(ValueError, match=message):
            pf.load(tiny_folder, **options)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        pf.load(tiny_folder / "absent")
    with pytest.raises(NotADirectoryError, match="is a file"):
        pf.load(tiny_folder / "vocab.txt")
    with pytest.raises(FileNotFoundError, match="holds no model"):
        pf.load(tiny_folder.parent)
    (tiny_folder / "transformer.pdparams").write_bytes(tiny.CHECKPOINT.read_bytes()[:5000])
    with pytest.raises(ValueError, match="not a state dict"):
        pf.load(tiny_folder)
    (tiny_folder / "transformer.yaml").write_text("a: [")
    with pytest.raises(ValueError, match=r"transformer\.yaml cannot be parsed"):
        pf.load(tiny_folder)


def test_pdparams_cannot_run_code(tiny_folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copyfile, (str(tiny.CHECKPOINT), str(tmp_path / "ran"))

    (tiny_folder / "transformer.pdparams").write_bytes(pickle.dumps({"weight": Payload()}))
    with pytest.raises(ValueError, match=r"asks for shutil\.copyfile"):
        pf.load(tiny_folder)
    with pytest.raises(ValueError, match=r"asks for shutil\.copyfile"):
        pf.FasterDecoder(**tiny.ARGUMENTS).load(tiny_folder / "transformer.pdparams")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_pdparams_as_this_paddle_saves_them(tiny_folder, protocol):
    state = paddle.load(str(tiny.CHECKPOINT))
    paddle.save(state, str(tiny_folder / "transformer.pdparams"), protocol=protocol)
    assert pf.load(tiny_folder).generate(tiny.ROWS, num_beams=1).sequences == GREEDY
