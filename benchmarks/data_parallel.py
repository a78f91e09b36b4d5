"""`paddle-fast translate` on two ranks of one thread, against one such rank."""

from __future__ import annotations

import argparse
import re
import tempfile
import time
from pathlib import Path

from .common import print_table, processor, sample_lines
from .launcher import COMMAND, launch


def translate(model: str, folder: Path, ranks: int) -> tuple[float, float]:
    """Output tokens per second of translation, and the seconds of the whole job."""
    flags = ["--input", "in", "--output", f"out{ranks}", "--beam-size", "4", "--threads", "1"]
    started = time.perf_counter()
    done = launch(folder, COMMAND, "translate", model, *flags, "--speed", ranks=ranks)
    speed = re.search(r"(\d+) tokens/s", done.stdout)
    if done.returncode != 0 or speed is None:
        raise RuntimeError(done.stdout)
    return float(speed[1]), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="source sentences, one per line")
    parser.add_argument("--sentences", type=int, default=1000, help="of the first 1,000")
    arguments = parser.parse_args()
    lines = sample_lines(arguments.text, arguments.sentences)
    model = str(Path(arguments.model).absolute()) if Path(arguments.model).exists() else None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in").write_text("\n".join(lines), "utf-8")
        found = {ranks: translate(model or arguments.model, folder, ranks) for ranks in (1, 2)}
        same = (folder / "out1").read_bytes() == (folder / "out2").read_bytes()
    print(f"{processor()}; {arguments.model}, beam 4, {len(lines)} lines; same output: {same}")
    print_table(
        ["Ranks", "Tokens/s", "Speed-up", "Seconds, with start-up"],
        [
            [ranks, f"{speed:,.0f}", f"{speed / found[1][0]:.2f}x", f"{seconds:.1f}"]
            for ranks, (speed, seconds) in found.items()
        ],
        "A speed-up is the speed divided by that of one rank; higher is faster.",
    )


if __name__ == "__main__":
    main()
