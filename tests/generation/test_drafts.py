"""`load`'s drafts make more tokens in a step, and change no bit of a result."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import paddle_fast as pf
from paddle_fast.cli._main import main
from paddle_fast.generation import _drafts, _stream
from tests.support import byte_llama, decoders, encoder_decoders, tiny
from tests.support.batches import state

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SENTENCES = [
    "The committee will publish its report at the end of next month.",
    "Heavy rain has closed several roads in the north of the country.",
    "Most children learn to read before they are seven years old.",
    "We would like to thank everyone who helped us last year.",
]


@pytest.fixture
def on_the_cpu(on_cuda):
    if on_cuda:
        pytest.skip("a GPU verifies no drafts")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return byte_llama.save(tmp_path_factory.mktemp("llama"))


def has_copy(model):
    return state(model)["has_copy"]


@pytest.fixture
def second_step(monkeypatch):
    """Counts the tokens of a generation's second step, which drafts however long that takes."""
    monkeypatch.setattr(_stream, "stream", lambda run: run)

    def count(model, inputs, **options):
        for _ in range(2):  # A model's first generation gets no copy.
            run = model.stream([inputs], **options)
            _, ((_, second),) = run.read(0), run.read(0)
            run.close()
        return len(second.ids)

    return count


def test_t5_drafts_with_a_copy_by_default(second_step, monkeypatch):
    model = pf.load("google-t5/t5-small")
    sources = [f"translate English to German: {each}" for each in SENTENCES]
    assert sum(second_step(model, source) for source in sources) >= 3 * len(sources)
    found = [model.generate(source, num_beams=1) for source in sources]
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "1")
    assert second_step(model, sources[0]) == 1
    assert found == [model.generate(source, num_beams=1) for source in sources]


@pytest.mark.parametrize("source", ["copy", "model"])
def test_a_trained_translator_takes_its_drafts(tiny_folder, second_step, source):
    model = pf.load(tiny_folder, draft=True if source == "copy" else tiny_folder)
    plain, rows = pf.load(tiny_folder), [row for row in tiny.ROWS if len(row) > 6]
    assert {second_step(plain, row) for row in rows} == {1}
    assert sum(second_step(model, row) for row in rows) >= 3 * len(rows)
    for row, expected in zip(tiny.ROWS, tiny.GREEDY, strict=True):
        result = model.generate([row], num_beams=1)
        assert result.sequences == [[expected]]
        assert result == plain.generate([row], num_beams=1)
    assert model.generate(tiny.ROWS) == plain.generate(tiny.ROWS)


@pytest.mark.parametrize("cache_precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("source", ["copy", "model"])
def test_streams_and_conversations_keep_their_bits(llama, monkeypatch, source, cache_precision):
    def run(model):
        chat, limit = model.conversation(), {"max_new_tokens": 30}
        sampling = {"do_sample": True, "seed": 5, "top_k": 4, "repetition_penalty": 1.3, **limit}
        return [
            model.generate("größe", no_repeat_ngram_size=2, **limit),
            list(model.stream("größe", **sampling)),
            chat.generate("One", **limit),
            list(chat.stream("Two", **sampling)),
            chat.generate("Three", **limit),
        ]

    monkeypatch.setattr(_stream, "_READ_MS", 0)
    draft = True if source == "copy" else llama
    model = pf.load(llama, cache_precision=cache_precision, draft=draft)
    with ThreadPoolExecutor(2) as pool:
        found = [*pool.map(run, [model] * 2), run(pickle.loads(pickle.dumps(model)))]
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "1")
    assert found == [run(model)] * 3


def test_a_long_first_generation_gets_a_copy_on_its_way(tmp_path, monkeypatch):
    """The model has sliding layers, so the copy also keeps to their windows."""
    decoders.save("gemma2", tmp_path)
    model, options = pf.load(tmp_path, draft=True), {"max_new_tokens": 200, "min_new_tokens": 200}
    found = model.generate([[5, 6, 7]], **options)
    assert has_copy(model)
    assert len(found.sequences[0][0]) == 200
    monkeypatch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "1")
    assert found == model.generate([[5, 6, 7]], **options)


def test_a_second_generation_makes_the_copy(llama, monkeypatch):
    model, options = pf.load(llama, draft=True), {"max_new_tokens": 20}
    model.generate(["a", "b"], **options)
    model.generate("a", num_beams=2, **options)
    model.generate("a", **options)
    model.generate("a", max_new_tokens=1)
    with monkeypatch.context() as patch:
        patch.setenv("PADDLE_FAST_TOKENS_PER_STEP", "1")
        model.generate("a", **options)
    monkeypatch.setattr(_stream, "_READ_MS", 0)
    next(stream := model.stream("a", **options))
    assert not has_copy(model)
    list(stream)
    assert has_copy(model)


