"""What `export` and `build --output` do to the files that are there already."""

import json
import os
import shutil
import signal
from pathlib import Path

import paddle
import pytest

import paddle_fast as pf
from paddle_fast.base import _replacing
from paddle_fast.cli._main import main
from tests.support import DATA, c_api, tiny
from tests.support.faults import OTHER_USER, access, contents, files_limited_to

MANIFEST, LIBRARY = "paddle_fast.json", "paddle_fast_ops.so"
FORMAT_1 = DATA / "exported-format-1"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    pf.export(pf.load(tiny.write_folder(folder / "model")), folder / "out")
    return folder / "out"


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first, tmp_path / "out")


def export_again(out):
    main(["export", str(out), str(out), "--beam-size", "2"])


def edit_manifest(folder, **entries):
    values = json.loads((folder / MANIFEST).read_text()) | entries
    (folder / MANIFEST).write_text(json.dumps({k: v for k, v in values.items() if v is not None}))
    c_api.seal(folder, MANIFEST)


def unlist(folder, **entries):
    """Makes it a folder of format 1, whose manifest need not list its files."""
    edit_manifest(folder, format_version=1, files=None, **entries)
    for name in (c_api.CHECKSUMS, "paddle_fast.model"):
        (folder / name).unlink()


def cut(data):
    return data[: len(data) // 2]


def altered(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize(
    ("suffixes", "damage"),
    [([".pdiparams"], cut), ([".pdiparams"], altered), ([".json", ".pdmodel"], cut)],
)
def test_file_that_paddle_did_not_write_whole_replaces_nothing(
    out, monkeypatch, capsys, suffixes, damage
):
    def save(layer, prefix, specs, save=paddle.jit.save):
        save(layer, prefix, specs)
        for path in filter(Path.exists, map(Path(prefix).with_suffix, suffixes)):
            path.write_bytes(damage(path.read_bytes()))

    monkeypatch.setattr(paddle.jit, "save", save)
    before = contents(out)
    with pytest.raises(SystemExit, match="1"):
        export_again(out)
    assert "was not written whole" in capsys.readouterr().err
    assert contents(out) == before


def test_full_disk_leaves_the_old_export(out, monkeypatch):
    """The tiny weights are smaller than the core, so only Paddle's writes meet the limit."""

    def save(*arguments, save=paddle.jit.save):
        with files_limited_to((out / "model.pdiparams").stat().st_size // 2):
            save(*arguments)

    monkeypatch.setattr(paddle.jit, "save", save)
    before = contents(out)
    with pytest.raises(SystemExit, match="1"):
        export_again(out)
    assert contents(out) == before


def test_interrupt_while_moving_in_leaves_the_old_export(out, monkeypatch):
    def replace(source, target, replace=Path.replace):
        if target == out / MANIFEST and source.read_bytes() != before[MANIFEST]:
            raise KeyboardInterrupt
        replace(source, target)

    (out / "src_vocab.txt").write_bytes((out / "src_vocab.txt").read_bytes() + b"\n")
    before = contents(out)
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(SystemExit, match="130"):
        export_again(out)
    assert contents(out) == before


@pytest.mark.parametrize("listed", [True, False])
def test_users_files_survive(out, listed):
    if not listed:
        shutil.rmtree(out)
        shutil.copytree(FORMAT_1, out)
    own = {name: b"{}" for name in ("vocab.json", "tokenizer.json", "tokenizer_config.json")}
    for name, data in own.items():
        (out / name).write_bytes(data)
    export_again(out)
    assert own.items() < contents(out).items()
    assert {MANIFEST, *json.loads((out / MANIFEST).read_text())["files"], *own} == {*contents(out)}


@pytest.mark.parametrize(
    ("settings", "stays"),
    [
        ({"chat_template": "x", "bos_token": "<s>"}, False),
        ({"chat_template": "x", "tokenizer_class": "T5Tokenizer"}, True),
    ],
)
def test_unlisted_files_of_another_tokenizer_go(first, out, tiny_folder, settings, stays):
    for side in ("src", "trg"):
        (out / f"{side}_vocab.txt").unlink()
    (out / "tokenizer.json").write_text("{}")
    (out / "tokenizer_config.json").write_text(json.dumps(settings))
    unlist(out, tokenizer={"kind": "json"})
    pf.export(pf.load(tiny_folder), out)
    assert {*contents(out)} == {*contents(first), *["tokenizer_config.json"] * stays}


def test_users_file_with_one_of_our_names_is_not_overwritten(out, tiny_folder):
    unlist(out, tokenizer=None)
    before = contents(out)
    with pytest.raises(FileExistsError, match=r"_vocab\.txt is in the way"):
        pf.export(pf.load(tiny_folder), out)
    assert contents(out) == before


def test_manifest_names_only_files_in_its_folder(out, tiny_folder, tmp_path):
    (out / "sub").mkdir()
    kept = [tmp_path / "outside", out / "sub" / "inner"]
    for path in [*kept, out / "stale"]:
        path.touch()
    names = ["../outside", str(kept[0]), "sub/inner", "sub", "..", "", 3, "stale"]
    edit_manifest(out, files=[*names, *contents(out)])
    pf.export(pf.load(tiny_folder), out)
    assert all(path.exists() for path in kept)
    assert not (out / "stale").exists()


def build_again(out):
    main(["build", "--output", str(out)])


@pytest.mark.parametrize("again", [export_again, build_again])
def test_files_keep_their_permissions(out, again):
    for path in out.iterdir():
        path.chmod(0o440)
        if os.geteuid() == 0:
            os.chown(path, OTHER_USER, OTHER_USER)
    before = {path: access(path) for path in out.iterdir()}
    again(out)
    assert {path: access(path) for path in out.iterdir()} == before


def test_full_disk_leaves_the_old_library(out):
    before = contents(out)
    with pytest.raises(SystemExit, match="1"), files_limited_to(500_000):
        build_again(out)
    assert contents(out) == before


def test_library_that_we_did_not_put_there_is_not_overwritten(tmp_path, capsys):
    (tmp_path / LIBRARY).write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        build_again(tmp_path)
    assert f"{LIBRARY} is in the way" in capsys.readouterr().err
    assert contents(tmp_path) == {LIBRARY: b"mine"}


def test_signal_waits_until_the_files_are_exchanged(out, monkeypatch):
    replace = Path.replace

    def interrupted(path, target):
        signal.raise_signal(signal.SIGTERM)
        return replace(path, target)

    def end(*_):
        assert (out / MANIFEST).exists()
        raise SystemExit

    monkeypatch.setattr(Path, "replace", interrupted)
    before = signal.signal(signal.SIGTERM, end)
    try:
        with pytest.raises(SystemExit):
            pf.export(pf.load(out), out, num_beams=2)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert json.loads((out / MANIFEST).read_text())["profile"]["defaults"]["num_beams"] == 2


def test_only_a_dead_exports_unfinished_files_are_removed(out):
    dead, with_old_files = (out / f".paddle_fast-partial-{name}" for name in "ab")
    (with_old_files / "replaced").mkdir(parents=True)
    dead.mkdir()
    (dead / "model.pdiparams").touch()
    with _replacing.staging(out) as live:
        export_again(out)
        assert set(out.glob(".*")) == {live, with_old_files}
