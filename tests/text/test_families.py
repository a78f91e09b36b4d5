"""The tokenizers of GPT-2, Qwen, ERNIE, Pegasus, mBART, M2M100 and NLLB against AutoTokenizer."""

import json
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

from tests.support import ROOT
from tests.support import vocabularies as v

STRINGS = v.generated_strings(200, v.MORE_PARTS)
BPE = {"model_type": "bpe", "size": 200}
NLLB = {"tokenizer_class": "NllbTokenizer"}
NLLB["additional_special_tokens"] = ["deu_Latn", "eng_Latn", "zho_Hans"]
M2M = {"additional_special_tokens": [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]}
QWEN = {"eos_token": "<|im_end|>", "added_tokens_decoder": {"400": {"content": "covid"}}}


def pieces(name, **settings):
    return lambda folder: v.bilingual_pieces(folder / name, **settings)


def m2m(folder):
    words = v.bilingual_pieces(folder / "sentencepiece.bpe.model", **BPE)
    names = ["<s>", "<pad>", "</s>", "<unk>", *reversed(words[3:-1])]
    v.write(folder, vocab={name: i for i, name in enumerate(names)})


fairseq, nllb = pieces("sentencepiece.bpe.model"), pieces("sentencepiece.bpe.model", **BPE)
ernie = pieces(
    "tokenizer.model",
    **{"size": 450, "model_type": "bpe", "byte_fallback": True, "add_dummy_prefix": False},
    **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    user_defined_symbols="<b>",
)
ERNIE = {"tokenizer_class": "Ernie4_5_Tokenizer", "add_bos_token": True}

# The family, what writes the vocabulary, and tokenizer_config.json.
FOLDERS = {
    "GPT-2": ("gpt2", v.bilingual_bytes, {}),
    "Qwen2": ("qwen2", v.bilingual_bytes, QWEN),
    "Qwen2, misnamed": ("qwen2", v.bilingual_bytes, {"tokenizer_class": "LlamaTokenizerFast"}),
    "Qwen3": ("qwen3", v.bilingual_bytes, QWEN),
    "ERNIE 4.5": ("ernie4_5", ernie, ERNIE),
    "Pegasus": ("pegasus", pieces("spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1), {}),
    "mBART": ("mbart", fairseq, {}),
    "mBART-50": ("mbart", fairseq, {"tokenizer_class": "MBart50Tokenizer", "src_lang": "zh_CN"}),
    "M2M100": ("m2m_100", m2m, M2M | {"tgt_lang": "fr"}),
    "NLLB": ("m2m_100", nllb, NLLB),
    "NLLB, legacy": ("m2m_100", nllb, NLLB | {"legacy_behaviour": True}),
}


def build(folder, name, saved_again=False):
    family, vocabulary, settings = FOLDERS[name]
    vocabulary(folder)
    v.write(folder, tokenizer_config=settings, config={"model_type": family})
    if saved_again:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder / "again")
        folder /= "again"
    return v.read_tokenizer(folder, family), transformers.AutoTokenizer.from_pretrained(folder)


def assert_same(ours, theirs, strings=STRINGS):
    for text in strings:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids, repr(text)
        if not ours.has_unknown(ids):
            assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), repr(text)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", FOLDERS)
def test_same_ids_and_text_as_auto_tokenizer(tmp_path, name, saved_again):
    ours, theirs = build(tmp_path, name, saved_again)
    assert_same(ours, theirs)
    for copy in v.copies(ours, tmp_path / "exported"):
        assert_same(copy, theirs, STRINGS[:20])
        assert copy.languages == ours.languages
    v.assert_streams_add_up(ours, [ours.encode(text) for text in STRINGS[:100]])
    v.assert_bytes_spell(ours, "今天天气很好。 the house")
    controls = set(theirs.all_special_ids) - {theirs.unk_token_id}
    for text in STRINGS[:100]:
        assert not controls & set(ours.encode_output(text, literal=True)), repr(text)


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("mBART", "zh_CN", "de_DE"),
        ("mBART-50", "de_DE", "sl_SI"),
        ("M2M100", "zh", "de"),
        ("NLLB", "zho_Hans", "deu_Latn"),
    ],
)
def test_languages(tmp_path, name, source, target):
    ours, theirs = build(tmp_path, name)
    text, usual = v.CHINESE[0], (theirs.src_lang, theirs.tgt_lang)
    view = ours.in_languages(source, target)
    assert (ours.languages.source, ours.languages.target) == usual
    assert ours.in_languages(None, None).languages == ours.languages
    if name != "NLLB":
        assert ours.languages.ids == theirs.lang_code_to_id
    theirs.src_lang, theirs.tgt_lang = source, target
    expected = theirs(text, text_target=text)
    assert view.encode(text) == expected.input_ids
    # mBART-25's labels end with the code, which the model moves to the start.
    start = [view.languages.ids[target]] if view.languages.starts_output else []
    assert view.encode_output(text, whole=True) + start == expected.labels
    assert view.decode(expected.labels) == theirs.decode(expected.labels, skip_special_tokens=True)


def test_language_that_is_missing(tmp_path):
    ours, _ = build(tmp_path, "NLLB")
    with pytest.raises(ValueError, match="names no target language; give target_language"):
        ours.encode_output("the", whole=True)
    v.write(tmp_path, tokenizer_config=NLLB | {"src_lang": "fra_Latn"})
    with pytest.raises(ValueError, match="lacks the language code 'fra_Latn'"):
        v.read_tokenizer(tmp_path, "m2m_100")


def test_published_gpt2(tmp_path):
    files = ["tokenizer*.json", "vocab.json", "merges.txt"]
    found = Path(huggingface_hub.snapshot_download("openai-community/gpt2", allow_patterns=files))
    for path in (path for pattern in files for path in found.glob(pattern)):
        (tmp_path / path.name).symlink_to(path)
    ours = v.read_tokenizer(tmp_path, "gpt2")
    assert_same(ours, transformers.AutoTokenizer.from_pretrained(tmp_path))


def test_transformers_is_not_imported(tmp_path):
    folders = {str(tmp_path / name): family for name, (family, *_) in FOLDERS.items()}
    for name, (_, vocabulary, settings) in FOLDERS.items():
        (tmp_path / name).mkdir()
        vocabulary(tmp_path / name)
        v.write(tmp_path / name, tokenizer_config=settings)
    code = f"""import pathlib, sys
from tests.support.vocabularies import read_tokenizer
for folder, family in {json.dumps(folders)}.items():
    assert read_tokenizer(pathlib.Path(folder), family).encode("the")
assert "transformers" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
