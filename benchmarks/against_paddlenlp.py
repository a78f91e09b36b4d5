"""A PaddleNLP folder at batch 1, beam 4: paddle_fast beside InferTransformerModel."""

from __future__ import annotations

import sys
from pathlib import Path

from paddle_fast.engine import _library

from .common import parser_with_threads, print_table, processor, sample_lines
from .engines import Engine, take_turns

BEAMS, LIMIT = 4, 100


def main() -> None:
    parser = parser_with_threads(__doc__)
    parser.add_argument("folder", type=Path, help="a model folder that also holds test.bpe.en")
    parser.add_argument("--peer-python", required=True, help="a Python that has paddlenlp")
    parser.add_argument("--sentences", type=int, default=128)
    arguments = parser.parse_args()
    folder, threads = arguments.folder, arguments.threads
    _library.load_ops()
    engines = [
        Engine("PaddleNLP", arguments.peer_python, "paddlenlp", folder, count, BEAMS, LIMIT)
        for count in {1, threads}
    ]
    engines += [
        Engine(f"paddle_fast {p}", sys.executable, "paddle_fast", folder, p, threads)
        for p in ("auto", "int8", "int8_dynamic")
    ]
    lines = sample_lines(folder / "test.bpe.en", arguments.sentences)
    # A turn starts with cold caches and a sleeping worker, and our sentences are brief.
    results = take_turns(engines, lines, 1, BEAMS, LIMIT, lines_per_turn=16)
    base = results["PaddleNLP"]
    print(f"{folder.name}, batch 1, beam {BEAMS}; {processor()}, {threads} threads")
    print_table(
        ["Engine", "Tokens/s", "Speed over PaddleNLP", "Same output as it"],
        [
            [name, f"{result.speed:.0f}", f"{result.speed / base.speed:.1f}", result.same_as(base)]
            for name, result in results.items()
        ],
        "A ratio is the engine's speed divided by PaddleNLP's; higher is faster.",
    )


if __name__ == "__main__":
    main()
