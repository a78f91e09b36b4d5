"""Decoder-only models: prompts, chat messages, streams and conversations."""

import shutil

import numpy as np
import paddle
import pytest
import transformers

import paddle_fast as pf
from paddle_fast.generation import _stream
from tests.support import SMOL, byte_llama, decoders, tiny
from tests.support.batches import state
from tests.support.byte_llama import TEMPLATE, user
from tests.support.hugging_face import assert_same_generation
from tests.support.ids import trimmed

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "How do I reverse a list in Python?",
    "Translate 'good morning' into Spanish.",
    "Name three fruits, each with an emoji.",
    "What is 12 times 12?",
    "Explain gravity to a child.",
    "Wie heißt die größte Stadt Österreichs?",
    "请用中文问好。",
    "Give me a recipe for pancakes.",
]
OPENINGS = [
    "Once upon a time",
    "def fibonacci(n):\n",
    "The",
    "1, 2, 3, 5, 8,",
    "Dear Sir or Madam,\n\n",
    "In 1969, the first humans",
    "Les misérables est un roman de",
    "SELECT name FROM",
    "Water boils at",
    "Q: Why is the sky blue?\nA:",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return byte_llama.save(tmp_path_factory.mktemp("bytes"))


@pytest.fixture(scope="module")
def model(folder):
    return pf.load(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def smol():
    return pf.load(SMOL)


def chat_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("count", "tokens"), [(1, 12), pytest.param(10, 40, marks=pytest.mark.stress)]
)
def test_smollm2_equals_transformers(smol, count, tokens):
    theirs, tokenizer = decoders.read(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    chats = [[user(question)] for question in QUESTIONS[:count]]
    prompts = [chat_ids(tokenizer, chat) for chat in chats] + tokenizer(OPENINGS[:count]).input_ids
    result = assert_same_generation(smol, theirs, prompts, max_new_tokens=tokens)
    assert smol.generate(chats + OPENINGS[:count], max_new_tokens=tokens) == result
    made = [row[0] for row in result.sequences]
    expected = tokenizer.batch_decode(made, skip_special_tokens=True)
    assert [row[0] for row in result.texts] == expected
    options = {"stop_strings": "ance i", "max_new_tokens": tokens}
    stopped = assert_same_generation(smol, theirs, prompts[:1], tokenizer, **options)
    assert stopped.texts == [["The capital of France is"]]


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_rows_of_2_and_600_tokens_equal_their_solo_runs(tmp_path, family):
    theirs, ours = decoders.save(family, tmp_path), pf.load(tmp_path)
    ids, options = decoders.tokens(3, 600), {"max_new_tokens": 6, "repetition_penalty": 1.3}
    mask = np.ones_like(ids)
    mask[0, 2:] = mask[2, :-2] = 0
    rows = [row[kept == 1].tolist() for row, kept in zip(ids, mask, strict=True)]
    for beams in (1, 2):
        assert_same_generation(ours, theirs, rows, num_beams=beams, **options)
        together = ours.generate(ids, mask, num_beams=beams, **options)
        for row, prompt in enumerate(rows):
            alone = ours.generate(prompt, num_beams=beams, **options)
            assert alone.sequences[0] == together.sequences[row]
            assert alone.log_probabilities[0] == together.log_probabilities[row]


def test_a_long_prompt_gets_no_logits_but_its_last(tmp_path, monkeypatch):
    """Those of all its tokens would take 120 MB, and its feed-forward in one pass 48 MB."""
    sizes = {"vocab_size": 10_000, "intermediate_size": 4000, "num_hidden_layers": 1}
    theirs, prompt = decoders.save("llama", tmp_path, **sizes), decoders.tokens(1, 3000).tolist()
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "30")
    assert_same_generation(pf.load(tmp_path), theirs, prompt, max_new_tokens=2)


def test_limits_count_the_prompt(tmp_path):
    theirs = decoders.save("llama", tmp_path, max_position_embeddings=12, eos_token_id=None)
    model = pf.load(tmp_path)
    assert model.generate([[5] * 3, [5] * 11]).lengths == [[9], [1]]
    assert model.generate([[5] * 3, [5] * 11], max_new_tokens=[9, 1]).lengths == [[9], [1]]
    with pytest.raises(
        ValueError, match=r"3 tokens, and max_new_tokens is 10; .* positions for 12"
    ):
        model.generate([5] * 3, max_new_tokens=10)
    with pytest.raises(ValueError, match="12 tokens, which leaves no room"):
        model.generate([5] * 12)
    theirs.generation_config.max_length = 7
    theirs.generation_config.save_pretrained(tmp_path)
    model = pf.load(tmp_path)
    assert assert_same_generation(model, theirs, [[5] * 3, [5]]).lengths == [[4], [6]]
    assert model.generate([5] * 3, max_new_tokens=9).lengths == [[9]]


def test_a_pad_id_that_ends_turns_stays_in_the_prompt(model):
    prompt = [0, 40, 1, 50]
    assert model.generate(np.array([prompt])) == model.generate(prompt)


def test_messages_go_through_the_template(model, tokenizer):
    chats = [[user("größe <b>")], [{"role": "system", "content": "Be brief."}, user("Hi")]]
    expected = model.generate([chat_ids(tokenizer, chat) for chat in chats], max_new_tokens=5)
    assert model.generate(chats, max_new_tokens=5) == expected
    assert model.generate(chats[1], max_new_tokens=5).sequences == expected.sequences[1:]
    with pytest.raises(ValueError, match="chat template failed: Unknown role robot"):
        model.generate([{"role": "robot", "content": ""}])
    with pytest.raises(TypeError, match=r"inputs\[0\]\[1\] is 'Hi'; a message has a 'role'"):
        model.generate([user("Hi"), "Hi"])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "is unsafe"),
        ("{{ messages.append(1) }}", "is unsafe"),
        ("{% if %}", "chat template failed"),
        ("", "has no chat template"),
    ],
)
def test_a_template_is_confined(folder, tmp_path, template, message):
    for path in folder.iterdir():
        if path.suffix != ".jinja":
            (tmp_path / path.name).symlink_to(path)
    (tmp_path / "chat_template.jinja").write_text(template)
    model = pf.load(tmp_path)
    with pytest.raises(ValueError, match=message):
        model.generate([user("Hi")])
    assert model.generate("Hi", max_new_tokens=1).lengths == [[1]]


