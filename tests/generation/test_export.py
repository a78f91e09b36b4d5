"""Exported folders: in a process without the package, and through `load`."""

import hashlib
import json
import shutil
import subprocess

import numpy as np
import paddle
import pytest

import paddle_fast as pf
from paddle_fast.cli._main import main
from paddle_fast.engine import _library
from paddle_fast.engine._compiler import find_compiler
from tests.support import DATA, tiny
from tests.support.ft_reference import T5
from tests.support.graphs import predictor_of, run_without_the_package
from tests.support.ids import trimmed
from tests.support.processes import python

LIBRARIES = ["paddle_fast_ops.so", "libpaddle_fast_core.so"]


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("auto", {"num_return_sequences": 3, "no_repeat_ngram_size": 2}),
        (
            "bfloat16",
            {"do_sample": True, "num_return_sequences": 2, "top_p": 0.9, "stop_strings": "4 w"},
        ),
        ("bfloat16_dynamic", {}),
        ("int8", {"num_beams": 2}),
        ("int4", {"num_beams": 3}),  # Its tables are int8_dynamic.
    ],
)
def test_moved_folder_runs_without_the_package(tiny_folder, tmp_path, precision, options):
    model, rng = pf.load(tiny_folder, precision), np.random.default_rng(0)
    pf.export(model, tmp_path / "first", **options)
    folder = shutil.move(tmp_path / "first", tmp_path / "möved 模型")
    batches, expected = [], []
    for seed, shape in enumerate([(1, 3), (7, 19), (2, 1)]):
        ids, mask = rng.integers(3, 60, shape), (rng.random(shape) < 0.7).astype(int)
        mask[:, -1] = 1
        seeds = {"seed": seed} if "do_sample" in options else {}
        expected.append(model.generate(ids, mask, **seeds, **options))
        assert pf.load(folder).generate(ids, mask, **seeds) == expected[-1]
        batches.append({"input_ids": ids.tolist(), "attention_mask": mask.tolist()})
        batches[-1] |= {name: [value] for name, value in seeds.items()}

    results = run_without_the_package(folder, batches)
    assert len(results) == 3
    for outputs in results:
        for (ids, lengths, scores), eager in zip(outputs, expected, strict=True):
            assert trimmed(ids, lengths) == eager.sequences
            assert scores == eager.scores


def test_each_weight_is_stored_once(tiny_folder, tmp_path):
    main(["export", str(tiny_folder), str(tmp_path / "out"), "--precision", "float32"])
    state = paddle.load(str(tiny.CHECKPOINT), return_numpy=True)
    once = sum(value.nbytes for name, value in state.items() if not name.startswith("src_word"))
    sizes = {p.name: p.stat().st_size for p in (tmp_path / "out").iterdir()}
    sizes = {name: size for name, size in sizes.items() if name not in _library.FILES}
    assert once < sizes.pop("model.pdiparams") < 1.02 * once
    assert sum(sizes.values()) < 0.15 * once


def test_command_options_become_defaults_and_an_export_is_replaced(tiny_folder, tmp_path):
    out, lines = tmp_path / "out", tiny.LINES
    main(["export", str(tiny_folder), str(out), "--n-best", "4"])
    model = pf.load(out)
    assert model.generate(lines).texts == [list(map(tiny.text, row)) for row in tiny.HYPOTHESES]
    main(["export", str(out), str(out), "--beam-size", "1", "--max-new-tokens", "2"])
    assert pf.load(out).generate(lines).sequences == [[i[:2]] for i in tiny.GREEDY]
    assert model.generate(lines).sequences == tiny.HYPOTHESES


