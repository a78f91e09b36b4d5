"""Each way to open an export in Python names a file that is not as it was written."""

import json
import random
import re
import shutil

import paddle
import pytest

import paddle_fast as pf
from paddle_fast.engine import _library
from tests.support import DATA, byte_llama, c_api, tiny
from tests.support.graphs import predictor_for
from tests.support.processes import python

WEIGHTS = "model.pdiparams"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    pf.export(pf.load(byte_llama.save(folder / "model")), folder / "out", stop_strings="ab")
    return folder / "out"


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first, tmp_path / "möved")


def overwrite_some_weights(folder):
    with (folder / WEIGHTS).open("r+b") as file:
        file.seek(file.seek(0, 2) // 2)
        file.write(b"damaged!")


def test_checksums_are_those_of_every_data_file(out):
    written = (out / c_api.CHECKSUMS).read_bytes()
    data = {path.name for path in out.iterdir()} - {*_library.FILES, c_api.CHECKSUMS}
    assert {WEIGHTS, "tokenizer.json", "tokenizer_config.json", "paddle_fast.json"} < data
    c_api.seal(out, *data)
    assert (out / c_api.CHECKSUMS).read_bytes() == written


def test_load_names_a_cut_or_altered_file(out):
    rng = random.Random(0)
    for path in sorted(path for path in out.iterdir() if path.name not in _library.FILES):
        good = path.read_bytes()
        places = [0, 16, 19, 21, len(good) - 1, *rng.sample(range(len(good)), 4)]
        changes = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in places]
        if path.name == "paddle_fast.json":
            changes += [good.replace(b'version": 2', b'version": %d' % n) for n in (1, 3)]
        for data in [*changes, good[:-1], b"", good + b"0"]:
            path.write_bytes(data)
            with pytest.raises(ValueError, match=re.escape(str(path))):
                pf.load(out)
        path.write_bytes(good)
    assert pf.load(out).generate("a", max_new_tokens=2).sequences


def test_load_needs_the_tokenizers_files_and_the_checksums_but_not_the_graph(out):
    for path in out.iterdir():
        if path.name in (*_library.FILES, "paddle_fast.model", "model.json", "model.pdmodel"):
            path.unlink()
    pf.load(out)
    for name in ("tokenizer_config.json", c_api.CHECKSUMS, WEIGHTS):
        data = (out / name).read_bytes()
        (out / name).unlink()
        with pytest.raises(ValueError, match=f"{name} (is missing|cannot be read)"):
            pf.load(out)
        (out / name).write_bytes(data)


def test_paddles_loaders_name_damaged_weights(out):
    overwrite_some_weights(out)
    for load in (
        lambda: paddle.jit.load(str(out / "model")),
        lambda: predictor_for(out / "model", True),
    ):
        with pytest.raises(ValueError, match=f"{WEIGHTS} is damaged"):
            load()


def test_op_library_names_them_without_the_package(out):
    overwrite_some_weights(out)
    code = "import sys; from paddle.utils.cpp_extension import load_op_meta_info_and_register_op\n"
    code += "load_op_meta_info_and_register_op(sys.argv[1])"
    done = python(code, out / _library.OP_LIBRARY, cwd="/", check=False)
    assert done.returncode == 1
    assert f"RuntimeError: {out / WEIGHTS} is damaged" in done.stderr


def test_export_replaces_a_damaged_one(out, tiny_folder):
    overwrite_some_weights(out)
    pf.export(pf.load(tiny_folder), out)
    assert pf.load(out).generate(tiny.ROWS).sequences == tiny.BEST


def test_exporting_again_upgrades_format_1(tmp_path):
    old = shutil.copytree(DATA / "exported-format-1", tmp_path / "old")
    with pytest.raises(ValueError, match="upgrade it with `paddle-fast export FOLDER FOLDER`"):
        c_api.Model(old)
    pf.export(pf.load(old), old)
    assert json.loads((old / "paddle_fast.json").read_text())["format_version"] == 2
    assert pf.load(old).generate(tiny.LINES).sequences == tiny.BEST
    with c_api.Model(old) as model:
        assert [model.generate(row)[0] for row in tiny.ROWS] == tiny.BEST
