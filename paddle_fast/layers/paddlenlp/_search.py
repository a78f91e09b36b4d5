"""PaddleNLP's search arguments, the request that they become, and the layouts of the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from ...base import _checks
from ...base._tensors import require_tensor
from ...engine._calls import Decoded, Tensor, fusion_decoding
from ...families._paddlenlp import BEAM_RULES, STRATEGIES, sampling_cuts


def draw_seeds(rows: Tensor) -> Tensor:
    """Drawn by an op, so that they follow paddle.seed.

    One for each row, since a predictor would fold a draw that depends on no input into a constant.
    """
    return paddle.randint(0, 2**31 - 1, paddle.shape(rows)[:1])


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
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


def strategy_of(beam_search_version: str) -> str:
    strategies = {rule: strategy for strategy, rule in BEAM_RULES.items()}
    return strategies[_checks.choice("beam_search_version", beam_search_version, strategies)]


@dataclass
class Search:
    """The settings of the other strategies lie idle, as they do in one YAML."""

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
    plain: bool = False  # InferTransformerModel's, whose v1 ignores rel_len
    traced: bool = False  # A graph holds the settings.

    def __post_init__(self) -> None:
        self._fields()

    @property
    def beam_search_version(self) -> str | None:
        return BEAM_RULES.get(self.decoding_strategy)

    def _idle(self) -> tuple[str, ...]:
        if self.beam_search_version is None:
            return "beam_size", "alpha", "diversity_rate"
        if self.beam_search_version == "v1":
            return "topk", "topp", "alpha", *["rel_len"] * self.plain
        return "topk", "topp"

    def assign(self, name: str, value: Any) -> None:
        """The next call checks `topk` and `topp` as a pair, since both may have to change."""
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

    def _fields(self) -> dict[str, Any]:
        def read(name: str) -> Any:
            return _CHECKS[name](name, getattr(self, name))

        rule = BEAM_RULES.get(read("decoding_strategy"))
        relative = read("rel_len") and "rel_len" not in self._idle()
        read("output_time_major")
        fields = {
            "rule": rule or "v1",
            "relative_length": relative,
            "max_new_tokens": _checks.integer("max_out_len", self.max_out_len, int(not relative)),
            "start_id": self.bos_id,
            "fill_id": self.eos_id,
            "end_ids": self.eos_id,
        }
        if rule is None:
            top_k, top_p = sampling_cuts(self.topk, self.topp)
            sampling = {"sample": True, "seed_per_row": True, "top_k": top_k, "top_p": top_p}
            return {**fields, "returned": 1, **sampling}
        return {
            **fields,
            "beams": read("beam_size"),
            "returned": read("beam_size"),
            "length_penalty": read("alpha"),
            "diversity_rate": read("diversity_rate"),
        }

    def run(
        self,
        description: str,
        weights: list[Tensor],
        inputs: Mapping[str, Tensor],
        trg_word: Tensor | None,
        **fields: Any,
    ) -> Decoded:
        inputs, fields = dict(inputs), {**self._fields(), **fields}
        self.traced |= not paddle.in_dynamic_mode()
        if trg_word is not None:
            inputs["prefix"] = require_tensor("trg_word", trg_word)
            fields["prefix_pad_id"] = self.prefix_pad_id
        if fields.get("sample"):
            inputs["seeds"] = draw_seeds(next(iter(inputs.values())))
        return fusion_decoding(description, weights, inputs, fields)

    def fused_layout(self, ids: Tensor) -> Tensor:
        """From [B, K, T] to [T, B, K]; to [T, B, 2K] for v2, and to [T, B] for sampling."""
        if self.beam_search_version == "v2":
            ids = paddle.concat([ids, ids * 0 + self.eos_id], axis=1)
        ids = ids.transpose([2, 0, 1])
        return ids if self.beam_search_version else ids.squeeze(2)
