"""Ids and text against the live library's tokenizers, from the folders that it saves.

Run as a module beside PaddleNLP 3, this records the cases of tests/text/test_paddlenlp.py.
"""

import json
import shutil
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from tests.libraries import library
from tests.support import DATA, SENTENCES
from tests.support import vocabularies as v

paddlenlp = pytest.mark.skipif(library.IS_PADDLEFORMERS, reason="needs PaddleNLP")
paddlenlp_3 = pytest.mark.skipif(not library.IS_PADDLENLP_3, reason="needs PaddleNLP 3")
paddleformers = pytest.mark.skipif(not library.IS_PADDLEFORMERS, reason="needs PaddleFormers")

STRINGS = v.generated_strings(400, v.MORE_PARTS)
PLAIN = {"normalization_rule_name": "identity"}  # The usual table would take 240 kB.
BPE = {**PLAIN, "model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False}
TURNS = {
    "system": "{% if system %}{{ system }}\n{% endif %}<s>",
    "conversation": ["[{{ index }}/{{ length }}] 问: {{ user }}\n", " 答: {{ bot }}</s>\n"],
    "query": "  {% if index %}\nagain {% endif %}[{{ index }}] 问: {{ query }}\n",
}
JINJA = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant\n"


def pieces(**settings):
    def make(folder):
        v.bilingual_pieces(folder / "pieces", **PLAIN | settings)
        return [folder / "pieces"]

    return make


def byte_level(folder):
    v.bilingual_bytes(folder)
    return [folder / "vocab.json", folder / "merges.txt"]


def ranks(folder):
    v.tiktoken_ranks(folder)
    return [folder / "tokenizer.model"]


def lines(folder, words, numbered=True):
    rows = (f"{word}\t{i}\n" if numbered else f"{word}\n" for i, word in enumerate(words))
    (folder / "words").write_text("".join(rows))
    return [folder / "words"]


def pegasus(folder):
    special = ["[PAD]", "[unused1]", "[UNK]", "[unused2]", "[unused3]", "[CLS]", "[SEP]"]
    return lines(folder, special + v.bilingual_words(), numbered=False)


def unimo(folder):
    return lines(folder, ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *v.bilingual_words()])


def plato(folder):
    words = v.bilingual_pieces(folder / "pieces", **PLAIN)[3:]
    special = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>"]
    return [*lines(folder, special + words), folder / "pieces"]


