"""Small models with each kind of tokenizer file that transformers reads."""

import json

import sentencepiece
import tokenizers
import transformers

from tests.support import SENTENCES, decoders
from tests.support.vocabularies import trained_pieces, write

VOCABULARY = 520  # This is the models' vocabulary; every tokenizer has fewer tokens.
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
    "{% endfor %}assistant:"
)
LLAMA = {"tokenizer_class": "LlamaTokenizer", "chat_template": CHAT}
_SIZES = {
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
    "bart": {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1}
    | {"encoder_ffn_dim": 2, "encoder_attention_heads": 2}
    | {"decoder_ffn_dim": 2, "decoder_attention_heads": 2},
    "llama": {**decoders.SIZES, "num_hidden_layers": 1},
}
_SIZES |= {"gemma": _SIZES["llama"], "marian": _SIZES["bart"] | {"pad_token_id": 2}}


def save_model(folder, family, **changes):
    start = {} if family in ("llama", "gemma") else {"decoder_start_token_id": 0}
    sizes = {**_SIZES[family], **start, "vocab_size": VOCABULARY, **changes}
    config = transformers.AutoConfig.for_model(family, **sizes)
    kind = transformers.AutoModelForSeq2SeqLM if start else transformers.AutoModelForCausalLM
    model = decoders.randomise(kind.from_config(config))
    model.save_pretrained(folder)
    return model


def t5_pieces(folder):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    (folder / "spiece.model").write_bytes(trained_pieces(vocab_size=80, **ids))


def llama_pieces(folder, **settings):
    bpe = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    (folder / "tokenizer.model").write_bytes(trained_pieces(vocab_size=380, **bpe, **settings))


def save_chat_model(folder, **settings):
    """Writes a Llama with its tokenizer and a chat template, and returns transformers' model."""
    model = save_model(folder, "llama")
    llama_pieces(folder)
    write(folder, tokenizer_config=LLAMA | settings)
    return model


def gemma_pieces(folder):
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "user_defined_symbols": "<mask>,<b>"}
    llama_pieces(folder, add_dummy_prefix=False, **ids, **names)


def marian_pieces(folder):
    for side in ("source", "target"):
        (folder / f"{side}.spm").write_bytes(trained_pieces(vocab_size=80))
    model = sentencepiece.SentencePieceProcessor(model_proto=trained_pieces(vocab_size=80))
    pieces = ["</s>", "<unk>", "<pad>", ">>de<<", *map(model.id_to_piece, range(3, 80))]
    write(folder, vocab={piece: i for i, piece in enumerate(pieces)})


def byte_level_files(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.train_from_iterator(SENTENCES, 330, 1, False, special_tokens=special)
    tokenizer.save_model(str(folder))


def word_pieces(folder):
    tokenizer = tokenizers.BertWordPieceTokenizer()
    tokenizer.train_from_iterator(SENTENCES, 200, 1, show_progress=False)
    tokenizer.save_model(str(folder))


def as_json(older_files, name, **parts):
    """Leaves only a tokenizer.json, with `parts` in place of those that its class would build."""

    def make(folder):
        own = folder / "older"
        own.mkdir()
        older_files(own)
        made = getattr(transformers, name).from_pretrained(own, add_bos_token=True)
        write(folder, tokenizer={**json.loads(made.backend_tokenizer.to_str()), **parts})

    return make


_MARKS_SPACES = [
    {"type": "Prepend", "prepend": "\u2581"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
]
llama_2_json = as_json(
    llama_pieces,
    "LlamaTokenizer",
    normalizer={"type": "Sequence", "normalizers": _MARKS_SPACES},
    pre_tokenizer=None,
)
