"""What options, streaming, drafts and refilled batches cost or save, beside plain `generate`."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import paddle_fast as pf
from paddle_fast.generation import _sources

from . import large_model
from .common import (
    CHAT,
    LANGUAGE_MODEL,
    LARGER_MODEL,
    T5_PREFIX,
    TRANSLATOR,
    parser_with_threads,
    print_table,
    processor,
    sample_lines,
    share_prefixes,
    timed,
    use_drafts,
)

STEPS = 32
# No end token, so that both sides of a comparison make the same number of tokens.
PLAIN: dict[str, Any] = {"max_new_tokens": STEPS, "eos_token_id": []}
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 0}
BEAMS = {"num_beams": 4, "length_penalty": 0.6, "diversity_rate": -0.1, "num_return_sequences": 4}

Job = Callable[[], object]
Case = tuple[str, Job, Job]  # a name, the plain job, and the job to compare with it


def constraints(vocabulary: int) -> dict[str, Any]:
    words = np.random.default_rng(0).integers(3, vocabulary, (40, 3)).tolist()
    return {
        "max_new_tokens": STEPS,
        "min_new_tokens": STEPS,
        "eos_token_id": [1, 2],
        "repetition_penalty": 1.2,
        "presence_penalty": 0.3,
        "no_repeat_ngram_size": 3,
        "bad_words_ids": [word[: 1 + i % 3] for i, word in enumerate(words[:20])],
        "stop_words_ids": words[20:],
        "prefix_ids": words[0][1:],
    }


def option_cases(lines: list[str], threads: int) -> Iterator[Case]:
    model = pf.load(TRANSLATOR, device="cpu", threads=threads)
    every = {**constraints(32000), "stop_strings": ["\n\nUser:", "THE END", "```", "###"]}
    for name, method in [("greedy", {}), ("beam 4", BEAMS), ("sampling", SAMPLING)]:
        for batch in (1, 8):
            generate = partial(model.generate, [T5_PREFIX + line for line in lines[:batch]])
            plain = partial(generate, num_beams=method.get("num_beams"), **PLAIN)
            case = f"All options: t5-small, {name}, batch {batch}"
            yield case, plain, partial(generate, **every, **method)


def vocabulary_cases(lines: list[str], threads: int) -> Iterator[Case]:
    """With one of Gemma 2B's 18 layers, choosing a token has four times its usual share."""
    with tempfile.TemporaryDirectory() as folder:
        large_model.write_folder(Path(folder), layers=1)
        model = pf.load(folder, device="cpu", threads=threads)
    top_p = {**constraints(large_model.VOCABULARY), **SAMPLING, "top_k": 0}
    short: dict[str, Any] = {"max_new_tokens": 8, "min_new_tokens": 8}
    yield (
        "All options: top-p over 256,000 tokens, one layer of Gemma 2B",
        partial(model.generate, [2, 651], **PLAIN | short),
        partial(model.generate, [2, 651], **top_p | short),
    )


def stream_cases(lines: list[str], threads: int) -> Iterator[Case]:
    def read(model: pf.Model, text: str) -> object:
        return list(model.stream(text, **PLAIN))

    for name, text in [(TRANSLATOR, T5_PREFIX + lines[0]), (LANGUAGE_MODEL, lines[0])]:
        model = pf.load(name, device="cpu", threads=threads)
        plain = partial(model.generate, text, **PLAIN)
        yield f"Streaming: {name.partition('/')[2]}", plain, partial(read, model, text)


def draft_cases(lines: list[str], threads: int) -> Iterator[Case]:
    def run(model: pf.Model, inputs: list[Any], on: bool) -> None:
        use_drafts(on)
        for each in inputs:
            model.generate(each, max_new_tokens=64)
        use_drafts(False)

    sentences = [T5_PREFIX + line for line in lines[::12]]
    questions = [CHAT.format(line) for line in lines[::24]]
    cases: list[tuple[str, str, str | bool | None, list[str]]] = [
        (TRANSLATOR, "auto", None, sentences),
        (TRANSLATOR, "float32", True, sentences),
        (LANGUAGE_MODEL, "auto", None, questions),
        (LARGER_MODEL, "auto", None, questions[:4]),
        (LARGER_MODEL, "auto", LANGUAGE_MODEL, questions[:4]),
    ]
    for name, precision, draft, inputs in cases:
        job = partial(run, pf.load(name, precision, "cpu", threads, draft=draft), inputs)
        job(True)  # The copy is made once, in the first calls.
        label = f"Drafts: {name.partition('/')[2]} in {precision}, draft={draft}"
        yield label, partial(job, False), partial(job, True)


def refill_cases(lines: list[str], threads: int) -> Iterator[Case]:
    """Compares refilling with fixed batches of 32 lines that are sorted by length."""
    model = pf.load(TRANSLATOR, device="cpu", threads=threads)
    sources = sorted((model.encode(T5_PREFIX + line, True) for line in lines), key=len)

    def batches(beams: int) -> object:
        starts = range(0, len(sources), 32)
        return [model.generate(sources[i : i + 32], num_beams=beams) for i in starts]

    def refilled(beams: int) -> object:
        rows = [_sources.Source("a line", ids) for ids in sources]
        return list(_sources.decode_sources(model._loaded, rows, {"num_beams": beams}))

    for beams in (1, 4):
        name = f"Refilling: t5-small, {len(lines)} lines, beam {beams}"
        yield name, partial(batches, beams), partial(refilled, beams)


# Each group has its cases and the largest time ratio that they may have.
GROUPS = {
    "options": (option_cases, 1.10),
    "vocabulary": (vocabulary_cases, 1.10),
    "stream": (stream_cases, 1.05),
    "drafts": (draft_cases, 1.0),
    "refill": (refill_cases, 1.0),
}


def compare(plain: Job, other: Job, seconds: float) -> tuple[float, float]:
    """Returns the plain job's median time, and the median ratio of adjacent turns."""

    turns: list[tuple[float, float]] = []
    while sum(map(sum, turns)) < seconds:
        turns.append((timed(plain), timed(other)))
    return statistics.median(a for a, _ in turns), statistics.median(b / a for a, b in turns)


def main() -> None:
    parser = parser_with_threads(__doc__)
    parser.add_argument("text", type=Path, help="English sentences, one on each line")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--lines", type=int, default=192, help="to translate with refilling")
    parser.add_argument("--seconds", type=float, default=8, help="to spend on each comparison")
    arguments = parser.parse_args()
    lines = sample_lines(arguments.text, arguments.lines)
    use_drafts(False)
    share_prefixes(False)

    def rows() -> Iterator[list[str]]:
        for cases, target in map(GROUPS.__getitem__, arguments.only):
            for name, plain, other in cases(lines, arguments.threads):
                seconds, ratio = compare(plain, other, arguments.seconds)
                yield [name, f"{1e3 * seconds:.0f}", f"{ratio:.3f}x", f"{target:.2f}x"]

    print(f"{processor()}, {arguments.threads} threads")
    print_table(["Case", "Plain, ms", "Time over plain", "At most"], rows(), "Lower is faster.")


if __name__ == "__main__":
    main()
