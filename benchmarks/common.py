"""What the benchmarks share."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

TRANSLATOR, LANGUAGE_MODEL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5_PREFIX = "translate English to German: "
CHAT = "<|im_start|>user\nExplain this: {}<|im_end|>\n<|im_start|>assistant\n"


def sample_lines(path: Path, count: int) -> list[str]:
    """Evenly spaced lines of the file's first thousand."""
    lines = [line for line in path.read_text("utf-8-sig").split("\n")[:1000] if line.strip()]
    count = min(count, len(lines))
    return [lines[i * len(lines) // count] for i in range(count)]


def use_drafts(on: bool) -> None:
    """Turn drafts off for random weights or forced lengths: such text repeats, which flatters."""
    os.environ["PADDLE_FAST_TOKENS_PER_STEP"] = "" if on else "1"


def processor() -> str:
    """With its family, since a virtual machine may name only the brand."""
    found = dict(re.findall(r"(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return f"{found.get('model name', 'unknown processor')} (family {found.get('cpu family', '?')})"


def megabytes(field: str) -> float:
    """VmRSS, or its peak VmHWM, of this process."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> None:
    """A table of ratios needs a `caption` that says which way they run."""
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print(f"\n{caption}\n" if caption else "")
