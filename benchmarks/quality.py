"""Agreement with other implementations on real text, at more length than the tests can afford.

Every output that differs is listed with its gap: how much better transformers scores its own output
than ours, in double precision. A gap near zero is a tie that rounding decided.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import sacrebleu
import torch
import transformers

import paddle_fast as pf

from .common import T5_PREFIX, print_table, sample_lines

MAX_NEW_TOKENS = 128


def gap(model: Any, source: list[int], theirs: list[int], ours: list[int], beams: int) -> float:
    def scores(made: list[int]) -> Any:
        logits = model(torch.tensor([source]), decoder_input_ids=torch.tensor([[0, *made]])).logits
        return logits[0].double().log_softmax(-1)[range(len(made)), made]

    if beams > 1:
        return float(scores(theirs).mean() - scores(ours).mean())
    fork = next(i for i, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b)
    return float(scores(theirs)[fork] - scores(ours)[fork])


@torch.no_grad()
def compare_t5(name: str, lines: list[str], beams: int) -> list[object]:
    ours, theirs = pf.load(name), transformers.T5ForConditionalGeneration.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options: dict[str, Any] = {"num_beams": beams, "max_new_tokens": MAX_NEW_TOKENS}
    texts, gaps = sorted((T5_PREFIX + line for line in lines), key=len), []
    for first in range(0, len(texts), 10):
        batch = texts[first : first + 10]
        expected = theirs.generate(**tokenizer(batch, padding=True, return_tensors="pt"), **options)
        found = ours.generate(batch, **options).sequences
        for text, padded, (made,) in zip(batch, expected[:, 1:].tolist(), found, strict=True):
            wanted = padded[: padded.index(1) + 1] if 1 in padded else padded
            if made != wanted:
                gaps.append(f"{gap(theirs, tokenizer(text).input_ids, wanted, made, beams):.1e}")
    return [name, beams, f"{len(texts) - len(gaps)} of {len(texts)}", ", ".join(gaps)]


def compare_paddlenlp(folder: Path, precision: str, beams: int) -> list[object]:
    def read(name: str) -> list[str]:
        return (folder / name).read_text("utf-8").splitlines()

    def bleu(lines: list[str]) -> str:
        words = [line.replace("@@ ", "") for line in lines]
        score = sacrebleu.corpus_bleu(
            words, [read("test.reference.de")], tokenize="none", force=True
        )
        return f"{score.score:.2f}"

    expected = read(f"test.paddlenlp-{'greedy' if beams == 1 else f'beam{beams}'}.de")
    texts = pf.load(folder, precision).generate(read("test.bpe.en"), num_beams=beams).texts
    found = [row[0] for row in texts or []]
    same = f"{sum(map(str.__eq__, found, expected))} of {len(expected)}"
    return [precision, beams, same, bleu(found), bleu(expected)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="English sentences, one per line")
    parser.add_argument("--sentences", type=int, default=100, help="of the first 1,000")
    parser.add_argument(
        "--paddlenlp",
        type=Path,
        help="a model folder that also holds test.bpe.en, test.reference.de and PaddleNLP's "
        "outputs test.paddlenlp-{greedy,beam4}.de",
    )
    arguments = parser.parse_args()
    if folder := arguments.paddlenlp:
        precisions = ["auto", "float16", "int8", "int8_dynamic"]
        rows = [compare_paddlenlp(folder, p, k) for p in precisions for k in (1, 4)]
        print_table(["Precision", "Beam", "Same as PaddleNLP", "BLEU", "PaddleNLP's BLEU"], rows)
    torch.set_num_threads(2)  # Importing Paddle has set it to one.
    lines = sample_lines(arguments.text, arguments.sentences)
    models = ["google-t5/t5-small", "google/flan-t5-small"]
    rows = [compare_t5(name, lines, beams) for name in models for beams in (1, 4)]
    print_table(["Model", "Beam", "Same ids as transformers", "Gaps"], rows)


if __name__ == "__main__":
    main()