@pytest.mark.parametrize("limits", [(20, 20), (150,)])
def test_a_conversation_makes_the_copy(llama, limits):
    def run(model):
        chat = model.conversation()
        return [chat.generate("a", max_new_tokens=n, min_new_tokens=n) for n in limits]

    assert run(model := pf.load(llama, draft=True)) == run(pf.load(llama, draft=False))
    assert has_copy(model)


@pytest.mark.parametrize(
    ("precision", "draft", "small", "expected"),
    [
        ("bfloat16", None, False, 1),
        ("bfloat16", None, True, 0),
        ("bfloat16", False, False, 0),
        ("float32", None, False, 0),
        ("int8", None, False, 0),
    ],
)
def test_which_models_get_a_copy(llama, monkeypatch, precision, draft, small, expected):
    if not small:
        monkeypatch.setattr(_drafts, "_FEWEST_BYTES", 0)
    model = pf.load(llama, precision, draft=draft)
    for _ in range(2):
        model.generate("a", max_new_tokens=20)
    assert has_copy(model) == expected


def test_a_model_goes_on_without_a_copy_that_does_not_fit(tmp_path, monkeypatch):
    decoders.save("llama", tmp_path, intermediate_size=1000, num_hidden_layers=16)
    model = pf.load(tmp_path, draft=True)
    monkeypatch.setenv("PADDLE_FAST_MAX_MEGABYTES", "1")
    for _ in range(3):
        assert (
            len(model.generate([[5]], max_new_tokens=20, min_new_tokens=20).sequences[0][0]) == 20
        )
    assert not has_copy(model)


def test_the_copy_leaves_the_memory_limit_to_the_requests(tmp_path):
    decoders.save("llama", tmp_path, intermediate_size=1000, num_hidden_layers=16)
    model = pf.load(tmp_path, draft=True)
    for _ in range(2):
        model.generate([[5]], max_new_tokens=20, min_new_tokens=20)
    assert has_copy(model)
    assert state(model)["bytes"] < 500_000  # The copy has over 1 MB.


def test_an_export_holds_no_copy(tiny_folder, tmp_path, second_step, monkeypatch):
    model = pf.load(tiny_folder, draft=True)
    assert max(second_step(model, row) for row in tiny.ROWS) > 1
    pf.export(model, tmp_path / "drafting")
    pf.export(pf.load(tiny_folder), tmp_path / "plain")
    sizes = [
        {file.name: file.stat().st_size for file in (tmp_path / name).glob("*params")}
        for name in ("drafting", "plain")
    ]
    assert sizes[0] == sizes[1] != {}
    monkeypatch.setenv("HOME", str(tmp_path))
    both = pf.load("~/plain", draft="~/drafting")
    assert max(second_step(both, row) for row in tiny.ROWS) > 1


def test_drafts_that_cannot_serve_are_refused(llama, tiny_folder, tmp_path):
    decoders.save("llama", tmp_path / "fewer")
    encoder_decoders.save_t5(tmp_path / "experts", **encoder_decoders.SWITCH)
    file = byte_llama.save(tmp_path / "shuffled") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] = {
        piece: 259 - i if i > 1 else i for piece, i in tokenizer["model"]["vocab"].items()
    }
    file.write_text(json.dumps(tokenizer))
    for draft, message in [
        (tiny_folder, "draft is an encoder-decoder model; like the model, it must be a decoder-o"),
        (tmp_path / "fewer", "draft has a vocabulary of 67 tokens; it must have the model's 260"),
        (pf.load(tmp_path / "shuffled"), "draft has another text for 256 of the 260 tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            pf.load(llama, draft=draft)
    with pytest.raises(TypeError, match="draft is a int; it must be a Model"):
        pf.load(llama, draft=3)
    with pytest.raises(ValueError, match="at the precision 'int8' the decoder is quantised"):
        pf.load(llama, "int8", draft=True)
    with pytest.raises(ValueError, match="only a model without experts"):
        pf.load(tmp_path / "experts", draft=True)


def test_the_command_takes_a_draft_model(llama, tiny_folder, capsysbinary):
    command = ["generate", str(llama), "a", "--max-new-tokens", "20", "--draft"]
    main([*command, str(llama)])
    expected = pf.load(llama).generate("a", max_new_tokens=20).texts[0][0]
    assert capsysbinary.readouterr().out.decode() == f"{expected}\n"
    with pytest.raises(SystemExit, match="1"):
        main([*command, str(tiny_folder)])
    assert b"draft is an encoder-decoder model" in capsysbinary.readouterr().err
