"""Ctrl-C, other signals, and the end of the process, while an op runs."""

import subprocess
import sys

import pytest

from tests.support import text_folders as t
from tests.support.encoder_decoders import save_t5


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("interruption")
    save_t5(root / "t5")
    t.save_chat_model(root / "llama")
    # A prompt is not attended to in the last layer, so one layer would read any prompt at once.
    t.save_model(root / "llama", "llama", num_hidden_layers=2, max_position_embeddings=32768)
    return root


@pytest.mark.parametrize(
    "cases",
    [
        "models conversation own_loop swap exports",
        "handlers fork other_threads sleeping_caller daemon_threads",
    ],
)
def test_an_op_ends_early_and_everything_stays_usable(root, cases):
    line = [sys.executable, "-m", "tests.support.interruption_job", root, *cases.split()]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
