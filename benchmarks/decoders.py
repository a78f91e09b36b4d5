"""The engines that run a decoder-only model, each with its settings."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from paddle_fast.formats._locate import find_folder

from .common import sample_lines
from .engines import Worker


@dataclass(frozen=True, eq=False)
class Contender:
    """Contenders that share a name differ only in their settings, and the best one counts."""

    name: str
    decoder: str  # its class, under benchmarks
    settings: Mapping[str, object]
    only: Collection[str] = ()  # the phases that these settings can win, if not all

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("paddle_fast")

    def start(self, model: str, threads: int, peer_python: str) -> Worker:
        python = sys.executable if self.is_ours else peer_python
        arguments = [find_folder(model), Path(model).name, threads], self.settings
        return Worker(python, "decoder_worker", self.decoder, arguments)


def ours(precision: str, cache: str) -> Contender:
    settings = {"precision": precision, "cache_precision": cache}
    return Contender(f"paddle_fast {precision}, {cache} cache", "decoder_worker:Decoder", settings)


def llama_cpp(weights: str, *only: str, **settings: object) -> Contender:
    settings = {"weights": weights, **settings}
    return Contender(f"llama.cpp {weights}", "llama_cpp:Decoder", settings, only)


def open_vino(weights: str, arithmetic: str, cache: str, **properties: object) -> Contender:
    name = f"OpenVINO {'int8' if weights == 'int8' else arithmetic}"
    hints = {"INFERENCE_PRECISION_HINT": arithmetic, "KV_CACHE_PRECISION": cache}
    return Contender(name, "open_vino:Decoder", {"weights": weights, **hints, **properties})


def text_ids(model: str, text: Path) -> list[int]:
    """The tokens of a file's first thousand lines, as one text."""
    tokenizer = tokenizers.Tokenizer.from_file(str(find_folder(model) / "tokenizer.json"))
    return tokenizer.encode(" ".join(sample_lines(text, 1000))).ids
