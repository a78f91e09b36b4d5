"""An export in C answers as it does in Python, under the same options."""

import ctypes
import itertools
import os
import threading

import paddle
import pytest

import paddle_fast as pf
from tests.support import c_api, decoders, encoder_decoders, recorded, tiny
from tests.support.c_api import FORMAT_2

OVERRIDES = [
    {},
    {"num_beams": 1},
    {"num_beams": 3},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5},
    {"num_return_sequences": 2, "seed": 1},
    {"num_return_sequences": 9},
    {"do_sample": False, "repetition_penalty": 1.4, "presence_penalty": 0.3},
    {"do_sample": True, "seed": 2**64 - 1},
    {"do_sample": True, "seed": 3, "num_return_sequences": 3, "top_k": 0, "temperature": 1.7},
    {"do_sample": True, "seed": 4, "top_p": 0.8, "min_p": 0.05},
    {"do_sample": True, "num_beams": 2},
    {"do_sample": False, "top_p": 0.5},
    {"do_sample": False, "seed": 5},
    {"do_sample": False, "temperature": 1, "top_k": 0, "top_p": 1.0, "min_p": 0},
    {"num_beams": 1, "length_penalty": 1},
    {"num_beams": 2, "length_penalty": 0},
    {"max_new_tokens": 3, "no_repeat_ngram_size": 1},
    {"max_new_tokens": 25, "min_new_tokens": 23},
    {"max_new_tokens": 2, "min_new_tokens": 3},
    {"max_new_tokens": 5000, "min_new_tokens": 1},
]


def llama(folder, **generation):
    decoders.save("llama", folder, max_position_embeddings=40, pad_token_id=0)
    decoders.edit_config(folder, file="generation_config.json", **generation)
    return folder


def bart(folder):
    encoder_decoders.save_bart(folder, "bart")
    return folder


MODELS = {
    "v1": (tiny.write_folder, {"stop_strings": "w6 w"}),
    "v2": (lambda f: tiny.write_folder(f, beam_search_version="v2", use_rel_len=True), {}),
    "forced": (tiny.write_folder, {"force_words_ids": [[9, 4]], "num_return_sequences": 3}),
    "llama": (lambda f: llama(f, max_length=12), {}),
    "lacking": (lambda f: llama(f, typical_p=0.5), {"num_beams": 2, "early_stopping": True}),
    "sampling": (llama, {"do_sample": True, "top_k": 5, "num_return_sequences": 2}),
    "bart": (bart, {}),
    "unimo": (lambda _: recorded.FOLDER / "nlp2-unimo", {"max_new_tokens": 6}),
}


def outcome(call):
    try:
        return call()
    except ValueError:
        return "refused"


@pytest.mark.parametrize("name", MODELS)
def test_overrides_act_or_are_refused_as_in_python(name, tmp_path):
    make, exported = MODELS[name]
    pf.export(pf.load(make(tmp_path / "model")), tmp_path / "out", **exported)
    python, answered = pf.load(tmp_path / "out"), 0

    def in_python(row, options):
        out = python.generate([row], **options)
        return [
            f[0] for f in (out.sequences, out.log_probabilities, out.scores, out.finish_reasons)
        ]

    with c_api.Model(tmp_path / "out") as model:
        rows = [[5, 9, 3, 12, 7], [0, 0, 8, 0, 4], [6, 11, 0]]
        for row, options in itertools.product(rows, OVERRIDES):
            samples = exported.get("do_sample") and options.get("num_beams", 1) == 1
            if options.get("do_sample", samples):
                options = {"seed": 0, **options}
            due = outcome(lambda: in_python(row, options))  # noqa: B023
            found = outcome(lambda: model.generate(row, c_api.as_text(options)))  # noqa: B023
            assert found == due, (row, options)
            answered += due != "refused"
        tokens, seed = [], {"seed": 1} if "do_sample" in exported else {}
        due = outcome(lambda: [(t.id, t.log_probability) for t in python.stream([rows[0]], **seed)])
        found = outcome(
            lambda: model.generate(
                rows[0], c_api.as_text(seed), lambda *token: tokens.append(token)
            )
        )
    assert answered >= 12
    assert due == "refused" == found or due == tokens == [
        *zip(found[0][0], found[1][0], strict=True)
    ]


