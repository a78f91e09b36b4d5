"""What each precision costs: t5-small's chrF and agreement beside CTranslate2's, and SmolLM2's
perplexity and bytes beside llama.cpp's.
"""

from __future__ import annotations

import argparse
import math
import statistics
from pathlib import Path

import sacrebleu

from .common import LANGUAGE_MODEL, T5_PREFIX, TRANSLATOR, print_table, sample_lines
from .decoders import llama_cpp, ours, text_ids
from .engines import Comparison, comparison_parser, take_turns

PRECISIONS = ["float32", "bfloat16_dynamic", "int8", "int8_dynamic", "int4"]
PASSAGE = 512


def translation(arguments: argparse.Namespace) -> None:
    lines = sample_lines(arguments.text, arguments.sentences)
    order = sorted(range(len(lines)), key=lambda i: len(lines[i]))
    comparison = Comparison(TRANSLATOR, arguments)
    engines = [*map(comparison.ours, PRECISIONS), *map(comparison.peer, ["float32", "int8"])]
    results = take_turns(engines, [T5_PREFIX + lines[i] for i in order], 32, 1, 256)
    rows = [[name, t.same_as(results["paddle_fast float32"])] for name, t in results.items()]
    if arguments.reference:
        german = sample_lines(arguments.reference, arguments.sentences)
        references = [[german[i] for i in order]]
        for row, result in zip(rows, results.values(), strict=True):
            row.append(f"{sacrebleu.corpus_chrf(result.texts, references).score:.2f}")
    print(f"{comparison}; greedy")
    print_table(["Engine", "Same output as float32", "chrF"][: len(rows[0])], rows)


def perplexity(arguments: argparse.Namespace) -> None:
    ids = text_ids(LANGUAGE_MODEL, arguments.text)[: arguments.passages * PASSAGE + 1]
    passages = [ids[first : first + PASSAGE + 1] for first in range(0, len(ids) - 1, PASSAGE)]
    own = [ours(precision, "float32") for precision in PRECISIONS]
    own += [ours("auto", "float16"), ours("auto", "bfloat16")]
    own += [
        ours(precision, "bfloat16") for precision in ("bfloat16_dynamic", "int8_dynamic", "int4")
    ]
    rows = []
    for contenders in (own, list(map(llama_cpp, ["BF16", "Q8_0", "Q4_0"]))):
        base = None
        for contender in contenders:
            worker = contender.start(LANGUAGE_MODEL, arguments.threads, arguments.peer_python)
            values, size = worker.ask("quality", passages)
            value = math.exp(-statistics.fmean(values))
            base = base or value
            rows.append([contender.name, f"{value:.3f}", f"{value / base - 1:+.2%}", f"{size:,}"])
    print(f"{LANGUAGE_MODEL}; {len(ids) - 1} tokens, in passages of {PASSAGE}")
    caption = "A rise counts from that engine's first row, which loses no bit of the weights."
    print_table(["Engine", "Perplexity", "Rise", "Bytes of weights"], rows, caption)


def main() -> None:
    parser = comparison_parser(__doc__)
    parser.add_argument("--reference", type=Path, help="the text in German, line by line")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--passages", type=int, default=8)
    arguments = parser.parse_args()
    translation(arguments)
    perplexity(arguments)


if __name__ == "__main__":
    main()
