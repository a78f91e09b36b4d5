"""samples/cpp beside the Python command, on an export in int8; and what its checksums cost."""

from __future__ import annotations

import ctypes
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import paddle

import paddle_fast as pf
from custom_ops import build
from paddle_fast.engine import _checksums

from .common import (
    T5_PREFIX,
    TRANSLATOR,
    medians_in_turn,
    megabytes,
    parser_with_threads,
    print_table,
    processor,
    sample_lines,
    timed,
)
from .launcher import COMMAND

SAMPLE = Path(__file__).parents[1] / "samples" / "cpp"
LINES, STARTS, LOADS = 32, 5, 101


def build_decode(export: Path, folder: Path) -> Path:
    for step in (
        ["-S", SAMPLE, "-B", folder, f"-DPADDLE_FAST_EXPORT={export}"],
        ["--build", folder],
    ):
        subprocess.run(["cmake", *map(str, step)], check=True, stdout=subprocess.DEVNULL)
    return folder / "decode"


def run(command: Sequence[object], lines: Sequence[str]) -> tuple[float, float, float]:
    """Returns the seconds from the start to the first byte and to the last line, and the peak MB.

    The first line goes alone, so that the first byte does not wait for the others.
    """
    started = time.perf_counter()
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(
        list(map(str, command)), stdin=pipe, stdout=pipe, stderr=nowhere
    ) as child:
        assert child.stdin and child.stdout
        child.stdin.write(f"{lines[0]}\n".encode())
        child.stdin.flush()
        child.stdout.read(1)
        first = time.perf_counter() - started
        child.stdin.write("".join(f"{line}\n" for line in lines[1:]).encode())
        child.stdin.flush()
        answered = [child.stdout.readline() for _ in lines]
        figures = first, time.perf_counter() - started, megabytes("VmHWM", child.pid)
    if child.returncode != 0 or not all(answered):
        raise RuntimeError(f"{command} failed")
    return figures


def checking_in_c(folder: Path, unchecked: Path) -> list[float]:
    """The seconds of loading without the checks, in a library built as `unchecked`, and with."""
    stand_in = Path(__file__).resolve().with_name("unchecked_weights.cc")
    units = [
        build.Unit(stand_in, unit.command) if unit.source.name == "stored_weights.cc" else unit
        for unit in build.cpu_units(with_cuda=False)
    ]
    build.link(units, unchecked, ["-Wl,-Bsymbolic"])

    def load(core: ctypes.CDLL) -> float:
        model = ctypes.c_void_p()
        seconds = timed(core.pf_model_open, bytes(folder), None, ctypes.byref(model))
        assert model
        core.pf_model_close(model)
        return seconds

    cores = [ctypes.CDLL(str(path)) for path in (unchecked, folder / build.LIBRARY)]
    turns = [list(map(load, cores)) for _ in range(LOADS)]
    return [statistics.median(column) for column in zip(*turns, strict=True)]


def checking_in_python(folder: Path, copy: Path) -> list[float]:
    """The same seconds for `load`. A folder of format 1 has no checksums."""
    shutil.copytree(folder, copy)
    (copy / _checksums.CHECKSUMS).unlink()
    manifest = json.loads((copy / "paddle_fast.json").read_text()) | {"format_version": 1}
    (copy / "paddle_fast.json").write_text(json.dumps(manifest))
    return medians_in_turn([lambda: pf.load(copy), lambda: pf.load(folder)], LOADS, warm_up=1)


def main() -> None:
    parser = parser_with_threads(__doc__)
    parser.add_argument("text", type=Path, help="English sentences, one on each line")
    arguments = parser.parse_args()
    paddle.set_device("cpu")
    model, texts = pf.load(TRANSLATOR, "int8"), sample_lines(arguments.text, LINES)
    ids = [" ".join(map(str, model.encode(T5_PREFIX + text, True))) for text in texts]
    with tempfile.TemporaryDirectory() as name:
        folder, threads = Path(name) / "export", arguments.threads
        pf.export(model, folder)
        decode = [build_decode(folder, Path(name) / "build"), folder, f"threads={threads}"]
        programs = {
            "decode --stream": ([*decode, "--stream"], ids),
            "decode": (decode, ids),
            "decode num_beams=4": ([*decode, "num_beams=4"], ids),
            "paddle-fast translate": ([COMMAND, "translate", folder, "--threads", threads], texts),
        }
        turns = [[run(*program) for program in programs.values()] for _ in range(STARTS)]
        loads = {
            "C": checking_in_c(folder, Path(name) / "libunchecked.so"),
            "Python": checking_in_python(folder, Path(name) / "1"),
        }

    print(f"{TRANSLATOR} in int8, {len(texts)} lines; {processor()}, {threads} threads")
    rows = []
    for label, runs in zip(programs, zip(*turns, strict=True), strict=True):
        first, last, peak = zip(*runs, strict=True)
        seconds = (f"{statistics.median(column):.3f} s" for column in (first, last))
        rows.append([label, *seconds, f"{max(peak):.0f}"])
    print_table(["Program", "To the first output", "To the last", "Peak MB"], rows)
    rows = [
        [label, f"{1e3 * bare:.1f} ms", f"{1e3 * checked:.1f} ms", f"{checked / bare:.2f}x"]
        for label, (bare, checked) in loads.items()
    ]
    caption = "The ratio is the time with the checks divided by the time without; lower is faster."
    print_table(["Loading in", "Unchecked", "Checked", "Ratio"], rows, caption)


if __name__ == "__main__":
    main()
