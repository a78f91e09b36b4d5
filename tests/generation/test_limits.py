"""Input past a stated limit is refused before any work, and each limit can be moved."""

import contextlib
import tracemalloc

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from paddle_fast.cli._main import main
from paddle_fast.generation import _decoding
from tests.support import text_folders as t
from tests.support import tiny
from tests.support.encoder_decoders import save_t5


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    """It has no position table to set a limit of its own."""
    folder = tmp_path_factory.mktemp("t5")
    save_t5(folder)
    return pf.load(folder)


@contextlib.contextmanager
def within_10_megabytes():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["inputs", "prefix_ids"])
def test_row_of_100_000_tokens_among_short_ones(t5, name):
    rows = {"inputs": [[5, 1]] * 3000, "prefix_ids": [[]] * 3000}
    rows[name][7] = [5] * 100_000
    message = rf"{name}\[7\] has 100000 tokens; the limit is 32768"
    with within_10_megabytes(), pytest.raises(ValueError, match=message):
        t5.generate(**rows)  # Padded, the rows would be 2.4 GB.
    assert len(t5.generate([[5, 1]], min_new_tokens=3, max_new_tokens=3).sequences[0][0]) == 3


def test_memory_of_one_call(tiny_folder, monkeypatch):
    model = pf.load(tiny_folder)
    # Each step adds 1 kB for each beam that goes on.
    options = {"num_beams": 128, "max_new_tokens": 60}
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "1")
    with pytest.raises(MemoryError, match=r"least 2 MB; the limit is 1, .*_MAX_MEGABYTES raises"):
        model.generate([[7, 1]] * 16, min_new_tokens=60, **options)
    assert model.generate(tiny.ROWS[1]).sequences == [[[6, 1]]]
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "3")  # The 16 rows fit only a few at a time.
    assert model.generate([[7, 1]] * 16, **options).texts == [["w6"]] * 16


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([[5, 1]], {"num_return_sequences": 10**6, "top_k": [5]}, "logits of 1000000 draws"),
        ([[5] * 3000], {"num_return_sequences": 3000}, "3000 copies of the inputs"),
        ([[5, 1]] * 3000 + [[5] * 3000], {}, "3001 rows, padded to 3000 tokens"),
    ],
    ids=["draws", "copies", "padding"],
)
def test_inputs_are_not_multiplied_past_the_memory(t5, monkeypatch, inputs, options, message):
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "50")
    with within_10_megabytes(), pytest.raises(MemoryError, match=f"{message}.* the limit is 50"):
        t5.generate(inputs, do_sample=True, **options)


@pytest.mark.parametrize(
    ("variable", "default", "arguments"),
    [
        ("PADDLE_FAST_MAX_SOURCE", 32768, lambda n: {"inputs": np.full((1, n), 5)}),
        ("PADDLE_FAST_MAX_SOURCE", 32768, lambda n: {"inputs": [[5] * n]}),
        ("PADDLE_FAST_MAX_OUTPUT", 32768, lambda n: {"max_new_tokens": n}),
        ("PADDLE_FAST_MAX_BEAMS", 1024, lambda n: {"num_beams": n}),
    ],
    ids=["tensor", "list", "output", "beams"],
)
def test_limit_is_exact_and_moves(t5, monkeypatch, variable, default, arguments):
    def generate(n):
        return t5.generate(**{"inputs": [[5, 1]], "max_new_tokens": 2, **arguments(n)})

    expected = generate(9)
    with pytest.raises(ValueError, match=f"{default + 1} .*limit is {default}, which {variable} "):
        generate(default + 1)
    monkeypatch.setenv(variable, "8")
    with pytest.raises(ValueError, match=r"9 .*limit is 8"):
        generate(9)
    monkeypatch.setenv(variable, "9")
    assert generate(9) == expected
    monkeypatch.setenv(variable, "many")
    with pytest.raises(ValueError, match=f"{variable} is many; it must be an integer"):
        generate(9)


def test_limits_can_be_raised_above_their_defaults(t5, monkeypatch):
    expected = t5.generate([[5, 1]], num_beams=37, max_new_tokens=2).sequences  # Exhaustive.
    monkeypatch.setenv("PADDLE_FAST_MAX_BEAMS", "1100")
    assert t5.generate([[5, 1]], num_beams=1100, max_new_tokens=2).sequences == expected
    monkeypatch.setenv("PADDLE_FAST_MAX_OUTPUT", "40000")
    ended = t5.generate([[5, 1]], max_new_tokens=40000, prefix_ids=[4], stop_words_ids=[[4]])
    assert ended.sequences == [[[4]]]


def test_layers_have_the_same_limit():
    encoder = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(8, 2, 8), 1)
    encoder.eval()
    with pytest.raises(ValueError, match="100000 positions; the limit is 32768"):
        pf.accelerate(encoder)(paddle.zeros([1, 100_000, 8]))


@pytest.fixture
def chat_folder(tmp_path):
    t.save_chat_model(tmp_path)
    return tmp_path


def test_caches_of_a_conversation_and_of_the_own_loop(chat_folder, monkeypatch):
    model = pf.load(chat_folder)
    chat = model.conversation()
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "1")
    # A token's keys and values are 2 x 2 heads x 10 floats, or 160 bytes.
    with pytest.raises(MemoryError, match=r"1 row\(s\) of 8192 tokens need at least 2 MB"):
        model.setup_caches(1)
    with pytest.raises(MemoryError, match="need at least 2 MB"):
        chat.generate("the", max_new_tokens=7000, min_new_tokens=7000)
    # A reply takes only the memory of the tokens that it comes to.
    assert chat.generate("the", max_new_tokens=7000, prefix_ids=[2]).sequences == [[[2]]]


def test_long_default_length_under_a_small_limit(chat_folder, monkeypatch, capfd):
    t.write(chat_folder, generation_config={"max_length": 131072, "eos_token_id": 2})
    model = pf.load(chat_folder)
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "1")
    with pytest.raises(MemoryError, match=r"generation_config\.json, and max_new_tokens overrides"):
        model.generate(["a"] * 40)
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "20")
    assert model.generate(["a"] * 40, prefix_ids=[3 + ord("x"), 2]).texts == [["x"]] * 40
    (chat_folder / "in").write_text("a\n" * 40)
    flags = ["--input", str(chat_folder / "in"), "--prefix-ids", f"{3 + ord('x')},2"]
    main(["translate", str(chat_folder), "--prefix", "", *flags])
    assert capfd.readouterr().out == "x\n" * 40


def test_attentions_are_refused_before_the_generation(t5, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "20")
    monkeypatch.setattr(_decoding, "Run", None)
    with pytest.raises(MemoryError, match="of 900 new tokens, for output_attentions=True"):
        t5.generate([[5] * 900], max_new_tokens=900, output_attentions=True)


def test_huge_text_is_not_tokenised(chat_folder, capsys):
    model, text = pf.load(chat_folder), "the house " * 200_000
    for call in [
        lambda: model.generate(["a", text]),
        lambda: model.score("a", text),
        lambda: model.conversation().generate(text),
    ]:
        with pytest.raises(
            ValueError, match=r"has 20000\d\d characters; the limit is 32768 tokens"
        ):
            call()
    (chat_folder / "in").write_text(f"a\n{text}\n")
    with pytest.raises(SystemExit):
        main(["translate", str(chat_folder), "--prefix", "", "--input", str(chat_folder / "in")])
    assert "line 2 has 2000000 characters" in capsys.readouterr().err
