"""SmolLM2 at batch 1: paddle_fast beside CTranslate2."""

from __future__ import annotations

import tokenizers

from .ceilings import shares_of_ceiling
from .common import CHAT, LANGUAGE_MODEL, print_table, sample_lines
from .engines import CAPTION, COLUMNS, Comparison, comparison_parser, result_rows, take_turns

STEPS, PROMPT = 64, 512


def main() -> None:
    parser = comparison_parser(__doc__)
    parser.add_argument("--prompts", type=int, default=4)
    arguments = parser.parse_args()

    comparison = Comparison(LANGUAGE_MODEL, arguments)
    tokenizer = tokenizers.Tokenizer.from_file(str(comparison.folder / "tokenizer.json"))
    engines = comparison.all_engines()
    print(comparison)
    prompts = [CHAT.format(line) for line in sample_lines(arguments.text, arguments.prompts)]
    decoding = take_turns(engines, prompts, 1, 1, STEPS)
    given = sum(len(tokenizer.encode(prompt).ids) for prompt in prompts)
    shares = shares_of_ceiling(comparison, engines, prompts, given, 1, 1, STEPS)

    ids = tokenizer.encode(" ".join(sample_lines(arguments.text, 1000))).ids
    long_prompt = tokenizer.decode((ids * PROMPT)[:PROMPT])
    reading = take_turns(engines, [long_prompt] * 2, 1, 1, 1)
    rows = [
        [*row, f"{2 * PROMPT / reading[row[0]].seconds:.0f}"]
        for row in result_rows(decoding, shares)
    ]
    print_table(["Engine", *COLUMNS, f"Tokens/s in a prompt of {PROMPT}"], rows, CAPTION)


if __name__ == "__main__":
    main()
