"""Tiny vocabularies and awkward strings. It avoids transformers, which PaddleNLP's pins break."""

import base64
import functools
import io
import json
import pickle
import random

import sentencepiece
import tokenizers

from paddle_fast.base._config import Config
from paddle_fast.formats._exported import _read_tokenizer
from paddle_fast.text._auto_tokenizer import read_folder_tokenizer
from paddle_fast.text._tokenizer import REPLACEMENT, Detokenizer
from tests.support import SENTENCES

CHINESE = ["今天天气很好\uff0c我们去公园散步。", "飞桨是一个深度学习框架\uff01", "缓存很大\uff1f"]
BILINGUAL = (*SENTENCES, *CHINESE * 3, *["In 2019, 19, it's 3.5 (or -4)."] * 9, "\u2582 \u2583")

_PARTS = [
    *" ".join(SENTENCES).split()[:30],
    *[" "] * 20,
    *["  ", "\n", "\n\n", "\t", "\r\n", "\xa0", "\u3000", "\u2581", "\u200b", "\ufffd", "\x00"],
    *["é", "e\u0301", "Österreich", "缓存", "🌶", "ﬁ", "①"],
    *["12345", " .", " ,", " n't", " ' ", "'s"],
    *["<s>", "</s>", "<unk>", "<pad>", "<mask>", "<bos>", "<eos>", "<extra_id_0>", "<extra_id_99>"],
    *["<|im_end|>", "<|endoftext|>", "<b>", "<new>", "covid", ">>de<<", "<", "</", "s>"],
]
MORE_PARTS = [
    *[*CHINESE, "今天", "天气", "\uff0c", "。", "\u201c", "\u2014", "\uff21", "²", "$", "(", "-"],
    *["2019,", "19,", "3.5", "it's ", "``", "COVID", "</S>", "de_DE", "deu_Latn", "__de__"],
    *["[SEP]", "[CLS]", "<eod>", "<mask_1>", "<|eot_id|>"],
]


def generated_strings(count, more=()):
    draw = random.Random(0)
    return ["".join(draw.choices([*_PARTS, *more], k=draw.randrange(9))) for _ in range(count)]


def write(folder, **files):
    """Each keyword is the stem of a JSON file."""
    for stem, values in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(values))


@functools.cache
def trained_pieces(sentences=tuple(SENTENCES), **settings):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=file, minloglevel=2, **settings
    )
    return file.getvalue()


def bilingual_pieces(path, size=150, **settings):
    """Writes a SentencePiece model, and returns its pieces."""
    settings = {"character_coverage": 1.0, "hard_vocab_limit": False, **settings}
    path.write_bytes(trained_pieces(BILINGUAL, vocab_size=size, **settings))
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return [model.id_to_piece(i) for i in range(len(model))]


def bilingual_bytes(folder, special=("<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>")):
    """Writes vocab.json and merges.txt."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(BILINGUAL, 400, 1, False, special_tokens=list(special))
    tokenizer.save_model(str(folder))
    return tokenizer


def tiktoken_ranks(folder):
    """Writes Llama 3's tokenizer.model."""
    ids = bilingual_bytes(folder, special=()).get_vocab()
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(letter) for letter in alphabet if ord(letter) < 256]
    byte_of = dict(zip(alphabet, visible + sorted({*range(256)} - {*visible}), strict=True))
    tokens = (bytes(map(byte_of.get, token)) for token in sorted(ids, key=ids.get))
    lines = (f"{base64.b64encode(token).decode()} {i}\n" for i, token in enumerate(tokens))
    (folder / "tokenizer.model").write_text("".join(lines))


def bilingual_words():
    """Returns a vocabulary such as BERT's, with some Chinese words of two characters."""
    tokenizer = tokenizers.BertWordPieceTokenizer()
    tokenizer.train_from_iterator(BILINGUAL, 220, 1, show_progress=False, special_tokens=[])
    return [*sorted(tokenizer.get_vocab()), "今天", "天气", "The"]


def read_tokenizer(folder, family, paddle_library=False):
    write(folder, config={"model_type": family})
    return read_folder_tokenizer(Config(folder / "config.json"), paddle_library)


def copies(tokenizer, folder):
    """Returns the tokenizer as a pickle keeps it, and as an export does."""
    folder.mkdir()
    saved = json.loads(json.dumps(tokenizer.save(folder)))
    return pickle.loads(pickle.dumps(tokenizer)), _read_tokenizer(folder, **saved)


def assert_streams_add_up(tokenizer, outputs):
    """Checks the outputs, and any ids at all, also beyond the vocabulary."""
    draw, pool = random.Random(0), [*range(700), *(i for ids in outputs for i in ids)]
    drawn = [[draw.choices(pool, k=draw.randrange(1, 7)) for _ in range(2)] for _ in outputs]
    for prompt, ids in [*(([], ids) for ids in outputs), *drawn]:
        stream = Detokenizer(tokenizer, prompt)
        pieces = [stream.add(token, last=i == len(ids)) for i, token in enumerate(ids, 1)]
        assert "".join(pieces) == tokenizer.decode(ids, prompt), (prompt, ids)


def assert_bytes_spell(tokenizer, text):
    """Checks the table in which stop strings are looked for. Spaces may depend on the context."""
    ids = tokenizer.encode_output(text)
    table = tokenizer.token_bytes(max(ids) + 700)
    spelled = b"".join(table[i] for i in ids).decode()
    assert REPLACEMENT not in spelled
    assert spelled.replace(" ", "") == tokenizer.decode(ids).replace(" ", "")
