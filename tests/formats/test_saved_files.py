"""A model's files as editors save them, in a folder of any name."""

import shutil

import pytest
import tokenizers

import paddle_fast as pf
from tests.support import tiny
from tests.support.encoder_decoders import save_t5

FOLDER = "mödel [模型] *"
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "trailing spaces": lambda text: text.replace("\n", " \n").encode(),
    "blank lines at the end": lambda text: f"{text}\n\n".encode(),
}
TEXT = [tiny.text(row) for row in tiny.ROWS[:6]] + [tiny.WORDS[-1]]


def text_files(folder):
    return [path for path in folder.iterdir() if path.suffix in (".json", ".txt", ".yaml")]


@pytest.fixture(scope="module", params=["PaddleNLP", "Hugging Face", "exported"])
def clean(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    if request.param == "Hugging Face":
        save_t5(folder, own_head=True, tie_word_embeddings=False, vocab_size=len(tiny.WORDS))
        ids = {word: i for i, word in enumerate(tiny.WORDS)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
    elif request.param == "exported":
        pf.export(pf.load(tiny.write_folder(tmp_path_factory.mktemp("source"))), folder)
    else:
        tiny.write_folder(folder)
    return folder


def generate(folder):
    return pf.load(folder).generate(TEXT, max_new_tokens=12)


@pytest.mark.parametrize("how", SAVED)
def test_result_is_the_clean_folders(clean, how, tmp_path):
    folder = shutil.copytree(clean, tmp_path / FOLDER)
    for path in text_files(folder):
        path.write_bytes(SAVED[how](path.read_text("utf-8")))
    assert generate(folder) == generate(clean)


def test_file_that_is_not_utf8_is_named(clean, tmp_path):
    for path in text_files(clean):
        if path.name != "model.json":  # The graph, which `load` does not read.
            folder = shutil.copytree(clean, tmp_path / FOLDER, dirs_exist_ok=True)
            (folder / path.name).write_bytes(path.read_text("utf-8").encode("utf-16"))
            with pytest.raises(
                ValueError, match=f"{path.name} is (not UTF-8|damaged, or was changed)"
            ):
                pf.load(folder)


def test_only_a_line_end_splits_a_vocabulary(tiny_folder):
    words = [*tiny.WORDS[:3], "a\u2028b", "\f", "\x85", *tiny.WORDS[6:]]
    (tiny_folder / "vocab.txt").write_text("\n".join(words), "utf-8")
    result = pf.load(tiny_folder).generate("w7")
    assert (result.sequences, result.texts) == ([[[6, 1]]], [["w6"]])
