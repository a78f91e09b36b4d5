"""SmolLM2 in five phases: each of our precisions beside its like in llama.cpp and OpenVINO.

All engines search greedily from ids to ids, without drafts, and take turns.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

from paddle_fast.engine import _core, _library

from .common import LANGUAGE_MODEL, LARGER_MODEL, parser_with_threads, print_table, processor
from .decoders import Contender, llama_cpp, open_vino, ours, text_ids
from .engines import Worker

MODELS = {"135M": LANGUAGE_MODEL, "360M": LARGER_MODEL}
PHASES = {
    "decode": "Decode",
    "prompt": "Prompt of 512",
    "long-prompt": "Prompt of 4,096",
    "long-decode": "Decode after 4,096",
    "rows": "Decode 16 rows",
}
# A short phase is timed as one call: its rows, their prompt's tokens, and its steps.
SHORT = {"decode": (1, 1, 64), "prompt": (1, 512, 1), "rows": (16, 1, 32)}
# The two long phases share one stream. After the prompt, engines take turns of a few steps.
LONG_PROMPT, LONG_STEPS, STEPS_PER_TURN = 4096, 64, 8


def _llama_cpp(weights: str) -> list[Contender]:
    """Flash attention wins except after a long prompt.

    An 8-bit cache loses every phase. Smaller or larger passes, loading without mmap, and pinned,
    spinning threads change nothing.
    """
    return [
        llama_cpp(weights),
        llama_cpp(weights, "rows", unified=True),
        llama_cpp(weights, "long-decode", flash_attention=False),
    ]


# Each of our precisions, and the peers that it meets. llama.cpp's F16 multiplies in float32, and
# is faster than its F32 in every phase. OpenVINO's fp16 export is the one that it widens itself.
_FLOAT32 = [*_llama_cpp("F16"), open_vino("fp16", "f32", "f16"), open_vino("fp16", "f32", "u8")]
_BFLOAT16 = [
    *_llama_cpp("BF16"),
    open_vino("fp16", "bf16", "bf16"),
    open_vino("fp16", "bf16", "u8"),
]
_INT8 = [
    *_llama_cpp("Q8_0"),
    # Inputs are quantised in groups of 64: 32 is slower, and whole rows or none about half as fast.
    *(
        open_vino("int8", arithmetic, cache, DYNAMIC_QUANTIZATION_GROUP_SIZE=64)
        for arithmetic, cache in [("f32", "u8"), ("f32", "f16"), ("bf16", "bf16")]
    ),
]
_INT4 = [
    *_llama_cpp("Q4_0"),
    llama_cpp("Q4_0", "prompt", "long-prompt", cache="F32"),
    llama_cpp("Q4_0", "long-decode", flash_attention=False, cache="BF16"),
]
GROUPS = [
    (["auto"], _FLOAT32),
    (["bfloat16_dynamic"], _BFLOAT16),
    (["int8", "int8_dynamic"], _INT8),
    (["int4"], _INT4),
]

Speeds = dict[str, dict[str, float]]  # tokens per second, by an engine's name and then by phase


def _short(workers: Sequence[Worker], ids: list[int], phase: str, turns: int) -> list[float]:
    rows, length, steps = SHORT[phase]
    prompts = [ids[row * length : (row + 1) * length] for row in range(rows)]
    seconds = [[worker.ask("generate", prompts, steps) for worker in workers] for _ in range(turns)]
    return [rows * length * steps / statistics.median(own) for own in zip(*seconds, strict=True)]


def _long(workers: Sequence[Worker], ids: list[int]) -> dict[str, list[float]]:
    reading = [worker.ask("start", [ids[:LONG_PROMPT]], 1 + LONG_STEPS) for worker in workers]
    turns = range(LONG_STEPS // STEPS_PER_TURN)
    decoding = [[worker.ask("resume", STEPS_PER_TURN) for worker in workers] for _ in turns]
    return {
        "long-prompt": [LONG_PROMPT / seconds for seconds in reading],
        # A stream may work ahead of a turn, so only the sum is exact.
        "long-decode": [LONG_STEPS / sum(own) for own in zip(*decoding, strict=True)],
    }


def measure(model: str, contenders: Sequence[Contender], arguments: argparse.Namespace) -> Speeds:
    """Returns each name's best speed in each phase."""
    ids = list(itertools.islice(itertools.cycle(text_ids(model, arguments.text)), LONG_PROMPT))
    phases = {c: {*(c.only or PHASES)} & {*arguments.phases} for c in contenders}
    workers = {
        c: c.start(model, arguments.threads, arguments.peer_python) for c in contenders if phases[c]
    }
    for worker in workers.values():
        worker.ask("generate", [ids[:16]], 2)
    speeds: Speeds = {contender.name: {} for contender in workers}

    def record(phase: str, entrants: Sequence[Contender], values: Sequence[float]) -> None:
        for contender, speed in zip(entrants, values, strict=True):
            best = speeds[contender.name]
            best[phase] = max(speed, best.get(phase, 0))
            if arguments.verbose:
                print(f"{phase}: {speed:.1f} {contender.name} {contender.settings}", flush=True)

    for phase in SHORT:
        entrants = [c for c in workers if phase in phases[c]]
        record(phase, entrants, _short([workers[c] for c in entrants], ids, phase, arguments.turns))
    entrants = [c for c in workers if phases[c] - SHORT.keys()]
    runs = [_long([workers[c] for c in entrants], ids) for _ in range(arguments.long_turns)]
    for phase in runs[0]:
        by_entrant = zip(*(run[phase] for run in runs), strict=True)
        record(phase, entrants, list(map(statistics.median, by_entrant)))
    return speeds


