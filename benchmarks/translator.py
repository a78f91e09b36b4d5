"""One engine in a process of its own: a JSON request per line in, a JSON answer per line out.

Both engines go from text to text, so the tokenizer counts in the time and the memory of both.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from .common import megabytes

# From lines and a beam size to each line's text and number of tokens, the end token included.
Translate = Callable[[list[str], int], list[tuple[str, int]]]
MAX_NEW_TOKENS = 256


def import_ours() -> Callable[[str, str, int], Translate]:
    from paddle_fast import load

    def start(folder: str, precision: str, threads: int) -> Translate:
        model = load(folder, precision, "cpu", threads)

        def translate(lines: list[str], beams: int) -> list[tuple[str, int]]:
            result = model.generate(lines, num_beams=beams, max_new_tokens=MAX_NEW_TOKENS)
            assert result.texts is not None
            return [(t[0], len(s[0])) for t, s in zip(result.texts, result.sequences, strict=True)]

        return translate

    return start


def import_peer() -> Callable[[str, str, int], Translate]:
    import ctranslate2
    import tokenizers

    def start(folder: str, precision: str, threads: int) -> Translate:
        model = ctranslate2.Translator(folder, compute_type=precision, intra_threads=threads)
        tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")

        def translate(lines: list[str], beams: int) -> list[tuple[str, int]]:
            results = model.translate_batch(
                [tokenizer.encode(line).tokens for line in lines],
                beam_size=beams,
                max_decoding_length=MAX_NEW_TOKENS,
                return_end_token=True,
            )
            ids = [list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in results]
            return [(tokenizer.decode(made), len(made)) for made in ids]

        return translate

    return start


def main() -> None:
    engine, folder, precision, threads = sys.argv[1:]
    start = import_ours() if engine == "paddle_fast" else import_peer()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    imported = megabytes("VmRSS")
    translate = start(folder, precision, int(threads))
    for line in sys.stdin:
        batches, beams = json.loads(line)
        started = time.perf_counter()
        outputs = [output for batch in batches for output in translate(batch, beams)]
        seconds = time.perf_counter() - started
        print(json.dumps([outputs, seconds, megabytes("VmHWM") - imported]), flush=True)


if __name__ == "__main__":
    main()
