import json

from paddle_fast.models._tokenizers import JsonTokenizer


def test_saved_truncation_and_padding_are_not_applied(tmp_path):
    definition = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": 0, "pad_type_id": 0, "pad_token": "?"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert JsonTokenizer(tmp_path / "tokenizer.json").encode("a b b a") == [1, 2, 2, 1]
