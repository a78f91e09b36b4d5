"""BART and its kin against transformers: random models for the switches, and a trained BART."""

import json
import os
import pickle
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers

import paddle_fast as pf
from tests.support import SENTENCES
from tests.support.encoder_decoders import BART_CLASSES, save_bart
from tests.support.hugging_face import assert_same_generation

SOURCES = [[5, 9, 3, 2], [2], [7, 7, 7, *range(3, 30), 2]]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bart", {}),
        ("bart", {"scale_embedding": True, "activation_function": "relu"}),
        ("bart", {"tie_word_embeddings": False, "activation_function": "gelu_new"}),
        ("mbart", {}),
        ("pegasus", {"activation_function": "relu"}),
        ("m2m_100", {}),
        ("m2m_100", {"d_model": 45, "pad_token_id": 36, "tie_word_embeddings": False}),
        ("marian", {}),
        ("marian", {"d_model": 45, "scale_embedding": False, "activation_function": "relu"}),
        ("marian", {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 33}),
    ],
    ids=str,
)
def test_random_model_with_its_shipped_settings(tmp_path, family, settings):
    theirs, ours = save_bart(tmp_path, family, **settings), pf.load(tmp_path)
    assert_same_generation(ours, theirs, SOURCES, num_return_sequences=4)
    assert_same_generation(ours, theirs, SOURCES[:1], repetition_penalty=1.5, max_new_tokens=12)
    assert_same_generation(ours, theirs, SOURCES[:1], num_beams=1, max_new_tokens=12)
    with pytest.raises(ValueError, match="has 41 tokens; the model has positions for 40"):
        ours.generate([[5] * 41])


@pytest.mark.parametrize("archive", [True, False])
def test_pytorch_model_bin(tmp_path, archive):
    theirs, path = save_bart(tmp_path, "marian"), tmp_path / "pytorch_model.bin"
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors, pytorch_model\.bin"):
        pf.load(tmp_path)
    state, name = theirs.state_dict(), "model.encoder.layers.0.fc1.weight"
    state[name] = state[name].T.repeat(2, 1)[30:].T  # A strided view with an offset.
    torch.save(state, path, _use_new_zipfile_serialization=archive)
    assert_same_generation(pf.load(tmp_path), theirs, SOURCES[:1])

    path.write_bytes(path.read_bytes()[:-999])
    with pytest.raises(ValueError, match="is not a state dict saved by torch"):
        pf.load(tmp_path)
    path.write_bytes(pickle.dumps(print))
    with pytest.raises(ValueError, match=r"builtins\.print, and only tensors are allowed"):
        pf.load(tmp_path)


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_text_also_after_export(tmp_path):
    ids = {"</s>": 0, "<unk>": 1, ">>de<<": 2}
    for side, lines in [("source", SENTENCES), ("target", [s[::-1] for s in SENTENCES])]:
        with (tmp_path / f"{side}.spm").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(lines), model_writer=file, vocab_size=70, minloglevel=2
            )
        pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / f"{side}.spm"))
        for i in range(69, 2, -1):
            ids.setdefault(pieces.id_to_piece(i), len(ids))
    ids["<pad>"] = len(ids)
    (tmp_path / "vocab.json").write_text(json.dumps(ids))
    theirs = save_bart(tmp_path, "marian", vocab_size=len(ids), max_position_embeddings=128)
    tokenizer = transformers.MarianTokenizer.from_pretrained(tmp_path)
    texts = [SENTENCES[0], f">>de<< {SENTENCES[1]}", "  größer 缓存 ", ""]
    made = theirs.generate(**tokenizer(texts, return_tensors="pt", padding=True))
    expected = [[text] for text in tokenizer.batch_decode(made, skip_special_tokens=True)]

    ours = pf.load(tmp_path)
    assert [ours.encode(text, True) for text in texts] == tokenizer(texts).input_ids
    known = [i for i in range(len(ids)) if i != ids["<unk>"]]
    assert ours.decode(known) == tokenizer.decode(known, skip_special_tokens=True)
    assert ours.generate(texts).texts == expected
    targets = tokenizer(text_target=texts[:1]).input_ids
    assert ours.score(texts[0], texts[0]) == ours.score(texts[0], targets)
    stopped = ours.generate(texts[0], prefix_ids=targets[0], stop_strings=texts[0].split()[1])
    assert stopped.texts == [[" ".join(texts[0].split()[:2])]]
    pf.export(ours, tmp_path / "exported")
    assert pf.load(tmp_path / "exported").generate(texts).texts == expected


def assert_same_summaries(articles, **options):
    name = "facebook/bart-large-cnn"
    ours, theirs = pf.load(name), BART_CLASSES["bart"].from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sources = tokenizer(articles).input_ids
    assert [ours.encode(article, True) for article in articles] == sources
    result = assert_same_generation(ours, theirs, sources, **options)
    best = [row[0] for row in result.sequences]
    assert [row[0] for row in result.texts] == tokenizer.batch_decode(best, True)


def test_bart_large_cnn_briefly():
    assert_same_summaries([" ".join(SENTENCES[:3])], min_new_tokens=8, max_new_tokens=12)


@pytest.mark.skipif("ARTICLES" not in os.environ, reason="slow; name a text file in ARTICLES")
def test_bart_large_cnn_with_its_own_settings():
    """The file has an article on each line."""
    articles = Path(os.environ["ARTICLES"]).read_text("utf-8").splitlines()
    assert articles
    assert_same_summaries(articles)
