"""force_words_ids in generate, in a folder's settings and in an export."""

import pytest

import paddle_fast as pf
from paddle_fast.generation import _decoding
from tests.support import tiny
from tests.support.decoders import edit_config
from tests.support.encoder_decoders import save_t5
from tests.support.ids import includes

BY_ROW = [[[20 + row, 21 + row], [50]][: row % 3] for row in range(len(tiny.ROWS))]


def test_rows_keep_their_words_when_they_take_turns(tiny_folder, monkeypatch):
    model = pf.load(tiny_folder)
    whole = model.generate(tiny.ROWS, force_words_ids=BY_ROW).sequences
    assert whole[::3] == tiny.BEST[::3]
    for (made,), words in zip(whole, BY_ROW, strict=True):
        assert made[-1] == tiny.EOS
        assert all(includes(made, word) for word in words)
    monkeypatch.setattr(_decoding, "_LIVE_BEAMS", 8)
    assert model.generate(tiny.ROWS, force_words_ids=BY_ROW).sequences == whole


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 1}, "force_words_ids needs num_beams above 1"),
        ({"do_sample": True}, "and no sampling"),
        ({"bad_words_ids": [[6, 7]]}, r"holds \[5, 6, 7\], but \[6, 7\] is banned"),
        ({"force_words_ids": [[5, 1]]}, r"but \[1\] is banned or an end token"),
        ({"force_words_ids": [[5], []]}, r"force_words_ids\[1\] is empty"),
        ({"force_words_ids": [[[5]], [[6]]]}, "2 entries; it needs one for each of 1"),
        ({"max_new_tokens": 2}, "have 3 tokens; the output limit leaves room for 2"),
    ],
)
def test_what_is_refused(tiny_folder, options, message):
    with pytest.raises(ValueError, match=message):
        pf.load(tiny_folder).generate(tiny.ROWS[0], **{"force_words_ids": [[5, 6, 7]], **options})


def test_a_folders_words_are_forced_and_its_alternatives_refused(tmp_path):
    save_t5(tmp_path)
    settings = {"file": "generation_config.json", "num_beams": 2, "max_new_tokens": 6}
    edit_config(tmp_path, force_words_ids=[[9, 4]], **settings)
    pf.export(pf.load(tmp_path), tmp_path / "out")
    assert includes(pf.load(tmp_path / "out").generate([5, 1]).sequences[0][0], [9, 4])
    edit_config(tmp_path, force_words_ids=[[[9], [4]]], **settings)
    with pytest.raises(ValueError, match="holds alternatives"):
        pf.load(tmp_path).generate([5, 1])
