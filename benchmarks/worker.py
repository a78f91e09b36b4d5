"""One engine in a process of its own: a JSON request per line in, a JSON answer per line out.

Every engine goes from text to text, so the tokenizer counts in the time and the memory of all.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .common import megabytes, reset_peak, share_prefixes, use_drafts

# An engine takes lines, a beam size and a length limit. It returns each line's text and its new
# ids, which include the end token.
Output = tuple[str, list[int]]
Generate = Callable[[list[str], int, int], list[Output]]


def start_ours(folder: str, precision: str, threads: int, early_stopping: bool = False) -> Generate:
    from paddle_fast import load

    share_prefixes(False)
    model = load(folder, precision, "cpu", threads)

    def generate(lines: list[str], beams: int, limit: int) -> list[Output]:
        options: dict[str, Any] = {"early_stopping": True} if early_stopping and beams > 1 else {}
        result = model.generate(lines, num_beams=beams, max_new_tokens=limit, **options)
        assert result.texts is not None
        return [(t[0], s[0]) for t, s in zip(result.texts, result.sequences, strict=True)]

    return generate


def start_ctranslate2(folder: str, precision: str, threads: int, workers: int = 1) -> Generate:
    import ctranslate2
    import tokenizers

    translates = "decoder_start_token" in Path(folder, "config.json").read_text()
    model = (ctranslate2.Translator if translates else ctranslate2.Generator)(
        folder, compute_type=precision, intra_threads=threads // workers, inter_threads=workers
    )
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")

    def generate(lines: list[str], beams: int, limit: int) -> list[Output]:
        tokens = [tokenizer.encode(line).tokens for line in lines]
        options: dict[str, Any] = {"beam_size": beams, "return_end_token": True}
        if workers > 1:  # Two parts for each worker, since the parts differ in length.
            options["max_batch_size"] = -(-len(lines) // (2 * workers))
        if translates:
            results = model.translate_batch(tokens, max_decoding_length=limit, **options)
            ids = [list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in results]
        else:
            options |= {"max_length": limit, "include_prompt_in_result": False}
            ids = [result.sequences_ids[0] for result in model.generate_batch(tokens, **options)]
        return [(tokenizer.decode(made), made) for made in ids]

    return generate


def start_paddlenlp(folder: str, threads: int, beams: int, limit: int) -> Generate:
    """InferTransformerModel, whose search is fixed when it is made."""
    import paddle
    import yaml
    from paddlenlp.transformers import InferTransformerModel

    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(threads)
    config = yaml.safe_load(Path(folder, "transformer.yaml").read_text())
    words = Path(folder, "vocab.txt").read_text("utf-8").splitlines()
    numbers = {word: number for number, word in enumerate(words)}
    keys = "src_vocab_size trg_vocab_size max_length n_layer n_layer n_head d_model d_inner_hid"
    sizes = [config[key] for key in keys.split()]
    sizes[2] += 1  # As PaddleNLP's scripts do.
    model = InferTransformerModel(
        *sizes, 0.0, config["weight_sharing"], beam_size=beams, max_out_len=limit
    )
    model.set_state_dict(paddle.load(f"{folder}/transformer.pdparams"))
    model.eval()

    @paddle.no_grad()
    def translate(line: str) -> Output:
        end = config["eos_idx"]
        source = [*(numbers.get(word, config["unk_idx"]) for word in line.split()), end]
        ids = model(paddle.to_tensor([source])).numpy()[0, :, 0].tolist()
        length = [*ids, end].index(end)
        return " ".join(words[i] for i in ids[:length]), ids[: length + 1]

    return lambda lines, *_: list(map(translate, lines))


# The modules that each engine needs. The clock starts after the first, and memory counts after all.
ENGINES: dict[str, tuple[list[str], Callable[..., Generate]]] = {
    "paddle_fast": (["paddle", "paddle_fast.generation._model"], start_ours),
    "ctranslate2": (["ctranslate2", "tokenizers"], start_ctranslate2),
    "paddlenlp": (["zlib", "paddlenlp"], start_paddlenlp),  # It crashes unless zlib comes first.
}


def main() -> None:
    (first, second), start = ENGINES[sys.argv[1]]
    __import__(first)
    started = time.perf_counter()
    __import__(second)
    imported = reset_peak()
    generate = start(*json.loads(sys.argv[2]))
    print(time.perf_counter() - started, flush=True)
    for line in sys.stdin:
        batches, beams, limit, drafts = json.loads(line)
        use_drafts(drafts)
        started = time.perf_counter()
        outputs = [output for batch in batches for output in generate(batch, beams, limit)]
        seconds = time.perf_counter() - started
        print(json.dumps([outputs, seconds, megabytes("VmHWM") - imported]), flush=True)


if __name__ == "__main__":
    main()
