"""What the benchmarks share."""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

TRANSLATOR, LANGUAGE_MODEL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
T5_PREFIX = "translate English to German: "
CHAT = "<|im_start|>user\nExplain this: {}<|im_end|>\n<|im_start|>assistant\n"
# The benchmarks' trained models fit bfloat16, which "auto" then takes.
BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "auto": 2, "int8": 66 / 64, "int8_dynamic": 66 / 64}


def sample_lines(path: Path, count: int) -> list[str]:
    """Returns evenly spaced lines from the first thousand of a file."""
    lines = [line for line in path.read_text("utf-8-sig").split("\n")[:1000] if line.strip()]
    count = min(count, len(lines))
    return [lines[i * len(lines) // count] for i in range(count)]


def use_drafts(on: bool) -> None:
    """Turn drafts off for random weights or forced lengths: such text repeats, which flatters."""
    os.environ["PADDLE_FAST_TOKENS_PER_STEP"] = "" if on else "1"


def share_prefixes(on: bool) -> None:
    """Turn this off where prompts are repeated, or their reading would not be timed."""
    os.environ["PADDLE_FAST_PREFIX_MEGABYTES"] = "" if on else "0"


def processor() -> str:
    """Names the processor with its family, since a virtual machine may give only the brand."""
    found = dict(re.findall(r"(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return f"{found.get('model name', 'unknown processor')} (family {found.get('cpu family', '?')})"


def megabytes(field: str, process: int | str = "self") -> float:
    """Returns a process's resident memory (VmRSS) or its peak (VmHWM)."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def megabytes_in_use() -> float:
    """Returns resident memory less the free pages that malloc keeps, which vary by 20 MB."""
    ctypes.CDLL(None).malloc_trim(0)
    return megabytes("VmRSS")


def reset_peak() -> float:
    """Makes Linux forget this process's peak memory so far, and returns the present megabytes."""
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def timed(work: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Returns the seconds that one call takes."""
    started = time.perf_counter()
    work(*arguments, **keywords)
    return time.perf_counter() - started


def median_seconds(work: Callable[[], object], turns: int, warm_up: int = 1) -> float:
    return medians_in_turn([work], turns, warm_up)[0]


def medians_in_turn(
    jobs: Sequence[Callable[[], object]], turns: int, warm_up: int = 0
) -> list[float]:
    """Returns each job's median seconds. The jobs take turns, so that noise slows all alike."""
    seconds = [[timed(job) for job in jobs] for _ in range(warm_up + turns)][warm_up:]
    return [statistics.median(column) for column in zip(*seconds, strict=True)]


def parser_with_threads(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=2)
    return parser


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> None:
    """A table of ratios needs a `caption` that says which way they run."""
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print(f"\n{caption}\n" if caption else "")
