"""Text and ids against AutoTokenizer, from every kind of file and on generated strings."""

import json
import pickle
import random
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import transformers

import paddle_fast as pf
from paddle_fast.text._tokenizer import Detokenizer
from tests.support import text_folders as t
from tests.support.hugging_face import target_scores
from tests.support.text_folders import LLAMA
from tests.support.vocabularies import generated_strings

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")

PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": t.CHAT}
ENDS = {"bos_token": "<s>", "eos_token": {"content": "</s>", "lstrip": True}}
NEW = {"content": "<new>", "rstrip": True, "special": True}
ADDED = {"added_tokens_decoder": {"400": NEW, "401": {"content": "covid", "special": False}}}
METASPACE = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always"}
t5_json = t.as_json(t.t5_pieces, "T5Tokenizer", pre_tokenizer=METASPACE)
bart_json = t.as_json(t.byte_level_files, "BartTokenizer")

# The family, what writes the vocabulary, tokenizer_config.json, and other files.
FOLDERS = {
    "spiece.model": ("t5", t.t5_pieces, {}, {}),
    "spiece.model without sentinels": ("t5", t.t5_pieces, {"extra_ids": 0}, {}),
    "T5 as Flan-T5's file": ("t5", t5_json, {"clean_up_tokenization_spaces": True}, {}),
    "T5 with added tokens": ("t5", t5_json, {}, {"added_tokens": {"covid": 180}}),
    "T5 with special tokens": ("t5", t5_json, {"additional_special_tokens": ["<new>"]}, {}),
    "ByT5": ("t5", lambda folder: None, {"tokenizer_class": "ByT5Tokenizer"}, {}),
    "vocab.json and merges.txt": ("bart", t.byte_level_files, {}, {}),
    "BART with a space": ("bart", bart_json, {"add_prefix_space": True}, {}),
    "GPT-2's class": ("llama", t.byte_level_files, {"tokenizer_class": "GPT2Tokenizer"}, {}),
    "byte-level, misnamed": ("llama", bart_json, LLAMA, {}),
    "tokenizer.model": ("llama", t.llama_pieces, {**LLAMA, "add_bos_token": True}, {}),
    "tokenizer.model with an end": ("llama", t.llama_pieces, {**LLAMA, "add_eos_token": True}, {}),
    "Llama 2": ("llama", t.llama_2_json, {**LLAMA, "add_bos_token": False}, {}),
    "legacy": ("llama", t.llama_2_json, {**LLAMA, "legacy": True}, {}),
    "no prefix space": ("llama", t.llama_2_json, {**LLAMA, "add_prefix_space": False}, {}),
    "added_tokens_decoder": ("llama", t.llama_2_json, {**LLAMA, **ADDED}, {}),
    "no class, added tokens": ("llama", t.llama_2_json, ADDED, {}),
    "special_tokens_map.json": ("llama", t.llama_2_json, PLAIN, {"special_tokens_map": ENDS}),
    "Code Llama": ("llama", t.llama_2_json, {"tokenizer_class": "CodeLlamaTokenizer"}, {}),
    "Code Llama's model": ("llama", t.llama_pieces, {"tokenizer_class": "CodeLlamaTokenizer"}, {}),
    "another class": ("bart", t.word_pieces, {"tokenizer_class": "BertTokenizer"}, {}),
    "Gemma's tokenizer.model": ("gemma", t.gemma_pieces, {"add_bos_token": True}, {}),
    "Gemma": ("gemma", t.as_json(t.gemma_pieces, "GemmaTokenizer"), {"chat_template": t.CHAT}, {}),
    "Marian": ("marian", t.marian_pieces, {}, {}),
    "Marian with one vocabulary": (
        "marian",
        t.marian_pieces,
        {"separate_vocabs": False, "eos_token": "<pad>"},
        {"target_vocab": {"</s>": 0}},
    ),
    "Marian with added tokens": (
        "marian",
        t.marian_pieces,
        {"clean_up_tokenization_spaces": True},
        {"added_tokens": {"covid": 81}},
    ),
}


def build(folder, name):
    family, vocabulary, settings, files = FOLDERS[name]
    theirs = t.save_model(folder, family)
    vocabulary(folder)
    t.write(folder, **files, **({"tokenizer_config": settings} if settings else {}))
    return pf.load(folder), theirs, transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_text(ours, theirs, count=150):
    for text in generated_strings(count):
        ids = theirs(text).input_ids
        assert ours.encode(text, add_special_tokens=True) == ids, repr(text)
        assert ours.encode(text) == theirs(text, add_special_tokens=False).input_ids, repr(text)
        if not {"<unk>", "[UNK]"} & set(theirs.convert_ids_to_tokens(ids)):
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), repr(text)
        if theirs.chat_template:
            messages = [{"role": "user", "content": text}]
            chat = theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
            assert ours.encode(messages, split_special_tokens=False) == chat, repr(text)
            if not any(name in text for name in theirs.added_tokens_encoder):
                assert ours.encode(messages) == chat, repr(text)


