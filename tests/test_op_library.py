"""Building and loading the op library. Each case needs a process of its own."""

import os
import subprocess
import sys

import pytest

from paddle_fast.ops import _core, _library

from . import tiny

DECODE = f"""
import sys, paddle, paddle_fast as pf
model = pf.FasterDecoder(**{tiny.ARGUMENTS}, max_out_len=9, decoder_lib=(sys.argv[1:] or [None])[0])
model.load({str(tiny.CHECKPOINT)!r})
print(model(paddle.to_tensor([[7, 1]]))[0].tolist())
"""


def start(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, **{key: str(value) for key, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output(*arguments, **environment):
    return start(*arguments, **environment).communicate()[0]


def test_two_first_uses_at_once_in_an_awkward_folder(tmp_path):
    cache = tmp_path / "naïve 缓存 $HOME"
    for process in [start(DECODE, PADDLE_FAST_CACHE=cache) for _ in range(2)]:
        assert process.communicate()[0].endswith("[[[6, 1]]]\n")
    assert len(list(cache.glob(f"*/{_library.OP_LIBRARY}"))) == 1


def test_prebuilt_library_needs_no_compiler_and_a_missing_compiler_is_named(tmp_path):
    library = _library.copy_library(tmp_path / "lib")
    bare = {"PADDLE_FAST_CACHE": tmp_path / "cache", "CXX": "no-such-g++"}
    assert output(DECODE, library, **bare).endswith("[[[6, 1]]]\n")
    assert "no-such-g++ was not found; install g++" in output(DECODE, **bare)


def test_library_for_another_paddle_is_not_loaded(tmp_path):
    library = _library.copy_library(tmp_path)
    library.write_bytes(b"would kill the process")
    library.with_name(_library.STAMP).write_text("1.0.0")
    printed = output(DECODE, library)
    assert "was built for Paddle 1.0.0" in printed
    assert printed.endswith("[[[6, 1]]]\n")


def test_missing_library_warns(tmp_path):
    with pytest.warns(UserWarning, match="does not exist; building one instead"):
        _library.register(tmp_path / "absent.so")


def test_unwritable_cache_names_the_cure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PADDLE_FAST_CACHE", str(tmp_path / "file"))
    with pytest.raises(RuntimeError, match="set PADDLE_FAST_CACHE to a writable folder"):
        _library.build()


def test_import_without_paddle_says_which_to_install():
    printed = output("import sys; sys.modules['paddle'] = None; from paddle_fast import load")
    assert "ImportError: paddle_fast needs PaddlePaddle" in printed
    assert "paddle-fast[cpu]" in printed


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PADDLE_FAST_ISA", "mmx", "'mmx'; .*portable"),
        ("PADDLE_FAST_THREADS", "0", "is 0; it must"),
    ],
)
def test_bad_environment_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        _core.describe()