t5, llama = pieces(pad_id=0, eos_id=1, unk_id=2, bos_id=-1), pieces(size=450, **BPE)
gemma = pieces(
    **{"size": 450, "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, **BPE},
    **{"bos_piece": "<bos>", "eos_piece": "<eos>", "user_defined_symbols": "<b>,<mask>"},
    add_dummy_prefix=False,
)
OPT = {"bos_token": "</s>", "eos_token": "</s>", "pad_token": "<pad>", "add_bos_token": True}

# The family, the class, what writes its vocabulary, and its settings.
CASES = {
    "t5": ("t5", "T5", t5, {}),
    "t5-lower": ("t5", "T5", t5, {"do_lower_case": True, "keep_accents": False, "extra_ids": 0}),
    "bart": ("bart", "Bart", byte_level, {}),
    "mbart": ("mbart", "MBart", pieces(), {"src_lang": "de_DE"}),
    "mbart-50": ("mbart", "MBart50", pieces(), {"src_lang": "zh_CN", "tgt_lang": "sl_SI"}),
    "pegasus": ("pegasus", "PegasusChinese", pegasus, {}),
    "pegasus-cased": ("pegasus", "PegasusChinese", pegasus, {"do_lower_case": False}),
    "gpt": ("gpt", "GPT", byte_level, {"add_prefix_space": True}),
    "gpt-chinese": ("gpt", "GPTChinese", pieces(user_defined_symbols="<bod>,<eod>"), {}),
    "opt": ("opt", "GPT", byte_level, OPT),
    "unimo": ("unimo", "UNIMO", unimo, {}),
    "unimo-cased": ("unimo", "UNIMO", unimo, {"do_lower_case": False}),
    "plato": ("unified_transformer", "UnifiedTransformer", plato, {}),
    "plato-lower": ("unified_transformer", "UnifiedTransformer", plato, {"do_lower_case": True}),
    "llama": ("llama", "Llama", llama, {}),
    "llama-ended": ("llama", "Llama", llama, {"add_eos_token": True, "pad_token": "<pad>"}),
    "llama-3": ("llama", "Llama3", ranks, {}),
    "qwen2": ("qwen2", "Qwen2", byte_level, {"additional_special_tokens": ["<|im_end|>"]}),
    "gemma": ("gemma", "Gemma", gemma, {}),
}


def saved(folder, case, change=lambda tokenizer: None, suffix="Tokenizer", **more):
    """Returns our tokenizer and the library's, both read from the folder that it saves."""
    family, name, vocabulary, settings = CASES[case]
    if not hasattr(library.transformers, name + suffix):
        pytest.skip(f"this version has no {name}{suffix}")
    kind = getattr(library.transformers, name + suffix)
    with tempfile.TemporaryDirectory() as own:
        first = kind(*map(str, vocabulary(Path(own))), **settings, **more)
        change(first)
        first.save_pretrained(str(folder))
    return v.read_tokenizer(folder, family, paddle_library=True), kind.from_pretrained(str(folder))


def their_prompt(theirs, text):
    if hasattr(theirs, "gen_encode"):
        return theirs.gen_encode(text, add_start_token_for_decoding=True)
    if hasattr(theirs, "dialogue_encode"):
        options = {"add_start_token_as_response": True, "is_split_into_words": False}
        return theirs.dialogue_encode(text, **options)
    return theirs(text)


def their_text(theirs, ids):
    name = type(theirs).__name__
    if name == "GPTChineseTokenizer":  # Its decode only lists the pieces.
        return theirs.convert_ids_to_string([i for i in ids if i not in theirs.all_special_ids])
    if name == "Llama3Tokenizer":  # Version 3 fails to skip the first special token.
        ids = [i for i in ids if i != theirs.bod_id]
    # The library's decode must be told of this setting, even if the folder has it.
    told = {key: value for key, value in theirs.init_kwargs.items() if key.startswith("clean_up")}
    return theirs.decode(ids, skip_special_tokens=True, **told)


def assert_same(ours, theirs, strings=STRINGS):
    for text in strings:
        ids = their_prompt(theirs, text)["input_ids"]
        assert ours.encode(text) == ids, repr(text)
        if not ours.has_unknown(ids):
            assert ours.decode(ids) == their_text(theirs, ids), repr(text)


@paddlenlp
@pytest.mark.parametrize("case", CASES)
def test_same_ids_and_text(tmp_path, case):
    ours, theirs = saved(tmp_path, case)
    assert_same(ours, theirs)
    for copy in v.copies(ours, tmp_path / "exported"):
        assert_same(copy, theirs, STRINGS[:40])
    v.assert_streams_add_up(ours, [ours.encode(text) for text in STRINGS])
    v.assert_bytes_spell(ours, f"{v.CHINESE[0]} the house")
    assert ours.pad_id == theirs.pad_token_id

    controls = set(theirs.all_special_ids) - {theirs.unk_token_id}
    for text in STRINGS:
        literal, plain = ours.encode_output(text, literal=True), ours.encode_output(text)
        assert not controls & set(literal), repr(text)
        assert literal == plain or "<" in text or "[" in text or "_" in text, repr(text)


@paddlenlp
@pytest.mark.parametrize("case", ["t5", "t5-lower", "bart", "gpt", "llama", "gemma"])
def test_added_tokens(tmp_path, case):
    def add(tokenizer):
        tokenizer.add_tokens(["covid", "<b>"])
        tokenizer.add_special_tokens({"additional_special_tokens": ["<new>"]})

    ours, theirs = saved(tmp_path, case, add)
    assert_same(ours, theirs)
    ids = [*ours.encode_output("the"), theirs.added_tokens_encoder["covid"]] * 2
    assert ours.decode(ids) == their_text(theirs, ids)


@paddlenlp
@pytest.mark.parametrize("case", ["t5", "bart", "mbart", "pegasus", "gpt", "llama", "unimo"])
def test_vocabulary_alone(tmp_path, case):
    _, theirs = saved(tmp_path, case)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        (tmp_path / name).unlink()
    ours = v.read_tokenizer(tmp_path, CASES[case][0], paddle_library=True)
    assert_same(ours, type(theirs).from_pretrained(str(tmp_path)))


@paddlenlp
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("t5", "google-t5/t5-small"),
        ("gpt", "openai-community/gpt2"),
        ("bart", "facebook/bart-large-cnn"),
    ],
)
def test_published_vocabularies(tmp_path, case, name):
    kind = getattr(library.transformers, f"{CASES[case][1]}Tokenizer")
    files = (huggingface_hub.hf_hub_download(name, f) for f in kind.resource_files_names.values())
    kind(*files).save_pretrained(str(tmp_path))
    ours, theirs = v.read_tokenizer(tmp_path, case, True), kind.from_pretrained(str(tmp_path))
    assert_same(ours, theirs, [*SENTENCES, *STRINGS])