def compare(model: str, arguments: argparse.Namespace) -> None:
    phases, speed_rows, ratio_rows = arguments.phases, [], []
    for precisions, peers in GROUPS:  # One group at a time bounds the memory.
        chosen = [precision for precision in precisions if precision in arguments.precisions]
        own = [ours("auto", "float32")] if "auto" in chosen else []
        own += [ours(precision, arguments.cache_precision) for precision in chosen]
        if not own:
            continue
        speeds = measure(model, [*own, *(peers if arguments.peer_python else [])], arguments)
        speed_rows += [[name, *(f"{row[p]:.1f}" for p in phases)] for name, row in speeds.items()]
        mine = {name: speeds.pop(name) for name in dict.fromkeys(c.name for c in own)}
        for name, row in mine.items() if speeds else ():
            ratios = [row[p] / max(peer[p] for peer in speeds.values()) for p in phases]
            ratio_rows.append([name, ", ".join(speeds), *(f"{ratio:.2f}" for ratio in ratios)])
    titles = [PHASES[phase] for phase in phases]
    print(f"{model}; {processor()}, {_core.describe()['isa']}, {arguments.threads} threads")
    print_table(
        ["Engine", *titles], speed_rows, "Tokens per second, with each peer's best settings."
    )
    if ratio_rows:
        caption = "A ratio is our speed divided by the best of those peers'; higher is faster."
        print_table(["Engine", "Peers", *titles], ratio_rows, caption)


def main() -> None:
    precisions = [precision for names, _ in GROUPS for precision in names]
    parser = parser_with_threads(__doc__)
    parser.add_argument("text", type=Path, help="English sentences, which make the prompts")
    parser.add_argument("--peer-python", help="the peers' Python; without it, only ours run")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=list(PHASES))
    parser.add_argument("--cache-precision", default="bfloat16", help="auto also runs with float32")
    parser.add_argument("--turns", type=int, default=3, help="the median of so many counts")
    parser.add_argument("--long-turns", type=int, default=1, help="the same, with 4,096 tokens")
    parser.add_argument("--verbose", action="store_true", help="print every setting's speed")
    arguments = parser.parse_args()
    if min(arguments.turns, arguments.long_turns) < 1:
        parser.error("--turns and --long-turns must be at least 1")
    _library.load_ops()  # The ops' first build must not count in any figure.
    if arguments.peer_python:
        code = (
            "from benchmarks import llama_cpp as a, open_vino as b; print(a.NAME, b.NAME, sep='; ')"
        )
        subprocess.run([arguments.peer_python, "-c", code], check=True)
    for size in arguments.models:
        compare(MODELS[size], arguments)


if __name__ == "__main__":
    main()
