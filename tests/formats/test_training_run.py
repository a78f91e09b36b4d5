"""A PaddleNLP training run, opened by the path of its YAML."""

import pickle
import shutil

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from paddle_fast.cli._main import main
from tests.support import tiny
from tests.support.commands import translated
from tests.support.tiny import LINES, TRANSLATIONS

STATE = paddle.load(str(tiny.CHECKPOINT), return_numpy=True)


def translations(*arguments, **settings):
    return [best for (best,) in pf.load(*arguments, **settings).generate(LINES).texts]


def write_words(path, words):
    path.write_text("".join(f"{word}\n" for word in words), "utf-8")
    return path


def test_load_translate_and_export_follow_the_yaml(tmp_path):
    config, vocabulary = tiny.write_run(tmp_path / "run")
    assert translations(config, vocab_file=vocabulary) == TRANSLATIONS
    assert translations(config, src_vocab=vocabulary, trg_vocab=vocabulary) == TRANSLATIONS
    flags = "--vocab-file", str(vocabulary)
    assert translated(config, "\n".join(LINES), tmp_path, *flags) == TRANSLATIONS
    main(["export", str(config), *flags, str(tmp_path / "exported")])
    assert translations(tmp_path / "exported") == TRANSLATIONS
    with pytest.raises(TypeError, match="load takes no 'vocab_file'"):
        pf.load(tmp_path / "exported", vocab_file=vocabulary)


def test_each_wrong_way_to_open_it_says_the_right_one(tmp_path, monkeypatch):
    config, vocabulary = tiny.write_run(run := tmp_path / "run")
    final = run / "trained_models/step_final"
    for path in (run, config.parent, final, final / "transformer.pdparams"):
        with pytest.raises(OSError, match=r"give .* YAML"):
            pf.load(path)
    with pytest.raises(ValueError, match="--vocab-file"):
        pf.load(config).generate("w7")
    shutil.copytree(run / "trained_models", tmp_path / "trained_models")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"which may be .* or .*--init-from-params"):
        pf.load(config)
    assert translations(config, vocab_file=vocabulary, init_from_params=final) == TRANSLATIONS
    with pytest.raises(FileNotFoundError, match=r"init_from_params is 'absent', but there is no"):
        pf.load(config, init_from_params="absent")


def with_a_pad_token(folder):
    """The same model under `<s> </s> <pad> <unk>`, with the YAML's ids as they were.

    Nothing zeroes the row of BOS any more, so the checkpoint does, and the output has its own copy.
    """
    config, vocabulary = tiny.write_run(folder, weight_sharing=False)
    table = np.insert(STATE["trg_word_embedding.word_embedding.weight"], 2, 0, axis=0)
    state = {**STATE, "linear.weight": table.T.copy()}
    table[0] = 0
    for side in ("src", "trg"):
        state[f"{side}_word_embedding.word_embedding.weight"] = table
    (folder / "trained_models/step_final/transformer.pdparams").write_bytes(pickle.dumps(state, 4))
    return config, write_words(vocabulary, ["<s>", "</s>", "<pad>", *tiny.WORDS[2:]])


@pytest.mark.parametrize("tokens", [{}, {"pad_token": "<pad>", "eos_token": "</s>"}])
def test_special_ids_come_from_the_vocabulary(tmp_path, tokens):
    config, vocabulary = with_a_pad_token(tmp_path / "run")
    model = pf.load(config, vocab_file=vocabulary, **tokens)
    assert [best for (best,) in model.generate(LINES).texts] == TRANSLATIONS
    assert model.generate("w7 unheard-of w9") == model.generate([8, 3, 10, 1])
    assert model.generate(np.array([[8, 1, 2, 2]])) == model.generate("w7")


def test_pad_without_a_vocabulary_is_not_taken_for_bos(tmp_path):
    config, _ = with_a_pad_token(tmp_path / "run")
    path = tmp_path / "run/trained_models/step_final/transformer.pdparams"
    state = pickle.loads(path.read_bytes())
    state["src_word_embedding.word_embedding.weight"][0] = 1
    path.write_bytes(pickle.dumps(state, 4))
    with pytest.raises(ValueError, match=r"row 2 is zero .* pad_idx"):
        pf.load(config)
    pf.load(config, pad_idx=2)


def test_stale_ids_and_sizes_yield(tmp_path):
    stale = {"bos_idx": 5, "eos_idx": 2, "pad_idx": 7, "src_vocab_size": 10000}
    config, vocabulary = tiny.write_run(tmp_path, **stale)
    assert translations(config, vocab_file=vocabulary) == TRANSLATIONS


