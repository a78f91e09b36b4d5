"""FasterTransformer's search arguments, the request that they become, and its list of outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import paddle

from ...base import _checks
from ...base._tensors import constant, is_tensor, without_gradient
from ...engine._calls import Tensor, fusion_decoding, fusion_score
from ...formats._checkpoint import Profile
from ...generation import _inputs, _options
from ...generation._decoding import draw_seed
from ...generation._options import listed
from ..paddlenlp._search import draw_seeds

# generate's options that go by another name here.
_NAMES = {
    "num_beams": "beam_width",
    "max_new_tokens": "max_seq_len",
    "min_new_tokens": "min_length",
    "diversity_rate": "beam_search_diversity_rate",
    "length_penalty": "len_penalty",
    "seed": "random_seed",
}


def _plain(name: str, value: Any) -> Any:
    """Python's numbers, from an array's or a tensor's."""
    if is_tensor(value) and not isinstance(value, paddle.base.core.eager.Tensor):
        raise TypeError(
            f"{name} is a tensor of the static graph; there it must be a constant, such as a list"
        )
    return _checks.plain(value)


def _option(name: str, value: Any) -> Any:
    """One number, or a list with one for each row."""
    value = _plain(name, value)
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else list(value)


def _words(name: str, given: Any, vocabulary: int, batch: int) -> list[list[list[int]]]:
    """Each row's words from [batch, 2, n], or those of all rows from [2, n]."""
    grid = np.array(_plain(name, given), object)
    if grid.ndim not in (2, 3) or grid.shape[-2] != 2:
        raise ValueError(
            f"{name} has the shape {list(grid.shape)}; it must be [batch, 2, n] or [2, n]"
        )
    if grid.ndim == 3 and batch != -1:
        _checks.one_for_each(name, grid, batch)
    found = []
    for row, (ids, offsets) in enumerate(grid if grid.ndim == 3 else [grid]):
        at = f"{name}[{row}]" if grid.ndim == 3 else name
        given_ends = [
            _checks.integer(f"{at}[1][{i}]", end, -1, len(ids)) for i, end in enumerate(offsets)
        ]
        ends = [0, *given_ends[: len(given_ends) - given_ends.count(-1)]]
        if any(end <= start for start, end in pairwise(ends)):
            raise ValueError(
                f"{at}[1] is {given_ends}; the words' ends must rise, and then only -1 follow"
            )
        tokens = _checks.token_ids(f"{at}[0]", ids[: ends[-1]], vocabulary)
        found.append([tokens[start:end] for start, end in pairwise(ends)])
    return found


def _seeds(seeds: np.ndarray, like: Tensor) -> Tensor:
    """A graph's constants pass through floating point, so there they come 16 bits at a time."""
    if paddle.in_dynamic_mode():
        return constant(seeds, like)
    total, base = constant(seeds >> 48, like), constant(np.array([1 << 16]), like)
    for shift in (32, 16, 0):
        total = total * base + constant(seeds >> shift & 0xFFFF, like)
    return total


def _filled(tensor: Tensor, width: int, filler: Tensor) -> Tensor:
    """[B, K, up to width] to [B, K, width], with `filler` [B, K]."""
    return paddle.concat([tensor, paddle.tile(filler.unsqueeze(2), [1, 1, width])], 2)[:, :, :width]