@pytest.fixture
def model():
    with c_api.Model(FORMAT_2, "threads=1  draft=0") as opened:
        yield opened


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], "", "empty"),
        ([5, 60], "", "60"),
        ([5, -1], "", "-1"),
        ([5] * 66, "", "66 tokens; the model has positions for 65"),
        ([5], "beams=2", "'beams' is not an option; the options are max_new_tokens"),
        ([5], "num_beams=two", "num_beams is two; it must be an integer from 1"),
        ([5], "num_beams=2 num_beams=3", "gives 'num_beams' twice"),
        ([5], "do_sample=1 top_p=0,9", "top_p is 0,9; it must be a finite number"),
        ([5], "do_sample=1 top_p=2", "top_p is 2"),
        ([5], "length_penalty=1", "length_penalty=1 would have no effect"),
        ([5], "do_sample=1 num_return_sequences=200000000", "PADDLE_FAST_MAX_MEGABYTES"),
    ],
)
def test_bad_request_is_named_and_the_next_one_works(model, ids, options, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        model.generate(ids, options)
    assert model.generate(tiny.ROWS[0], " \tnum_return_sequences=4\n")[0] == tiny.HYPOTHESES[0]


def test_null_arguments_are_errors_or_ignored(model):
    core, handle, one = model.core, ctypes.c_void_p(), ctypes.c_int64(1)
    assert core.pf_api_version() == 1
    statuses = [
        core.pf_folder_check(None),
        core.pf_model_open(None, None, ctypes.byref(handle)),
        core.pf_model_open(bytes(FORMAT_2), None, None),
        core.pf_model_submit(None, None, one, None, None, None, ctypes.byref(handle)),
        core.pf_model_submit(model.handle, None, one, None, None, None, ctypes.byref(handle)),
        core.pf_request_wait(None, None, None),
    ]
    assert statuses == [1] * 6
    for ignores in (core.pf_request_cancel, core.pf_request_free, core.pf_model_close):
        ignores(None)
    with pytest.raises(ValueError, match="'device' is not an option of a model"):
        c_api.Model(FORMAT_2, "device=gpu")


def test_each_thread_has_its_own_error(model):
    with pytest.raises(ValueError):
        model.generate([5], "mine=1")
    other = threading.Thread(target=outcome, args=[lambda: model.generate([5], "theirs=1")])
    other.start()
    other.join()
    assert b"'mine'" in model.core.pf_last_error()


def test_callback_cancels_and_timeout_ends(model):
    tokens, row = [], max(range(len(tiny.ROWS)), key=lambda row: len(tiny.GREEDY[row]))

    def take_two(token, _):
        tokens.append(token)
        return len(tokens) == 2

    with c_api.Request(model, tiny.ROWS[row], "", take_two) as request:
        for _ in range(2):
            with pytest.raises(InterruptedError, match="cancelled"):
                request.wait()
    assert tokens == tiny.GREEDY[row][:2]
    for on_token in (None, take_two):
        with c_api.Request(model, tiny.ROWS[row], "timeout_ms=0", on_token) as request:
            for _ in range(2):
                with pytest.raises(TimeoutError):
                    request.wait()
                request.cancel()


def test_output_limit_is_that_of_the_call_and_not_of_the_export(tmp_path, monkeypatch):
    decoders.save("llama", tmp_path / "model", max_position_embeddings=400)
    lengths = {"max_new_tokens": 300, "min_new_tokens": 300}
    decoders.edit_config(tmp_path / "model", file="generation_config.json", **lengths)
    monkeypatch.setenv("PADDLE_FAST_MAX_OUTPUT", "280")
    pf.export(pf.load(tmp_path / "model"), tmp_path / "out")
    with c_api.Model(tmp_path / "out") as model:
        for limit, length in [(260, 260), (1000, 300)]:
            monkeypatch.setenv("PADDLE_FAST_MAX_OUTPUT", str(limit))
            assert len(model.generate([5, 6])[0][0]) == length


def test_requests_outlive_their_model_and_keep_their_results():
    with c_api.Model(FORMAT_2) as model:
        requests = [c_api.Request(model, row) for row in tiny.ROWS]
    requests[0].cancel()
    with requests[0], pytest.raises(InterruptedError):
        requests[0].wait()
    for request, best in zip(requests[1:], tiny.BEST[1:], strict=True):
        with request:
            assert request.wait()[0] == best
            request.cancel()
            assert request.wait()[0] == best


def test_samples_differ_without_a_seed(model):
    options = "do_sample=1 temperature=50 min_new_tokens=12"
    assert model.generate([5], options)[0] != model.generate([5], options)[0]


def test_forked_child_opens_its_own_model(model):
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(InterruptedError, match="forked"):
                model.generate(tiny.ROWS[0])
            model.__exit__()
            os._exit(c_api.Model(FORMAT_2).generate(tiny.ROWS[0])[0] != tiny.BEST[0])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_decoder_of_a_memory_is_refused(tmp_path):
    decoder = paddle.nn.Transformer(8, 2, 1, 1, 8).decoder
    parts = {"word_embedding": paddle.nn.Embedding(9, 8), "head": paddle.nn.Linear(8, 9)}
    search = pf.FasterGenerator(decoder, **parts)
    search.eval()
    pf.export(search, tmp_path / "out")
    with pytest.raises(ValueError, match="holds a traced layer or a FasterGenerator"):
        c_api.Model(tmp_path / "out")