@pytest.mark.parametrize(
    "opening",
    [
        "main(['translate', folder])",
        "paddle.jit.load(folder + '/model'); print(*pf.load(folder).generate('w7').texts[0])",
    ],
    ids=["translate", "graph"],
)
def test_library_in_the_folder_is_never_run(tiny_folder, tmp_path, monkeypatch, opening):
    out, marker = tmp_path / "out", tmp_path / "marker"
    pf.export(pf.load(tiny_folder), out)
    source = f'#include <stdio.h>\nstatic FILE* planted = fopen("{marker}", "w");'
    command = [*find_compiler(), "-shared", "-fPIC", "-xc++", "-", "-o", out / _library.OP_LIBRARY]
    subprocess.run(command, input=source, text=True, check=True)
    # Whoever supplies the folder can make its stamp agree.
    digests = (hashlib.sha256((out / name).read_bytes()).hexdigest() for name in LIBRARIES)
    stamp = (out / _library.STAMP).read_text().splitlines()
    (out / _library.STAMP).write_text("\n".join([*stamp[:2], *digests][: len(stamp)]))
    monkeypatch.setenv("CXX", "no-such-g++")  # The cache is filled, so none is needed.
    code = "import sys, paddle, paddle_fast as pf; from paddle_fast.cli._main import main\n"
    done = python(f"{code}folder = sys.argv[1]\n{opening}", out, text="w7", cwd="/")
    assert done.stdout == "w6\n"
    assert not marker.exists()


def test_named_library_serves_without_compiler_or_cache(tiny_folder, tmp_path, monkeypatch):
    pf.export(pf.load(tiny_folder), tmp_path / "out")
    monkeypatch.setenv("CXX", "no-such-g++")
    monkeypatch.setenv("PADDLE_FAST_CACHE", str(tmp_path / "empty"))
    code = "import sys, paddle_fast as pf; out = sys.argv[1]; pf.load_ops(out)\n"
    code += "pf.export(pf.load(out), out); print(pf.load(out).generate('w7').texts)"
    assert python(code, tmp_path / "out", cwd="/").stdout.endswith("[['w6']]\n")
    manifest = json.loads((tmp_path / "out" / "paddle_fast.json").read_text())
    assert manifest["format_version"] == 2
    assert manifest["paddle_build"].startswith(paddle.__version__)


def test_refused_export_writes_nothing(tiny_folder, tmp_path):
    model, before = pf.load(tiny_folder), sorted(tiny_folder.iterdir())
    with pytest.raises(FileExistsError, match="holds other files"):
        pf.export(model, tiny_folder)
    assert sorted(tiny_folder.iterdir()) == before
    for options, message in [
        ({"max_new_tokens": 99}, "positions for 65"),
        ({"do_sample": True, "top_p": 2.0}, "top_p is 2"),
        ({"do_sample": True, "seed": 1}, "seed belongs to one call"),
        ({"max_new_tokens": [3, 4]}, "max_new_tokens differs by row"),
        ({"beams": 2}, "use num_beams"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pf.export(model, tmp_path / "out", **options)
    with pytest.raises(TypeError, match="is a Linear; export takes"):
        pf.export(paddle.nn.Linear(2, 2), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damaged_folder_without_checksums_or_a_newer_one_is_named(tmp_path):
    out = shutil.copytree(DATA / "exported-format-1", tmp_path / "out")
    with pytest.raises(ValueError, match="was exported as 'float16'"):
        pf.load(out, "float32")
    for name, change, message in [
        ("model.pdiparams", lambda data: data[:-1], "is cut short"),
        ("model.pdiparams", lambda data: data + data, "belongs to another"),
        ("paddle_fast.json", lambda data: data.replace(b'"rule"', b'"rules"'), "is damaged"),
        ("paddle_fast.json", lambda data: data.replace(b'version": 1', b'version": 3'), "upgrade"),
    ]:
        good = (out / name).read_bytes()
        (out / name).write_bytes(change(good))
        with pytest.raises(ValueError, match=message):
            pf.load(out)
        (out / name).write_bytes(good)
    assert pf.load(out).generate(tiny.ROWS).sequences == tiny.BEST


def test_predictor_keeps_subnormal_float16_weights(tmp_path, monkeypatch):
    """Paddle Inference tells the processor to take subnormal numbers for zero."""
    monkeypatch.setenv("PADDLE_FAST_THREADS", "1")
    reference = T5(dtype=np.float16, tied=False)
    for side in reference.weights.values():
        side["words"][:] = side["words"].clip(-5e-5, 5e-5)
    model = pf.load(reference.write_folder(tmp_path / "model"), "float16")
    pf.export(model, tmp_path / "out", max_new_tokens=4)
    ids = paddle.to_tensor([[5, 9, 3, 1]])
    *_, scores = predictor_of(tmp_path / "out" / "model", False)(ids, paddle.ones_like(ids))
    assert scores.tolist() == model.generate(ids, max_new_tokens=4).scores