def test_a_template_with_a_byte_order_mark_and_crlf(model, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE + "\n", "utf-8-sig", newline="\r\n")
    assert pf.load(tmp_path).score([user("Hi")], ["a"]) == model.score([user("Hi")], ["a"])


def test_stop_strings_end_a_row_at_the_byte_that_completes_them(model, tokenizer):
    forced = tokenizer("aab 𝄞é</s>x", add_special_tokens=False).input_ids
    stops = [["ab"], ["zz", " 𝄞"], ["é</s>"], [], ["xa"]]
    options = {"prefix_ids": forced, "max_new_tokens": len(forced), "eos_token_id": []}
    for beams in (1, 2):
        result = model.generate(["x"] * 5, stop_strings=stops, num_beams=beams, **options)
        assert result.lengths == [[3], [8], [11], [12], [12]]


def test_export(model, tmp_path):
    options = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 30, "stop_strings": list("abcde")}
    pf.export(model, tmp_path, **options)
    expected = model.generate([[user("Hi")], "größe"], seed=5, **options)
    assert pf.load(tmp_path).generate([[user("Hi")], "größe"], seed=5) == expected

    ids, mask = np.array([[9, 0, 40, 41], [0, 50, 51, 52]]), np.array([[0, 1, 1, 1], [1, 1, 0, 0]])
    graph = paddle.jit.load(str(tmp_path / "model"))
    made, lengths, _ = graph(*map(paddle.to_tensor, (ids, mask, [5])))
    assert trimmed(made, lengths) == model.generate(ids, mask, seed=5, **options).sequences
    assert min(lengths.tolist()) < [30]


def test_export_keeps_nothing_of_an_earlier_tokenizer(model, tiny_folder, tmp_path):
    pf.export(model, tmp_path / "out")
    assert len(list(tmp_path.glob("out/tokenizer*.json"))) == 2
    pf.export(pf.load(tiny_folder), tmp_path / "out")
    assert not list(tmp_path.glob("out/tokenizer*.json"))


