"""Each way to open an export in Python names a file that is not as it was written."""

import json
import random
import re
import shutil

import paddle
import pytest

import paddle_fast as pf
from paddle_fast.engine import _library
from tests.support import DATA, c_api, tiny
from tests.support.graphs import predictor_for
from tests.support.processes import python

WEIGHTS = "model.pdiparams"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    (tiny.write_folder(folder / "model") / "bpe.codes").write_text("#version: 0.2\nw 7</w>\n")
    pf.export(pf.load(folder / "model"), folder / "out", stop_strings="ab")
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
    assert {WEIGHTS, "bpe.codes", "src_vocab.txt", "paddle_fast.json"} < data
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
    assert pf.load(out).generate(tiny.LINES).sequences == tiny.BEST


def test_load_needs_the_tokenizers_files_and_the_checksums_but_not_the_graph(out):
    for path in out.iterdir():
        if path.name in (*_library.FILES, "paddle_fast.model", "model.json", "model.pdmodel"):
            path.unlink()
    pf.load(out)
    for name in ("bpe.codes", c_api.CHECKSUMS, WEIGHTS):
        data = (out / name).read_bytes()
        (out / name).unlink()
        with pytest.raises(ValueError, match=f"{name} (is missing|cannot be read)"):
            pf.load(out)
        (out / name).write_bytes(data)


def lose_the_checksums(folder):
    (folder / c_api.CHECKSUMS).unlink()


FAULTS = [
    (overwrite_some_weights, f"{WEIGHTS} is damaged"),
    (lose_the_checksums, f"{c_api.CHECKSUMS} is missing"),
]


@pytest.mark.parametrize(("damage", "message"), FAULTS)
def test_paddles_loaders_name_the_file(out, damage, message):
    damage(out)
    with pytest.raises(ValueError, match=message):
        paddle.jit.load(str(out / "model"))
    with pytest.raises(ValueError, match=message):
        predictor_for(out / "model", True)


def load_op_library(folder):
    code = "import sys; from paddle.utils.cpp_extension import load_op_meta_info_and_register_op\n"
    code += "load_op_meta_info_and_register_op(sys.argv[1])"
    return python(code, folder / _library.OP_LIBRARY, cwd="/", check=False)


@pytest.mark.parametrize(("damage", "message"), FAULTS)
def test_op_library_names_it_without_the_package(out, damage, message):
    damage(out)
    done = load_op_library(out)
    assert (done.returncode, f"RuntimeError: {out}/{message}" in done.stderr) == (1, True)


def test_op_library_needs_no_weights(out):
    (out / WEIGHTS).unlink()
    assert load_op_library(out).returncode == 0


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (WEIGHTS, lambda data: data[:99]),
        (c_api.CHECKSUMS, lambda data: data[:9]),
        ("paddle_fast.json", lambda data: data[:99]),
        ("paddle_fast.json", lambda data: data.replace(b"fast.model", b"fast.mode1")),
    ],
)
def test_export_replaces_a_damaged_one(out, tiny_folder, name, change):
    (out / name).write_bytes(change((out / name).read_bytes()))
    pf.export(pf.load(tiny_folder), out)
    assert pf.load(out).generate(tiny.ROWS).sequences == tiny.BEST
    assert not (out / "bpe.codes").exists()


def test_exporting_again_upgrades_format_1(tmp_path):
    old = shutil.copytree(DATA / "exported-format-1", tmp_path / "old")
    with pytest.raises(ValueError, match="upgrade it with `paddle-fast export FOLDER FOLDER`"):
        c_api.Model(old)
    pf.export(pf.load(old), old)
    assert json.loads((old / "paddle_fast.json").read_text())["format_version"] == 2
    assert pf.load(old).generate(tiny.LINES).sequences == tiny.BEST
    with c_api.Model(old) as model:
        assert [model.generate(row)[0] for row in tiny.ROWS] == tiny.BEST