def test_special_tokens_of_other_spellings(tmp_path):
    config, vocabulary = tiny.write_run(tmp_path)
    write_words(vocabulary, ["<go>", "END", *tiny.WORDS[2:]])
    assert translations(config, vocab_file=vocabulary) == TRANSLATIONS
    write_words(vocabulary, ["start", "stop", *tiny.WORDS[2:]])
    assert translations(config, vocab_file=vocabulary, bos_idx=0, eos_token="stop") == TRANSLATIONS


def test_special_spellings_as_ordinary_words(tmp_path):
    config, vocabulary = tiny.write_run(tmp_path)
    write_words(vocabulary, ["<s>", "</s>", *tiny.WORDS[2:58], "<e>", "<pad>"])
    found = pf.load(config, vocab_file=vocabulary, pad_token="<s>").generate(tiny.ROWS).sequences
    assert found == tiny.BEST


@pytest.mark.parametrize("line", [3, 59])
@pytest.mark.parametrize("stated", [{"pad_idx": 0}, {"pad_token": "<s>"}])
def test_pad_that_training_did_not_use_is_not_guessed(tiny_folder, line, stated):
    words = [*tiny.WORDS[:line], "<pad>", *tiny.WORDS[line + 1 :]]
    write_words(tiny_folder / "vocab.txt", words)
    with pytest.raises(ValueError, match="padded with it or with <s>; name one as pad_token"):
        pf.load(tiny_folder)
    write_words(tiny.write_folder(tiny_folder, **stated) / "vocab.txt", words)
    found = pf.load(tiny_folder).generate(tiny.ROWS).sequences
    assert found == tiny.BEST


def test_vocabulary_that_the_yaml_names_outranks_one_beside_the_checkpoint(tmp_path):
    config, _ = tiny.write_run(tmp_path, vocab_file="vocab_all.bpe.60")
    other = [*tiny.WORDS[:3], *reversed(tiny.WORDS[3:])]
    write_words(tmp_path / "trained_models/step_final/vocab.txt", other)
    assert translations(config) == TRANSLATIONS


@pytest.mark.parametrize(
    ("words", "settings", "message"),
    [
        (tiny.WORDS[:40], {}, "has 40 lines, but the checkpoint's embedding has 60 rows"),
        (tiny.WORDS[1:], {}, "has 59 lines"),
        (tiny.WORDS[1:], {"pad_factor": 4}, "has no <s>; if no line is missing"),
        (["", *tiny.WORDS[:-1]], {}, "starts with a blank line"),
        ([*tiny.WORDS, "more"], {}, "has 61 lines"),
        (tiny.WORDS, {"pad_token": "<pad>"}, "pad_token is '<pad>', which the vocabulary lacks"),
    ],
)
def test_vocabulary_that_does_not_fit(tmp_path, words, settings, message):
    config, vocabulary = tiny.write_run(tmp_path)
    with pytest.raises(ValueError, match=message):
        pf.load(config, vocab_file=write_words(vocabulary, words), **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_head": None}, "lacks the setting 'n_head'"),
        ({"n_head": None, "num_heads": 4}, "'num_heads'; its name is 'n_head'"),
        ({"num_beams": 2}, "'num_beams'; its name is 'beam_size'"),
        ({"normalise_before": False}, "its name is 'normalize_before'"),
        ({"act_fn": "gelu"}, "its name is 'activation'"),
        ({"max_len": 9}, "its name is 'max_out_len' or 'max_length'"),
        ({"rel_len": True}, "its name is 'use_rel_len'"),
    ],
)
def test_missing_and_misnamed_settings(tmp_path, settings, message):
    config, _ = tiny.write_run(tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        pf.load(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_files": "words"}, "no setting 'vocab_files'; its name is 'vocab_file'"),
        ({"precison": "int8"}, "its name is 'precision'"),
        ({"topk": 10}, "topk would have no effect"),
        ({"decoding_strategy": "sampling", "beam_size": 2}, "beam_size would have no effect"),
        ({"n_best": 5}, "n_best is 5; it must be from 1 to 4"),
        ({"pad_token": "<pad>"}, "it needs a vocabulary"),
    ],
)
def test_keyword_that_would_not_act(tmp_path, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pf.load(tiny.write_run(tmp_path)[0], **settings)


def test_embeddings_that_differ_are_not_taken_as_shared(tmp_path):
    config, _ = tiny.write_run(tmp_path)
    name = "src_word_embedding.word_embedding.weight"
    (tmp_path / "other.pdparams").write_bytes(pickle.dumps({**STATE, name: -STATE[name]}, 4))
    with pytest.raises(ValueError, match=r"the two embeddings in .* differ"):
        pf.load(config, init_from_params=tmp_path / "other.pdparams")