@pytest.mark.parametrize("read_ms", [0, 1000])
def test_a_stream_adds_up_to_the_generation(model, tiny_folder, monkeypatch, read_ms):
    monkeypatch.setattr(_stream, "_READ_MS", read_ms)
    sampling = {"do_sample": True, "seed": 0, "max_new_tokens": [2, 200, 60]}
    for source, inputs, options in [
        (model, ["a", "größe", [user("Hi")]], sampling),
        (pf.load(tiny_folder), tiny.ROWS, {}),
    ]:
        tokens = list(source.stream(inputs, **options))
        expected = source.generate(inputs, num_beams=1, **options)
        for row, (ids,) in enumerate(expected.sequences):
            own = [token for token in tokens if token.row == row]
            assert [token.id for token in own] == ids
            assert ["".join(token.text for token in own)] == expected.texts[row]
            assert [[token.log_probability for token in own]] == expected.log_probabilities[row]
            assert [token.last for token in own] == [False] * (len(ids) - 1) + [True]
        assert [token.row for token in tokens[: len(inputs)]] == list(range(len(inputs)))


def test_t5_streams_its_spaces():
    tokens = pf.load("google-t5/t5-small").stream("translate English to German: The house is big.")
    assert [token.text for token in tokens] == ["Das", " Haus", " ist", " groß", ".", ""]


def test_a_stream_never_splits_a_character(model, tokenizer):
    forced = tokenizer("é中𝄞 x", add_special_tokens=False).input_ids
    texts = [token.text for token in model.stream("a", prefix_ids=forced, max_new_tokens=11)]
    assert texts == ["", "é", "", "", "中", "", "", "", "𝄞", " ", "x"]


def test_a_stream_works_only_while_it_is_read(model, monkeypatch):
    monkeypatch.setattr(_stream, "_READ_MS", 0)
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "1")
    before = state(model)["runs"]
    stream = model.stream("a", min_new_tokens=300, max_new_tokens=300)
    assert state(model)["runs"] == before
    next(stream), next(stream)
    stream.close()
    assert (state(model)["runs"], state(model)["pages"]) == (before + 2, 0)
    for options in ({"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}):
        with pytest.raises(ValueError, match="is 2; a stream follows one hypothesis"):
            model.stream("a", **options)


def test_a_conversation_computes_only_what_is_new(smol):
    chat, tokenizer = smol.conversation(), transformers.AutoTokenizer.from_pretrained(SMOL)
    first = chat.generate("What is the capital of France?")
    held = len(chat_ids(tokenizer, chat.messages[:1])) + first.lengths[0][0] - 1
    before = state(smol)["prompt_tokens"]
    text = "".join(token.text for token in chat.stream("And of Italy?", max_new_tokens=8))
    new = len(chat_ids(tokenizer, chat.messages[:3])) - 1 - held
    assert state(smol)["prompt_tokens"] - before == new + held % 8  # Only whole pages are kept.
    assert [message["content"] for message in chat.messages[1::2]] == [first.texts[0][0], text]
    assert smol.generate(chat.messages[:3], max_new_tokens=8).texts == [[text]]


def test_a_conversation_equals_generate_whatever_befalls_it(model, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_PREFIX_MEGABYTES", "0")
    chat = model.conversation([{"role": "system", "content": "Be brief."}])

    def turn(text, tokens=6):
        """Returns how many of the prompt's tokens were not read."""
        expected = model.generate(messages := [*chat.messages, user(text)], max_new_tokens=tokens)
        before = state(model)["prompt_tokens"]
        assert chat.generate(text, max_new_tokens=tokens) == expected
        return len(model.encode(messages)) - 1 - (state(model)["prompt_tokens"] - before)

    assert turn("One") == 0
    assert turn("Two", 60) > 20
    del chat.messages[-2:]
    assert turn("Two") > 20
    chat.messages[0]["content"] = "Be briefer."
    assert turn("Three") == 8

    left = chat.stream("Four", max_new_tokens=30, min_new_tokens=30)
    shown = "".join(next(left).text for _ in range(5))
    assert chat.messages[-2:] == [user("Four"), {"role": "assistant", "content": shown}]
    before, every_token = list(chat.messages), [[t] for t in range(260)]
    for options, message in [
        ({"max_new_tokens": 399}, "positions for 400"),
        ({"num_beams": 2}, "a conversation follows one"),
        ({"max_new_tokens": 5, "bad_words_ids": every_token, "min_new_tokens": 1}, "ban"),
    ]:
        with pytest.raises((ValueError, FloatingPointError), match=message):
            chat.generate("Five", **options)
    assert chat.messages == before
    assert turn("Five") > len(model.encode(before[:-1])) - 16
    with pytest.raises(RuntimeError, match="the next turn began"):
        next(left)
    turn("Six")


def test_a_conversation_needs_a_template(tiny_folder):
    with pytest.raises(ValueError, match="needs a decoder-only model with a chat template"):
        pf.load(tiny_folder).conversation()
