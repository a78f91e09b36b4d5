"""The core's reader of exported folders. `make test-sanitizers` runs some of these instrumented."""

import collections
import ctypes
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.core.fuzz import TextMutator
from tests.support import c_api, tiny
from tests.support.c_api import CHECKSUMS, FORMAT_2

MODEL, WEIGHTS = "paddle_fast.model", "model.pdiparams"
OVERRIDES = """num_beams=3 num_return_sequences=2 max_new_tokens=5 min_new_tokens=2
do_sample=1 seed=7 top_k=4 top_p=0.9 min_p=0.1 temperature=0.8 num_return_sequences=2
num_beams=1 repetition_penalty=1.2 presence_penalty=0.5 no_repeat_ngram_size=2 timeout_ms=9000"""


@pytest.fixture
def path(cpu_core, one_core):
    return cpu_core.paths[0]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_2, tmp_path / "export")


def test_checksum_is_crc32c(path):
    core, data = c_api.library(path), random.Random(0).randbytes(300_000)
    core.pf_checksum.restype = ctypes.c_uint32

    def crc(part, before=0):
        return core.pf_checksum(ctypes.c_uint32(before), part, ctypes.c_int64(len(part)))

    assert crc(b"123456789") == c_api.crc32c(b"123456789") == 0xE3069283
    for size in (0, 7, 8, 16_383, 16_384, 40_001, 262_144, 300_000):
        due = c_api.crc32c(data[:size])
        assert crc(data[:size]) == crc(data[size // 3 : size], crc(data[: size // 3])) == due


def test_fuzz_finds_every_cut_and_altered_byte(path, folder):
    rng = random.Random(0)
    for file in sorted(folder.iterdir()):
        good = file.read_bytes()
        places = range(len(good))
        if file.name != CHECKSUMS:
            places = [*places[:24], *places[-4:], *rng.sample(places, 40)]
        for at in places:
            altered = good[:at] + bytes([good[at] ^ rng.randrange(1, 256)]) + good[at + 1 :]
            for data in (altered, good[:at]):
                file.write_bytes(data)
                with pytest.raises(ValueError, match=f"/{file.name} is damaged"):
                    c_api.Model(folder, path=path)
        file.write_bytes(good)
    with c_api.Model(folder, path=path) as model:
        assert model.generate(tiny.ROWS[0])[0] == tiny.BEST[0]


@pytest.mark.parametrize("turns", [1500, pytest.param(40_000, marks=pytest.mark.stress)])
def test_fuzz_files_whose_checksums_agree(path, folder, turns, tmp_path, monkeypatch):
    """A checksum would stop each of these changes before the parsers have seen it."""
    for name, limit in [("OUTPUT", 70), ("BEAMS", 70), ("MEGABYTES", 50)]:
        monkeypatch.setenv(f"PADDLE_FAST_MAX_{name}", str(limit))
    good = {name: (folder / name).read_bytes() for name in (MODEL, WEIGHTS, CHECKSUMS)}
    listed = good[CHECKSUMS].decode().rpartition("end ")[0]
    rng, outcomes = random.Random(1), collections.Counter()
    overrides = [f"options {line}" for line in OVERRIDES.split("\n")]
    mutator = TextMutator(rng, [good[MODEL].decode(), listed, *overrides])
    for turn in range(turns):
        name = WEIGHTS if turn % 100 == 0 else rng.choice([MODEL] * 6 + [CHECKSUMS, None, None])
        options, change = rng.choice(overrides), "a byte of the first headers"
        if name == WEIGHTS:
            data = bytearray(good[WEIGHTS])
            data[rng.choice([0, 280]) + rng.randrange(24)] = rng.choice([0, 1, 5, 128, 255])
        elif name == CHECKSUMS:
            text, change = mutator.damage(listed)
            data = c_api.with_last_line(text.encode())
        elif name:
            text, change = mutator.damage(good[MODEL].decode())
            data = text.encode()
        else:
            options, change = mutator.damage(options)
        if name:
            (folder / name).write_bytes(data)
        if name in (MODEL, WEIGHTS):
            c_api.seal(folder, name)
        (tmp_path / "last call.txt").write_text(f"turn {turn}, {name}: {change}")
        try:
            with c_api.Model(folder, path=path) as model:
                on_token = rng.choice([None, None, None, lambda *_: False])
                ids, *_ = model.generate(tiny.ROWS[0], options.removeprefix("options"), on_token)
            assert all(0 <= token < 64 for hypothesis in ids for token in hypothesis)
            outcomes["answered"] += 1
        except (ValueError, MemoryError, FloatingPointError, TimeoutError) as error:
            outcomes[type(error).__name__] += 1
        for changed in {name or CHECKSUMS, CHECKSUMS}:
            (folder / changed).write_bytes(good[changed])
    assert min(outcomes["answered"], outcomes["ValueError"]) > turns / 20, outcomes


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        (WEIGHTS, None, "model.pdiparams cannot be read: No such file"),
        (WEIGHTS, os.mkfifo, "model.pdiparams must be an ordinary file"),
        (MODEL, os.mkdir, "paddle_fast.model must be an ordinary file"),
        (CHECKSUMS, None, "checksums is missing; .* upgrade it with `paddle-fast export"),
    ],
)
def test_missing_file_is_named(path, folder, name, make, message):
    (folder / name).unlink()
    if make:
        make(folder / name)
    with pytest.raises(ValueError, match=message):
        c_api.Model(folder, path=path)


def test_text_files_may_have_windows_line_ends_but_the_weights_may_not(path, folder):
    def convert(file):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))

    for file in folder.iterdir():
        if file.name != WEIGHTS:
            convert(file)
    with c_api.Model(folder, path=path) as model:
        assert model.generate(tiny.ROWS[1])[0] == tiny.BEST[1]
    convert(folder / WEIGHTS)
    with pytest.raises(ValueError, match=r"pdiparams is damaged.* line ends"):
        c_api.Model(folder, path=path)


def test_c_needs_three_files_and_refuses_a_later_format(path, folder):
    for file in folder.iterdir():
        if file.name not in (MODEL, WEIGHTS, CHECKSUMS):
            file.unlink()
    with c_api.Model(folder, path=path) as model:
        assert model.generate(tiny.ROWS[1])[0] == tiny.BEST[1]
    (folder / CHECKSUMS).write_bytes(c_api.with_last_line(b"checksums version=3\n"))
    with pytest.raises(ValueError, match="format version is 3, but this library reads version 2"):
        c_api.Model(folder, path=path)
    with pytest.raises(
        ValueError, match="nowhere' is not a folder that `paddle-fast export` wrote"
    ):
        c_api.Model(folder / "nowhere", path=path)


def test_callers_share_an_exported_model(path):
    """A third of the requests stream, and a third are cancelled by another thread."""

    def call(number):
        row, tokens = number % len(tiny.ROWS), []
        if number % 3 == 0:
            model.generate(tiny.ROWS[row], "", lambda token, _: tokens.append(token))
            return tokens == tiny.GREEDY[row]
        with c_api.Request(model, tiny.ROWS[row]) as request:
            cancelling = others.submit(request.cancel if number % 3 == 1 else int)
            try:
                return request.wait()[0] == tiny.BEST[row]
            except InterruptedError:
                return number % 3 == 1
            finally:
                cancelling.result()

    pool, others = ThreadPoolExecutor(6), ThreadPoolExecutor(2)
    with c_api.Model(FORMAT_2, path=path) as model, others, pool:
        assert list(pool.map(call, range(90))) == [True] * 90
