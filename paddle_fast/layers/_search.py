"""PaddleNLP's search arguments, the request that they become, and the layouts of the result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from .. import _checks
from .._tensors import constant, require_tensor
from ..models._paddlenlp import BEAM_RULES, STRATEGIES, sampling_cuts
from ..ops._calls import Decoded, Tensor, fusion_decoding


def draw_seeds(rows: Tensor, weight: Tensor) -> Tensor:
    """Drawn by an op, so that they follow paddle.seed.

    One for each row, since a predictor would fold a draw that depends on no input into a constant.
    """
    seeds = paddle.randint(0, 2**31 - 1, paddle.shape(rows)[:1])
    return constant(seeds.numpy(), weight) if paddle.in_dynamic_mode() else seeds


@dataclass(frozen=True)
class SearchSettings:
    fields: dict[str, Any]  # of the request
    prefix_pad_id: int  # fills out the rows of trg_word

    def run(
        self,
        description: str,
        weights: list[Tensor],
        inputs: Mapping[str, Tensor],
        trg_word: Tensor | None,
        **fields: Any,
    ) -> Decoded:
        inputs = dict(inputs)
        if trg_word is not None:
            inputs["prefix"] = require_tensor("trg_word", trg_word)
            fields["prefix_pad_id"] = self.prefix_pad_id
        if self.fields.get("sample"):
            inputs["seeds"] = draw_seeds(next(iter(inputs.values())), weights[0])
        return fusion_decoding(description, weights, inputs, {**self.fields, **fields})

    def fused_layout(self, ids: Tensor) -> Tensor:
        """From [B, K, T] to [T, B, K]; to [T, B, 2K] for v2, and to [T, B] for sampling."""
        if self.fields["rule"] == "v2":
            ids = paddle.concat([ids, ids * 0 + self.fields["fill_id"]], axis=1)
        ids = ids.transpose([2, 0, 1])
        return ids.squeeze(2) if self.fields.get("sample") else ids


def _common(bos_id: int, eos_id: int, max_out_len: int, rel_len: bool) -> dict[str, Any]:
    return {
        "relative_length": _checks.flag("rel_len", rel_len),
        "max_new_tokens": _checks.integer("max_out_len", max_out_len, 0 if rel_len else 1),
        "start_id": bos_id,
        "fill_id": eos_id,
        "end_ids": eos_id,
    }


def beam_search(
    version: str,
    bos_id: int,
    eos_id: int,
    beam_size: int,
    max_out_len: int,
    rel_len: bool,
    alpha: float,
    diversity_rate: float = 0.0,
    prefix_pad_id: int | None = None,
) -> SearchSettings:
    fields = {
        "rule": _checks.choice("beam_search_version", version, BEAM_RULES.values()),
        "beams": _checks.integer("beam_size", beam_size, 1),
        "returned": beam_size,
        "length_penalty": _checks.real("alpha", alpha),
        "diversity_rate": _checks.real("diversity_rate", diversity_rate),
        **_common(bos_id, eos_id, max_out_len, rel_len),
    }
    return SearchSettings(fields, bos_id if prefix_pad_id is None else prefix_pad_id)


def by_strategy(
    decoding_strategy: str,
    bos_id: int,
    eos_id: int,
    beam_size: int,
    topk: int,
    topp: float,
    max_out_len: int,
    diversity_rate: float,
    rel_len: bool,
    alpha: float,
) -> SearchSettings:
    """The fused classes' arguments. Those of the other strategies lie idle, as in one YAML."""
    _checks.choice("decoding_strategy", decoding_strategy, STRATEGIES)
    if rule := BEAM_RULES.get(decoding_strategy):
        return beam_search(
            rule, bos_id, eos_id, beam_size, max_out_len, rel_len, alpha, diversity_rate
        )
    top_k, top_p = sampling_cuts(topk, topp)
    fields = {
        "rule": "v1",
        "returned": 1,
        "sample": True,
        "seed_per_row": True,
        "top_k": top_k,
        "top_p": top_p,
    }
    return SearchSettings({**fields, **_common(bos_id, eos_id, max_out_len, rel_len)}, bos_id)