@paddlenlp_3
def test_added_tokens_as_qwen2_publishes_them(tmp_path):
    v.bilingual_bytes(tmp_path, special=())
    names = {"<|endoftext|>": True, "<|im_end|>": True, "<new>": True, "covid": False}
    added = [{"content": name, "special": special} for name, special in names.items()]
    settings = {"added_tokens_decoder": dict(enumerate(added, 400)), "eos_token": "<|im_end|>"}
    v.write(tmp_path, tokenizer_config=settings)
    kind, folder = library.transformers.Qwen2Tokenizer, tmp_path / "saved"
    kind.from_pretrained(str(tmp_path)).save_pretrained(str(folder))
    ours, theirs = v.read_tokenizer(folder, "qwen2", True), kind.from_pretrained(str(folder))
    assert_same(ours, theirs)
    ids = [*ours.encode("the"), 400, 401, 402, 403, *ours.encode(" is")]
    assert ours.decode(ids) == their_text(theirs, ids)


@paddlenlp_3
@pytest.mark.parametrize("case", ["llama", "gemma", "gpt", "qwen2"])
def test_fast_classes(tmp_path, case):
    v.bilingual_bytes(tmp_path).save(str(tmp_path / "own.json"))
    kind, folder = getattr(library.transformers, f"{CASES[case][1]}TokenizerFast"), tmp_path / "s"
    kind(tokenizer_file=str(tmp_path / "own.json")).save_pretrained(str(folder))
    assert_same(v.read_tokenizer(folder, case, True), kind.from_pretrained(str(folder)))


@paddlenlp
@pytest.mark.parametrize("case", ["mbart", "mbart-50"])
def test_languages(tmp_path, case):
    ours, theirs = saved(tmp_path, case)
    assert ours.languages.ids == theirs.lang_code_to_id
    view, text = ours.in_languages("ro_RO", "fr_XX"), v.CHINESE[0]
    theirs.set_src_lang_special_tokens("ro_RO")
    assert view.encode(text) == theirs(text)["input_ids"]
    theirs.set_tgt_lang_special_tokens("fr_XX")
    labels = theirs(text)["input_ids"]
    assert view.encode_output(text, whole=True) == (labels[:-1] if case == "mbart" else labels)


