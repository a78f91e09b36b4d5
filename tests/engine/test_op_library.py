"""Building and loading the op library. Each case needs a process of its own."""

import os
import re
import subprocess
import sys
import time

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from custom_ops import build
from paddle_fast.engine import _core, _library
from tests.support import stacks, tiny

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


def test_killed_build_and_then_four_first_uses_at_once_in_an_awkward_folder(tmp_path):
    cache = tmp_path / "naïve 缓存 $HOME"
    killed = start(DECODE, PADDLE_FAST_CACHE=cache)
    # By now the compiler has been started, and it outlives its parent.
    while not any(cache.glob("*/*/build")):
        assert killed.poll() is None
        time.sleep(0.05)
    killed.kill()
    killed.communicate()
    assert not any(cache.glob(f"*/{_library.OP_LIBRARY}"))

    # Paddle's import needs the first folder. Nothing else may be written, as in a read-only home.
    home = tmp_path / "home"
    (home / ".cache/paddle/dataset").mkdir(parents=True)
    before = set(home.rglob("*"))
    settings = {"PADDLE_FAST_CACHE": cache, "HOME": home, "CCACHE_DISABLE": 1}
    for process in [start(DECODE, **settings) for _ in range(4)]:
        assert process.communicate()[0].endswith("[[[6, 1]]]\n")
    assert set(home.rglob("*")) == before
    assert len(list(cache.glob(f"*/{_library.OP_LIBRARY}"))) == 1


@pytest.mark.parametrize("change", ["paddle", "header"])
def test_cached_library_is_not_used_after_a_change(change, tmp_path, monkeypatch):
    built = _library.build()
    monkeypatch.setenv("CXX", "no-such-g++")
    assert _library.build() == built
    if change == "paddle":
        monkeypatch.setattr(paddle.version, "full_version", "9.0.0")
    else:
        *others, header = _library._SOURCES
        (tmp_path / header.name).write_text(header.read_text() + "\n")
        monkeypatch.setattr(_library, "_SOURCES", [*others, tmp_path / header.name])
    with pytest.raises(RuntimeError, match="compiles its ops on first use"):
        _library.build()


def test_core_is_compiled_again_after_a_header_is_edited(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "OBJECTS", tmp_path / "objects")
    (tmp_path / "unit.cc").write_text('#include "a header.h"\nconst char* text() { return TEXT; }')
    for text in ("before the edit", "after the edit"):
        (tmp_path / "a header.h").write_text(f'#define TEXT "{text}"')
        made = build.Unit(tmp_path / "unit.cc", build.cpp_command([])).compile()
        assert text.encode() in made.read_bytes()


def test_without_network(tiny_folder, tmp_path):
    code = "import sys, paddle_fast as pf; print(pf.load(sys.argv[1]).generate('w7').texts)"
    code += "; pf.load('google-t5/t5-small')"
    printed = output(code, tiny_folder, HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path / "empty")
    assert "[['w6']]" in printed
    assert "'google-t5/t5-small' is not a folder, and Hugging Face did not supply it" in printed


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


@pytest.mark.parametrize(
    ("stamp", "message"),
    [("1.0.0", "was built for Paddle 1.0.0"), (_library.paddle_build(), "from another release")],
)
def test_load_ops_refuses_a_library_that_does_not_fit(tmp_path, stamp, message):
    _library.copy_library(tmp_path).with_name(_library.STAMP).write_text(stamp)
    with pytest.raises(RuntimeError, match=message):
        pf.load_ops(tmp_path)


def test_library_for_another_paddle_raises_when_paddle_itself_loads_it(tmp_path):
    library = _library.copy_library(tmp_path)
    commit = re.search(r"commit: (\w+)", paddle.inference.get_version())[1].encode()
    library.write_bytes(library.read_bytes().replace(commit, b"x" * len(commit)))
    code = "import sys; from paddle.utils.cpp_extension import load_op_meta_info_and_register_op\n"
    printed = output(f"{code}load_op_meta_info_and_register_op(sys.argv[1])", library)
    assert "RuntimeError: this paddle_fast op library was built for another Paddle" in printed


def test_frozen_app_is_told_to_ship_a_library(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_FAST_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "app"))
    with pytest.raises(RuntimeError, match=r"paddle-fast build --output.*load_ops"):
        _library.build()


OPEN_A_GRAPH = {
    "jit.load": """
import importlib, pkgutil, paddle_fast
importlib.reload(paddle_fast)
assert pkgutil.get_data("paddle", "__init__.py")
import paddle
found = paddle.jit.load(prefix)(paddle.to_tensor(x)).numpy()
""",
    "predictor": """
import paddle, paddle_fast
(graph,) = filter(os.path.exists, [prefix + ".json", prefix + ".pdmodel"])
predictor = paddle.inference.create_predictor(paddle.inference.Config(graph, prefix + ".pdiparams"))
predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
predictor.run()
found = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
""",
    "executor": """
import paddle, paddle_fast
paddle.enable_static()
executor = paddle.static.Executor()
program, (name,), outputs = paddle.static.load_inference_model(prefix, executor)
(found,) = executor.run(program, {name: x}, outputs)
""",
}


@pytest.mark.parametrize("way", OPEN_A_GRAPH)
def test_saved_graph_opens_in_a_process_that_only_imports_us(way, tmp_path):
    plain, prefix = stacks.encoder(), str(tmp_path / "model")
    paddle.jit.save(pf.accelerate(plain), prefix, [paddle.static.InputSpec([None, None, 24])])
    x = np.random.default_rng(0).normal(size=(2, 3, 24)).astype("float32")
    np.save(f"{prefix}.npy", x)
    first = "import os, sys, numpy as np; prefix = sys.argv[1]; x = np.load(prefix + '.npy')"
    printed = output(f"{first}{OPEN_A_GRAPH[way]}np.save(prefix + '.out', found)", prefix)
    assert (tmp_path / "model.out.npy").exists(), printed
    stacks.assert_close(np.load(f"{prefix}.out.npy"), plain(paddle.to_tensor(x)).numpy())


def test_copies_loaded_by_hand_before_ours(tmp_path):
    copies = [str(_library.copy_library(tmp_path / name)) for name in ("first", "second")]
    code = "from paddle.utils.cpp_extension import load_op_meta_info_and_register_op as load\n"
    assert output(f"{code}list(map(load, {copies})){DECODE}").endswith("[[[6, 1]]]\n")


def test_missing_library_warns(tmp_path):
    with pytest.warns(UserWarning, match="does not exist; building one instead"):
        _library.load_ops_preferring(tmp_path / "absent.so")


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


def test_core_of_an_earlier_release_is_named_as_the_cause(tmp_path):
    earlier = tmp_path / _core.LIBRARY.name
    options = ["-shared", f"-Wl,-soname,{earlier.name}", "-x", "c++", os.devnull]
    build.run([*build.compiler(), *options, "-o", str(earlier)])
    code = "import ctypes, sys, paddle_fast as pf; ctypes.CDLL(sys.argv[1]); pf.load_ops()"
    assert "op library of an earlier release" in output(code, earlier)
