import json

from paddle_fast.generation._stream import Speller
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


def test_fallback_bytes_and_marked_spaces(tmp_path):
    """As Llama 2 and Gemma spell text."""
    pieces = ["<unk>", "a", "\u2581", "\u2581b", "<0xC3>", "<0xA9>", "\ufffd"]
    steps = [
        {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    definition = {
        "version": "1.0",
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = JsonTokenizer(tmp_path / "tokenizer.json")
    assert tokenizer.spell(8)[1:] == [b"a", b" ", b" b", b"\xc3", b"\xa9", b"\xef\xbf\xbd", b""]
    speller = Speller(tokenizer)
    texts = [speller.add(token, last=False) for token in [3, 2, 3, 4, 5, 4, 5, 3]]
    assert texts == ["b", " ", " b", "", "é", "", "é", " b"]
    assert speller.add(4, last=True) == "\ufffd"
