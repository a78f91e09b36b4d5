"""Ordinary text for a PaddleNLP model: the tiny one, with words in place of its numbered tokens."""

import re

import pytest

import paddle_fast as pf
from tests.support import tiny
from tests.support.commands import translated

PIECES = ["the", "do@@", "g", "&apos;s", "bowl", ".", "s"]
CODES = "#version: 0.2\nt h\nth e</w>\nd o\nb o\nbo w\nbow l</w>\n"
CODES += "& a\n&a p\n&ap o\n&apo s\n&apos ;\n&apos; s</w>\n"


@pytest.fixture
def folder(tiny_folder):
    words = [*tiny.WORDS[:3], *PIECES, *(f"x{i}" for i in range(60 - 3 - len(PIECES)))]
    (tiny_folder / "vocab.txt").write_text("\n".join(words) + "\n")
    (tiny_folder / "bpe.codes").write_text(CODES)
    return tiny_folder


def scores(model, text, **options):
    return model.translate(text, **options)[0].scores


def test_text_is_tokenised_lowered_split_and_joined_again(folder, tmp_path):
    model = pf.load(folder)
    expected = model.generate("the do@@ g &apos;s bowl .").scores[0]
    assert scores(model, "The dog\u2019s bowl.") == scores(model, "the dog's bowl.") == expected
    assert scores(model, "the do@@ g &apos;s bowl .", raw=False) == expected
    written = {"prefix_ids": [3, 4, 5, 6, 7, 8, tiny.EOS]}
    assert model.translate("  bowl", **written)[0].text == "  the dog's bowl."
    flags = "--raw", "--prefix-ids", ",".join(map(str, written["prefix_ids"]))
    assert translated(folder, "Bowl", tmp_path, *flags) == ["the dog's bowl."]
    pf.export(model, tmp_path / "exported")
    assert scores(pf.load(tmp_path / "exported"), "The dog's bowl.") == expected


def test_a_vocabulary_with_capitals_keeps_the_case(folder):
    vocabulary = folder / "vocab.txt"
    vocabulary.write_text(vocabulary.read_text().replace("x0\n", "G\n"))
    model = pf.load(folder)
    assert scores(model, "G") == model.generate("G").scores[0] != scores(model, "g")


def test_a_term_keeps_its_capitals(folder):
    (found,) = pf.load(folder).translate("the bowl.", glossary={"bowl": "Dog"})
    assert ("Dog" in found.text, found.problems) == (True, [])


@pytest.mark.parametrize(
    "codes",
    [CODES.replace("\n", "\r\n").encode("utf-8-sig"), CODES[14:].replace("\n", " 7\n").encode()],
    ids=["Windows", "fastBPE"],
)
def test_other_forms_of_the_codes(folder, tmp_path, codes):
    (folder / "bpe.codes").unlink()
    with pytest.raises(ValueError, match=r"'dog' must be split .* --bpe-codes"):
        pf.load(folder).translate("the dog")
    (tmp_path / "merges").write_bytes(codes)
    model = pf.load(folder, bpe_codes=tmp_path / "merges")
    assert scores(model, "the dog") == model.generate("the do@@ g").scores[0]


def test_bad_codes_stop_only_raw_text(folder):
    (folder / "bpe.codes").write_text("#version: 0.2\nt h\nthe\n")
    model = pf.load(folder)
    assert scores(model, "the x99", raw=False) == model.generate("the x99").scores[0]
    with pytest.raises(ValueError, match="line 3 of the model's BPE codes is 'the'"):
        model.translate("the dog")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("the g .\nThe bowl", [], "line 2 has 'The', so it is not BPE text; .* --raw"),
        ("the dog", [], "line 1 has 'dog', .* --raw"),
        ("the bowl.", [], r"line 1 has 'bowl\.', .* --raw"),
        ("the do@@ g", ["--raw"], "line 1 has the piece 'do@@', .* leave out --raw"),
        ("the", ["--split", "sentences"], "need ordinary text; give --raw"),
    ],
)
def test_text_in_the_other_form_is_refused(folder, tmp_path, capsys, text, flags, message):
    with pytest.raises(SystemExit):
        translated(folder, text, tmp_path, *flags)
    assert re.search(message, capsys.readouterr().err)


def test_a_training_key_that_is_like_a_languages_is_not_read(tiny_folder):
    model = pf.load(tiny.write_folder(tiny_folder, tgt_lang="de"))
    assert model.generate(tiny.LINES[0]).texts == [tiny.TRANSLATIONS[:1]]


def test_the_yamls_languages(tiny_folder):
    model = pf.load(tiny.write_folder(tiny_folder, src_lang="en", trg_lang="de"))
    assert model.translate(tiny.LINES[0], "de", "en")[0].text == tiny.TRANSLATIONS[0]
    with pytest.raises(ValueError, match="is 'fr'; it must be one of de"):
        model.translate("w7", "fr")
