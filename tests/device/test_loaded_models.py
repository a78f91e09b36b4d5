"""`load`, streams, chat, the command and exports, against PaddleNLP and transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from custom_ops import build
from paddle_fast.base._tensors import dtype_name
from paddle_fast.cli._main import main
from paddle_fast.generation import _sources, _stream
from tests.device.sentences import BEAM, GREEDY, ROWS, SOURCES, best
from tests.support import tiny
from tests.support.batches import state
from tests.support.commands import command, translated
from tests.support.devices import device_of, on
from tests.support.graphs import run_without_the_package
from tests.support.processes import python

TEXT = "\n".join(map(tiny.text, ROWS))


def test_the_default_is_16_bits_on_paddles_device(tiny_folder):
    model = pf.load(tiny_folder)
    largest = max(model._loaded.weights, key=lambda weight: weight.size)
    assert (device_of(largest), dtype_name(largest)) == (paddle.get_device(), "float16")
    assert best(model.generate(on("pinned", SOURCES), on(None, SOURCES != 0)).sequences) == BEAM


def test_a_stream_of_one_step_at_a_time(tiny_folder, monkeypatch):
    monkeypatch.setattr(_stream, "_READ_MS", 0)
    tokens = list(pf.load(tiny_folder).stream(ROWS))
    assert [[token.id for token in tokens if token.row == row] for row in range(3)] == GREEDY


def test_threads_and_futures_share_a_batch(tiny_folder, second):
    model = pf.load(tiny_folder, device=second)
    cancelled = model.submit(ROWS * 9, min_new_tokens=24)
    future = model.submit(ROWS)
    assert cancelled.cancel()
    with ThreadPoolExecutor(3) as pool:
        greedy = pool.map(lambda row: model.generate([row], num_beams=1).sequences[0][0], ROWS)
        assert list(greedy) == GREEDY
    assert best(future.result().sequences) == BEAM
    assert state(model)["pages"] == 0


def test_chat_keeps_its_cache_from_turn_to_turn(tmp_path, capsys):
    transformers, torch = map(pytest.importorskip, ["transformers", "torch"])
    from tests.support import text_folders as t

    theirs = t.save_chat_model(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    chat, replies = pf.load(tmp_path, "float32").conversation(), []
    for text in ("the house", "is"):
        messages = [*chat.messages, {"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = theirs.generate(torch.tensor([ids]), max_new_tokens=3)[0, len(ids) :]
        replies.append(chat.generate(text, max_new_tokens=3))
        assert replies[-1].sequences == [[expected.tolist()]]
    capsys.readouterr()
    flags = ["--chat", "--max-new-tokens", "3", "--precision", "float32"]
    main(["generate", str(tmp_path), "the house", *flags])
    assert capsys.readouterr().out == replies[0].texts[0][0] + "\n"


def test_the_command(tiny_folder, second):
    done = command("translate", tiny_folder, "--device", second, text=TEXT)
    assert done.stdout.splitlines() == list(map(tiny.text, BEAM)), done.stderr


def test_a_waiting_line_takes_the_place_of_one_that_has_ended(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(_sources, "_LIVE_BEAMS", 2)
    found = translated(tiny_folder, TEXT, tmp_path, "--beam-size", "1")
    assert found == list(map(tiny.text, GREEDY))


@pytest.mark.parametrize("exporter", ["cpu", None])
def test_an_export_runs_without_the_package(tiny_folder, tmp_path, exporter):
    pf.export(pf.load(tiny_folder, device=exporter), tmp_path / "out", num_beams=1)
    batch = {"input_ids": SOURCES.tolist(), "attention_mask": np.sign(SOURCES).tolist()}
    results = run_without_the_package(tmp_path / "out", [batch])
    assert [best(ids) for ((ids, _, _),) in results] == [GREEDY] * 3
    assert best(pf.load(tmp_path / "out").generate(ROWS).sequences) == GREEDY


WITHOUT_CUDA = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])  # The ops take the first core of that name.
import paddle_fast as pf
try:
    pf.load("a model that is never looked for")
except ValueError as error:
    print(error)
print(pf.load(sys.argv[2], device="cpu").generate(eval(sys.argv[3])).sequences[0][0])
"""


def test_a_build_without_cuda_says_so_at_load(tiny_folder, tmp_path):
    build.link(build.cpu_units(with_cuda=False), tmp_path / build.LIBRARY, [])
    done = python(WITHOUT_CUDA, tmp_path / build.LIBRARY, tiny_folder, ROWS[:1], cwd="/")
    error, *_, answer = done.stdout.splitlines()
    assert error.startswith(f"device is '{paddle.get_device()}', but paddle_fast was built without")
    assert 'pass device="cpu"' in done.stdout
    assert answer == str(BEAM[0])