@dataclass(frozen=True)
class Arguments:
    beam_width: Any
    max_seq_len: Any
    top_k: Any
    top_p: Any
    beam_search_diversity_rate: Any
    temperature: Any
    len_penalty: Any
    repetition_penalty: Any
    presence_penalty: Any
    min_length: Any
    random_seed: Any
    is_return_output_log_probs: Any
    is_return_cum_log_probs: Any
    is_return_cross_attentions: Any
    bad_words_list: Any
    stop_words_list: Any
    beam_name: str = "beam_width"  # What the caller's signature calls it.

    def _get(self, option: str, default: Any = None) -> Any:
        name = _NAMES.get(option, option)
        shown = self.beam_name if option == "num_beams" else name
        return default if (value := _option(shown, getattr(self, name))) is None else value

    def _wants(self, name: str) -> bool:
        return _checks.switch(name, self._get(name, False))

    def _method(self) -> dict[str, Any]:
        """In generate's terms. The arguments of the method that is not chosen lie idle."""
        beams = _checks.integer(self.beam_name, self._get("num_beams", 1), 1)
        if beams > 1:
            scoring = {name: self._get(name, 0) for name in ("length_penalty", "diversity_rate")}
            return {
                "num_beams": beams,
                "num_return_sequences": beams,
                "early_stopping": True,
                **scoring,
            }
        top_k, top_p = listed(self._get("top_k", 0)), listed(self._get("top_p", 0))
        if len({len(top_k), len(top_p)} - {1}) > 1:
            raise ValueError(
                f"top_k has {len(top_k)} entries and top_p {len(top_p)}; each needs one, or one "
                "for each input"
            )
        # A top_p of 0 cuts nothing, and neither does a top_k of 0; but both together mean greedy.
        pairs = np.broadcast(np.array(top_k, object), np.array(top_p, object))
        top_k, top_p = zip(
            *((1 if k == p == 0 else k, 1 if p == 0 else p) for k, p in pairs), strict=True
        )
        if all(k == p == 1 for k, p in zip(top_k, top_p, strict=True)):
            return {}
        return {
            "do_sample": True,
            "top_k": _option("top_k", top_k),
            "top_p": _option("top_p", top_p),
        }

    def _request(self, profile: Profile, batch: int) -> tuple[dict[str, Any], np.ndarray | None]:
        """The fields, and the seeds if they are given and needed. `batch` is -1 if unknown."""
        if self.repetition_penalty is not None and self.presence_penalty is not None:
            raise ValueError(
                "repetition_penalty and presence_penalty are both given; one must be None"
            )
        if self.max_seq_len is None:
            raise TypeError("max_seq_len is None; it must be an integer")
        shared = ["max_new_tokens", "min_new_tokens", "repetition_penalty", "presence_penalty"]
        options = {name: self._get(name) for name in shared} | self._method()
        temperature, seed = self._get("temperature", 1), self._get("seed")
        rows = batch if batch >= 0 else None
        try:
            search = _options.resolve(profile, options, rows)
            # Unlike generate's, this temperature also acts without sampling.
            warm = _options.resolve(profile, {"do_sample": True, "temperature": temperature}, rows)
            seeds = None
            if search.sample and seed is None and profile.split:
                seed = draw_seed(profile)
            if search.sample and seed is not None:
                seeds = _inputs.read_seeds(seed, len(listed(seed)) if rows is None else rows, 1)
        except (TypeError, ValueError) as error:
            renamed = re.sub(r"\w+", lambda word: _NAMES.get(word[0], word[0]), str(error))
            raise type(error)(renamed) from None
        fields = dict(search.fields)
        if temperature != 1:
            fields["temperature"] = warm.fields["temperature"]
        # Also unlike generate, these may ban the end token.
        for key in ("bad_words", "stop_words"):
            if (given := getattr(self, f"{key}_list")) is not None:
                words = _words(f"{key}_list", given, profile.vocabulary, batch)
                fields |= _options.word_fields(key, words)
        return fields, seeds

    def run(
        self,
        description: str,
        weights: list[Tensor],
        profile: Profile,
        sources: Mapping[str, Tensor],
    ) -> list[Tensor]:
        """Ids and lengths, and then the outputs that were asked for."""
        first = next(iter(sources.values()))
        fields, given = self._request(profile, first.shape[0])
        seeds = None
        if fields.get("sample"):
            fields["seed_per_row"] = given is None or len(given) != 1
            seeds = draw_seeds(first) if given is None else _seeds(given, weights[0])
        decoded = fusion_decoding(description, weights, {**sources, "seeds": seeds}, fields)
        width = max(listed(fields["max_new_tokens"]))
        ids = _filled(decoded.ids, width, paddle.full_like(decoded.lengths, fields["fill_id"]))
        outputs = [ids, decoded.lengths]
        if self._wants("is_return_output_log_probs"):
            outputs.append(
                _filled(decoded.log_probabilities, width, paddle.zeros_like(decoded.scores))
            )
        if self._wants("is_return_cum_log_probs"):
            # A beam that found no hypothesis keeps its score of -inf.
            total = decoded.log_probabilities.sum(2)
            outputs.append(paddle.where(decoded.lengths > 0, total, decoded.scores))
        if self._wants("is_return_cross_attentions"):
            made = paddle.ones_like(ids).cumsum(2, "int32") <= decoded.lengths.unsqueeze(2)
            target = paddle.where(made, ids, paddle.full_like(ids, -1))
            request = {"start_id": profile.start_id, "attentions": True}
            outputs.append(
                fusion_score(description, weights, {**sources, "target": target}, request)[1]
            )
        return list(map(without_gradient, outputs))