@paddlenlp
@pytest.mark.parametrize("case", ["unimo", "plato"])
def test_layout(tmp_path, case):
    ours, theirs = saved(tmp_path, case)
    first, second = v.CHINESE[:2]
    if case == "unimo":
        taught = theirs.gen_encode(first, title=second, target=second)
    else:
        taught = theirs.dialogue_encode([first, second], second, is_split_into_words=False)
    output = ours.encode_output(second, whole=True)
    assert taught["input_ids"][-len(output) :] == output
    for prompt in [taught, *(their_prompt(theirs, text) for text in STRINGS[:20])]:
        types, positions, both_ways = ours.layout(prompt["input_ids"])
        assert (types, positions) == (prompt["token_type_ids"], prompt["position_ids"])
        sees = np.tri(len(types), dtype=bool) | (np.arange(len(types)) < both_ways)
        np.testing.assert_array_equal(prompt["attention_mask"] == 0, sees)
    assert len(ours.encode(first * 99)) > 512  # The library would cut this text short.


def our_chat(ours, messages):
    return ours.encode_parts(ours.controls.split_rendered(ours.chat.render, messages))


@paddlenlp
@pytest.mark.parametrize("case", ["llama", "llama-3", "qwen2", "gemma"])
@pytest.mark.parametrize("template", [TURNS, JINJA], ids=["turns", "jinja"])
def test_chat(tmp_path, case, template):
    if template is TURNS:
        ours, theirs = saved(tmp_path, case, lambda first: first.init_chat_template(TURNS))
    elif library.IS_PADDLENLP_2:
        pytest.skip("version 2 has only its own kind of template")
    else:
        ours, theirs = saved(tmp_path, case, chat_template=JINJA)
    exported = v.copies(ours, tmp_path / "exported")[1]
    for texts in (v.CHINESE[:1], v.CHINESE, ["a ", " b", "c\n", "", "1 < 2"]):
        roles = ("user", "assistant")
        messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]
        given, context = messages, {}
        if template is TURNS:
            given = [texts[i : i + 2] for i in range(0, len(texts), 2)]
            context = {"system": "Be brief."} if texts[1:] else {}
            messages = [{"role": "system", "content": text} for text in context.values()] + messages
        expected = theirs.apply_chat_template(given, context_data=context)["input_ids"]
        assert our_chat(ours, messages) == our_chat(exported, messages) == expected


@paddleformers
@pytest.mark.parametrize("family", ["ernie4_5", "llama"])
def test_paddleformers(tmp_path, family):
    from paddleformers.transformers.ernie4_5.tokenizer import Ernie4_5Tokenizer

    kind = Ernie4_5Tokenizer if family == "ernie4_5" else library.transformers.LlamaTokenizer
    (tmp_path / "own").mkdir()
    v.bilingual_pieces(tmp_path / "own" / "tokenizer.model", 450, **BPE)
    first = kind.from_pretrained(str(tmp_path / "own"), add_bos_token=family == "llama")
    first.add_tokens(["covid"])
    first.chat_template = JINJA
    first.save_pretrained(str(tmp_path))
    ours = v.read_tokenizer(tmp_path, family, paddle_library=True)
    theirs = library.transformers.AutoTokenizer.from_pretrained(str(tmp_path))
    assert_same(ours, theirs)
    messages = [{"role": "user", "content": v.CHINESE[0]}]
    assert our_chat(ours, messages) == theirs.apply_chat_template(messages)["input_ids"]


def record(root):
    shutil.rmtree(root, ignore_errors=True)
    cases, question = {}, [v.CHINESE[0]]
    for case in ["t5", "mbart-50", "pegasus", "opt", "unimo", "llama", "llama-3"]:
        _, theirs = saved(root / case, case, lambda first: first.init_chat_template(TURNS))
        if case != "llama":
            (root / case / "chat_template.json").unlink(missing_ok=True)
        encoded = [(text, their_prompt(theirs, text)["input_ids"]) for text in STRINGS[:25]]
        cases[case] = {"texts": [(text, ids, their_text(theirs, ids)) for text, ids in encoded]}
        if case == "llama":
            ids = theirs.apply_chat_template([question], context_data={})["input_ids"]
            cases[case]["chat"] = [*question, ids]
    (root / "cases.json").write_text(json.dumps(cases, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    record(DATA / "paddlenlp-tokenizers")