@pytest.mark.parametrize("name", FOLDERS)
def test_same_ids_and_text_as_auto_tokenizer(tmp_path, name):
    ours, _, tokenizer = build(tmp_path, name)
    assert_same_text(ours, tokenizer)
    assert_same_text(pickle.loads(pickle.dumps(ours)), tokenizer, 10)

    # Any ids at all: bytes that are no character, unknown tokens, and ids beyond the tokenizer's.
    draw, reader = random.Random(0), ours._loaded.tokenizer
    pool = [*range(t.VOCABULARY), *(i for s in generated_strings(99) for i in ours.encode(s))]
    for _ in range(150):
        prompt, ids = (draw.choices(pool, k=draw.randrange(1, 7)) for _ in range(2))
        stream = Detokenizer(reader, prompt)
        pieces = [stream.add(token, last=i == len(ids)) for i, token in enumerate(ids, 1)]
        assert "".join(pieces) == reader.decode(ids, prompt), (prompt, ids)


@pytest.mark.parametrize("name", ["T5 as Flan-T5's file", "legacy", "Marian with added tokens"])
def test_export_keeps_the_tokenizer(tmp_path, name):
    ours, _, tokenizer = build(tmp_path, name)
    pf.export(ours, tmp_path / "exported")
    assert_same_text(pf.load(tmp_path / "exported"), tokenizer, 50)


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("google/flan-t5-small", None),
        ("google/flan-t5-small", "tokenizer.json"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
    ],
)
def test_published_tokenizers(tmp_path, name, without):
    t.save_model(tmp_path, "t5" if "t5" in name else "llama")
    files = ["*token*.json", "spiece.model"]
    published = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    for path in (path for pattern in files for path in published.glob(pattern)):
        if path.name != without:
            (tmp_path / path.name).symlink_to(path)
    assert_same_text(pf.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path))


def test_settings_of_training_are_not_applied(tmp_path):
    _, _, tokenizer = build(tmp_path, "special_tokens_map.json")
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    definition["model"]["dropout"] = 0.5
    definition["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    definition["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0}
    definition["padding"] |= {"pad_to_multiple_of": None, "pad_type_id": 0, "pad_token": "<unk>"}
    t.write(tmp_path, tokenizer=definition)
    assert_same_text(pf.load(tmp_path), tokenizer, 20)


@pytest.mark.parametrize("name", ["spiece.model", "Marian"])
def test_unknown_token_shows(tmp_path, name):
    ours, _, _ = build(tmp_path, name)
    ids = ours.encode("the Österreich is 缓 in")
    expected = "the \ufffdsterreich is \ufffd in"
    assert ours.decode(ids) == expected
    assert ours.decode([*ours.encode("the"), t.VOCABULARY - 1]) == "the\ufffd"
    assert Detokenizer(ours._loaded.tokenizer, []).add(t.VOCABULARY, last=False) == "\ufffd"
    options = {"prefix_ids": ids, "max_new_tokens": len(ids)}
    if name != "Marian":  # It must end with its end token.
        assert ours.generate("the", **options).texts == [[expected]]
        assert "".join(token.text for token in ours.stream("the", **options)) == expected


def test_bad_byte_spoils_only_itself(tmp_path):
    ours, _, _ = build(tmp_path, "Llama 2")
    e, pepper = ([3 + byte for byte in text.encode()] for text in "é🌶")
    ids = [*e, 3 + 0xFF, *ours.encode("the"), *pepper, pepper[0]]
    options = {"prefix_ids": ids, "max_new_tokens": len(ids)}
    pieces = [token.text for token in ours.stream("the", **options)]
    assert pieces[:2] == ["", "é"]
    assert "".join(pieces) == ours.generate("the", **options).texts[0][0] == "é\ufffd the🌶\ufffd"
    rest = {"prefix_ids": pepper[2:], "max_new_tokens": 2}
    assert ours.generate([1, *pepper[:2]], **rest).texts == [["🌶"]]
    assert ours.generate("the", stop_strings="é", **options).sequences == [[e]]


@pytest.mark.parametrize("name", ["Llama 2", "special_tokens_map.json", "Gemma", "GPT-2's class"])
def test_continuation_is_read_and_written_in_context(tmp_path, name):
    ours, theirs, tokenizer = build(tmp_path, name)
    cases = [("the house", " is"), ("the house:", "is"), ("缓", "存 the"), ("a\n", "the")]
    for prompt, rest in cases:
        first, both = tokenizer(prompt).input_ids, tokenizer(prompt + rest).input_ids
        target = both[len(first) :]
        expected = target_scores(theirs, first, target)
        scored = ours.score([prompt, first], [rest] * 2)
        np.testing.assert_allclose(scored, [expected] * 2, atol=1e-4)
        options = {"prefix_ids": target, "max_new_tokens": len(target)}
        assert ours.generate(prompt, **options).texts == [[rest]]
        assert "".join(token.text for token in ours.stream(prompt, **options)) == rest

    # The prompt keeps its ids, though the whole word is one token.
    assert len(tokenizer.tokenize("is the")) < len(tokenizer.tokenize("is th"))
    e = tokenizer.convert_tokens_to_ids("e")
    assert ours.score("is th", "e") == ours.score("is th", [[e]])


def test_code_of_the_folders_own_tokenizer_is_not_run(tmp_path):
    t.save_model(tmp_path, "llama")
    (tmp_path / "vocab.own").touch()
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    t.write(tmp_path, tokenizer_config=own)
    with pytest.raises(ValueError, match=r"has no tokenizer.* add its tokenizer\.json"):
        pf.load(tmp_path).generate("the")
    assert not (tmp_path / "ran").exists()
