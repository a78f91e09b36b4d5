"""What int8 costs: t5-small's chrF and agreement beside CTranslate2's, and SmolLM2's perplexity."""

from __future__ import annotations

import math
from pathlib import Path

import paddle
import sacrebleu
import tokenizers

import paddle_fast as pf
from paddle_fast.formats._locate import find_folder

from .common import LANGUAGE_MODEL, T5_PREFIX, TRANSLATOR, print_table, sample_lines
from .engines import Comparison, comparison_parser, take_turns

PASSAGES, PASSAGE = 8, 512


def perplexity(precision: str, lines: list[str]) -> float:
    folder = find_folder(LANGUAGE_MODEL)
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" ".join(lines)).ids
    model = pf.load(folder, precision)
    losses: list[float] = []
    for first in range(0, min(len(ids) - 1, PASSAGES * PASSAGE), PASSAGE):
        passage = paddle.to_tensor([ids[first : first + PASSAGE + 1]])
        logits = model(passage[:, :-1])[0]
        loss = paddle.nn.functional.cross_entropy(logits, passage[0, 1:], reduction="none")
        losses += loss.numpy().ravel().tolist()
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = comparison_parser(__doc__)
    parser.add_argument("--reference", type=Path, help="the text in German, line by line")
    parser.add_argument("--sentences", type=int, default=1000)
    arguments = parser.parse_args()
    lines = sample_lines(arguments.text, arguments.sentences)
    order = sorted(range(len(lines)), key=lambda i: len(lines[i]))

    comparison, precisions = Comparison(TRANSLATOR, arguments), ["float32", "int8", "int8_dynamic"]
    engines = [*map(comparison.ours, precisions), *map(comparison.peer, precisions[:2])]
    results = take_turns(engines, [T5_PREFIX + lines[i] for i in order], 32, 1, 256)
    rows = [[name, t.same_as(results["paddle_fast float32"])] for name, t in results.items()]
    if arguments.reference:
        german = sample_lines(arguments.reference, arguments.sentences)
        references = [[german[i] for i in order]]
        for row, result in zip(rows, results.values(), strict=True):
            row.append(f"{sacrebleu.corpus_chrf(result.texts, references).score:.2f}")
    print(f"{comparison}; greedy")
    print_table(["Engine", "Same output as float32", "chrF"][: len(rows[0])], rows)
    figures = (f"{p} {perplexity(p, lines):.3f}" for p in precisions)
    print(f"{LANGUAGE_MODEL}'s perplexity on the same text: {', '.join(figures)}.")


if __name__ == "__main__":
    main()
