"""t5-small on real sentences: paddle_fast beside CTranslate2 and the machine's ceilings."""

from __future__ import annotations

from pathlib import Path

import matplotlib
import tokenizers
from matplotlib.figure import Figure

from .ceilings import shares_of_ceiling
from .common import T5_PREFIX, TRANSLATOR, print_table, sample_lines
from .engines import (
    CAPTION,
    COLUMNS,
    PEERS,
    Comparison,
    Result,
    comparison_parser,
    result_rows,
    take_turns,
)

MAX_NEW_TOKENS = 256

# Batch and beam. Batch 1 comes first, because peak memory never falls.
WORKLOADS = [(1, 1), (1, 4), (32, 4)]


def draw(workloads: dict[str, dict[str, Result]], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    figure.suptitle(f"Output tokens per second (longer is faster)\n{title}", fontsize=9)
    charts = figure.subplots(1, len(workloads), sharey=True)
    for chart, (workload, results) in zip(charts, workloads.items(), strict=True):
        names = sorted(
            results, key=lambda name: ("paddle" in name, "int8" in name, "auto" in name, name)
        )
        colours = ["#2932e1" if name.startswith("paddle") else "#999999" for name in names]
        bars = chart.barh(names, [results[name].speed for name in names], color=colours)
        chart.bar_label(bars, fmt="%.0f", padding=2)
        chart.set_title(workload, fontsize=10)
        chart.set_xticks([])
        chart.margins(x=0.15)
        chart.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": TRANSLATOR}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = comparison_parser(__doc__)
    parser.add_argument("--sentences", type=int, default=16, help="at batch 1; batches get 4x")
    parser.add_argument("--chart", type=Path, default="build/speed.svg")
    arguments = parser.parse_args()

    comparison = Comparison(TRANSLATOR, arguments)
    tokenizer = tokenizers.Tokenizer.from_file(str(comparison.folder / "tokenizer.json"))
    engines = comparison.all_engines()
    print(comparison)
    workloads, rows = {}, []
    for batch, beams in WORKLOADS:
        count = arguments.sentences * (1 if batch == 1 else 4)
        lines = sorted((T5_PREFIX + line for line in sample_lines(arguments.text, count)), key=len)
        label = f"batch {batch}, " + ("greedy" if beams == 1 else f"beam {beams}")
        results = workloads[label] = take_turns(engines, lines, batch, beams, MAX_NEW_TOKENS)
        sources = sum(len(tokenizer.encode(line).ids) for line in lines)
        shares = shares_of_ceiling(
            comparison, engines, lines, sources, batch, beams, MAX_NEW_TOKENS
        )
        rows += [[label, *row] for row in result_rows(results, shares)]
    print_table(["Workload", "Engine", *COLUMNS], rows, CAPTION)
    loads = (f"{engine.name} {engine.load_seconds:.1f} s" for engine in engines[: len(PEERS)])
    print(f"Ready after `import paddle`: {', '.join(loads)}.")
    draw(workloads, str(comparison), arguments.chart)


if __name__ == "__main__":
    main()
