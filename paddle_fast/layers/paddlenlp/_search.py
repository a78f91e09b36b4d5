"""PaddleNLP's search arguments, the `SearchOptions` that they become, and the result's layout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import paddle
from paddle import Tensor

from ...base import _checks
from ...base._tensors import require_tensor
from ...engine._calls import Decoded, fusion_decoding
from ...engine._requests import GenerateRequest, Method, SearchOptions, Sources
from ...families._translation_run import BEAM_RULES, STRATEGIES, idle_settings, sampling_cuts
from ...generation._graph import draw_seeds

_CHECKS: dict[str, Callable[[str, object], object]] = {
    "decoding_strategy": lambda name, value: _checks.choice(name, value, STRATEGIES),
    "beam_size": lambda name, value: _checks.integer(name, value, 1),
    "topk": _checks.integer,
    "topp": _checks.real,
    "max_out_len": _checks.integer,
    "diversity_rate": _checks.real,
    "rel_len": _checks.flag,
    "alpha": _checks.real,
    "output_time_major": _checks.flag,
}


def strategy_of(beam_search_version: object) -> str:
    strategies: dict[object, str] = {rule: strategy for strategy, rule in BEAM_RULES.items()}
    return strategies[_checks.choice("beam_search_version", beam_search_version, strategies)]


@dataclass
class Search:
    """A layer's settings. Those that its strategy does not read lie idle, as in a YAML."""

    bos_id: int
    eos_id: int
    prefix_pad_id: int  # fills out the rows of trg_word
    decoding_strategy: str
    beam_size: int
    max_out_len: int
    rel_len: bool
    alpha: float
    diversity_rate: float = 0.0
    topk: int = 1
    topp: float = 0.0
    output_time_major: bool = True
    plain: bool = False  # True for InferTransformerModel, whose v1 ignores rel_len
    traced: bool = False  # A static graph holds the settings, so they can no longer change.

    def __post_init__(self) -> None:
        self._options()

    @property
    def beam_search_version(self) -> str | None:
        return BEAM_RULES.get(self.decoding_strategy)

    @property
    def _method(self) -> Method:
        return BEAM_RULES.get(self.decoding_strategy, "sampling")

    def _idle(self) -> list[str]:
        return idle_settings(self._method, fused=not self.plain)

    def assign(self, name: str, value: object) -> None:
        """Changes a setting. The next call checks `topk` against `topp`, since both may change."""
        if name == "beam_search_version":
            name, value = "decoding_strategy", strategy_of(value)
        value = _CHECKS[name](name, value)
        if value == getattr(self, name):
            return
        if self.traced:
            raise AttributeError(
                f"{name} cannot become {value!r}, since a static graph has been made with "
                f"{getattr(self, name)!r}; give it to the constructor of a new layer"
            )
        if name in self._idle():
            version = self.beam_search_version
            search = f"beam search {version}" if version else "sampling"
            raise AttributeError(
                f"{name} would have no effect on {search}; first choose a search that reads it"
            )
        setattr(self, name, value)

    def _options(self) -> SearchOptions:
        def read(name: str) -> Any:
            return _CHECKS[name](name, getattr(self, name))

        read("decoding_strategy"), read("output_time_major")
        relative = read("rel_len") and "rel_len" not in self._idle()
        options = SearchOptions(
            method=self._method,
            max_new_tokens=(_checks.integer("max_out_len", self.max_out_len, int(not relative)),),
            relative_length=relative,
            end_ids=(self.eos_id,),
            fill_id=self.eos_id,
        )
        if self._method == "sampling":
            top_k, top_p = sampling_cuts(self.topk, self.topp)
            return replace(options, top_k=(top_k,), top_p=(top_p,))
        return replace(
            options,
            num_beams=read("beam_size"),
            returned=read("beam_size"),
            length_penalty=(read("alpha"),),
            diversity_rate=(read("diversity_rate"),),
        )

    def run(
        self, description: str, weights: list[Tensor], sources: Sources, trg_word: Tensor | None
    ) -> Decoded:
        options = self._options()
        self.traced |= not paddle.in_dynamic_mode()
        request = GenerateRequest(
            sources._replace(start_id=self.bos_id),
            options,
            prefix=None if trg_word is None else require_tensor("trg_word", trg_word),
            prefix_pad_id=self.prefix_pad_id,
            seeds=draw_seeds(sources) if options.method == "sampling" else None,
        )
        return fusion_decoding(description, weights, request)

    def fused_layout(self, ids: Tensor) -> Tensor:
        """From [B, K, T] to [T, B, K]; to [T, B, 2K] for v2, and to [T, B] for sampling."""
        if self.beam_search_version == "v2":
            ids = paddle.concat([ids, ids * 0 + self.eos_id], axis=1)
        ids = ids.transpose([2, 0, 1])
        return ids if self.beam_search_version else ids.squeeze(2)
