"""FasterTransformer's search arguments, the `SearchOptions` that they become, and its outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import paddle
from paddle import Tensor

from ...base import _checks
from ...base._tensors import constant, is_tensor, without_gradient
from ...engine._calls import fusion_decoding, fusion_score
from ...engine._requests import (
    GenerateRequest,
    PerRow,
    ScoreRequest,
    SearchOptions,
    Seeds,
    Sources,
    Words,
)
from ...formats._checkpoint import Profile
from ...generation._batch import draw_seed
from ...generation._inputs import read_seeds
from ...generation._options import listed, per_row, require_at_most
from ..paddlenlp._search import draw_seeds

_T = TypeVar("_T")


def _plain(name: str, value: object) -> object:
    """Converts an array or an eager tensor to Python's numbers and lists."""
    if is_tensor(value) and not isinstance(value, paddle.base.core.eager.Tensor):
        raise TypeError(
            f"{name} is a tensor of the static graph; there it must be a constant, such as a list"
        )
    return _checks.plain(value)


def _option(name: str, value: object) -> object:
    """One number, or a list with one for each row. A list of one number stands for all rows."""
    value = _plain(name, value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _words(name: str, given: object, vocabulary: int, rows: int | None) -> PerRow[Words]:
    """Each row's words from [batch, 2, n], or those of all rows from [2, n]."""
    if given is None:
        return ((),)
    grid = np.array(_plain(name, given), object)
    if grid.ndim not in (2, 3) or grid.shape[-2] != 2:
        raise ValueError(
            f"{name} has the shape {list(grid.shape)}; it must be [batch, 2, n] or [2, n]"
        )
    if grid.ndim == 3 and rows is not None:
        _checks.one_for_each(name, grid, rows)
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
        found.append(tuple(tuple(tokens[start:end]) for start, end in pairwise(ends)))
    return tuple(found)


def _seed_tensor(seeds: np.ndarray, like: Tensor) -> Tensor:
    """A graph's constants pass through floating point, so there they come 16 bits at a time."""
    if paddle.in_dynamic_mode():
        return constant(seeds, like)
    total, base = constant(seeds >> 48, like), constant(np.array([1 << 16]), like)
    for shift in (32, 16, 0):
        total = total * base + constant(seeds >> shift & 0xFFFF, like)
    return total


def _filled(tensor: Tensor, width: int, filler: Tensor) -> Tensor:
    """Pads [B, K, up to width] to [B, K, width] with `filler` [B, K]."""
    return paddle.concat([tensor, paddle.tile(filler.unsqueeze(2), [1, 1, width])], 2)[:, :, :width]


@dataclass(frozen=True)
class Arguments:
    beam_width: object
    max_seq_len: object
    top_k: object
    top_p: object
    beam_search_diversity_rate: object
    temperature: object
    len_penalty: object
    repetition_penalty: object
    presence_penalty: object
    min_length: object
    random_seed: object
    is_return_output_log_probs: object
    is_return_cum_log_probs: object
    is_return_cross_attentions: object
    bad_words_list: object
    stop_words_list: object
    beam_name: str  # beam_width's name in the caller's signature

    @staticmethod
    def of(given: Mapping[str, object], beam_name: str) -> Arguments:
        """Picks the search arguments out of the local variables of a layer's `forward`."""
        given = {**given, "beam_width": given[beam_name], "beam_name": beam_name}
        return Arguments(**{field.name: given[field.name] for field in fields(Arguments)})  # type: ignore[arg-type]

    def _get(self, name: str, default: object = None) -> object:
        return default if (value := _option(name, getattr(self, name))) is None else value

    def _wants(self, name: str) -> bool:
        return _checks.switch(name, self._get(name, False))

    def _options(self, profile: Profile, rows: int | None) -> SearchOptions:
        """The arguments of the methods that are not chosen lie idle. `rows` is None if unknown."""

        def read(name: str, check: Callable[[str, object], _T], default: object) -> PerRow[_T]:
            return per_row(name, self._get(name, default), check, rows)

        if self.repetition_penalty is not None and self.presence_penalty is not None:
            raise ValueError(
                "repetition_penalty and presence_penalty are both given; one must be None"
            )
        end_id, size = profile.defaults["eos_token_id"], profile.vocabulary
        options = SearchOptions(
            method="greedy",
            max_new_tokens=read("max_seq_len", partial(_checks.integer, low=1), None),
            min_new_tokens=read("min_length", _checks.integer, 0),
            end_ids=(end_id,),
            fill_id=end_id,
            repetition_penalty=read("repetition_penalty", _checks.real, 1),
            presence_penalty=read("presence_penalty", _checks.real, 0),
            # Unlike generate's, the temperature acts without sampling too, and the end token can
            # be banned.
            temperature=read("temperature", _checks.real, 1),
            bad_words=_words("bad_words_list", self.bad_words_list, size, rows),
            stop_words=_words("stop_words_list", self.stop_words_list, size, rows),
        )
        require_at_most("min_length", options.min_new_tokens, "max_seq_len", options.max_new_tokens)
        width = _option(self.beam_name, self.beam_width)
        if width is None or (beams := _checks.integer(self.beam_name, width, 1)) == 1:
            return self._with_one_beam(options, rows)
        return replace(
            options,
            method="hugging_face",
            num_beams=beams,
            returned=beams,
            early_stopping=True,
            length_penalty=read("len_penalty", _checks.real, 0),
            diversity_rate=read("beam_search_diversity_rate", _checks.real, 0),
        )

    def _with_one_beam(self, greedy: SearchOptions, rows: int | None) -> SearchOptions:
        top_k, top_p = listed(self._get("top_k", 0)), listed(self._get("top_p", 0))
        if len({len(top_k), len(top_p)} - {1}) > 1 or (rows != 0 and not (top_k and top_p)):
            raise ValueError(
                f"top_k has {len(top_k)} entries and top_p {len(top_p)}; each needs one, or one "
                "for each input"
            )
        # A top_p of 0 cuts nothing, and neither does a top_k of 0; but both together mean greedy.
        pairs = np.broadcast(np.array(top_k, object), np.array(top_p, object))
        cuts = [(1 if k == p == 0 else k, 1 if p == 0 else p) for k, p in pairs]
        if all(cut == (1, 1) for cut in cuts):
            return greedy
        return replace(
            greedy,
            method="sampling",
            top_k=per_row("top_k", _option("top_k", [k for k, _ in cuts]), _checks.integer, rows),
            top_p=per_row("top_p", _option("top_p", [p for _, p in cuts]), _checks.real, rows),
        )

    def _seeds(self, profile: Profile, sources: Sources, rows: int | None, weight: Tensor) -> Seeds:
        seed = self._get("random_seed")
        if seed is None and not profile.split:
            return draw_seeds(sources)
        seeds = read_seeds("random_seed", draw_seed(profile) if seed is None else seed, rows)
        return Seeds(_seed_tensor(seeds.view(np.int64), weight), per_row=len(seeds) != 1)

    def run(
        self, description: str, weights: list[Tensor], profile: Profile, sources: Sources
    ) -> list[Tensor]:
        """Ids and lengths, and then the outputs that were asked for."""
        sources = sources._replace(start_id=profile.start_id)
        rows = size if (size := sources.first.shape[0]) >= 0 else None
        options, seeds = self._options(profile, rows), None
        if options.method == "sampling":
            seeds = self._seeds(profile, sources, rows, weights[0])
        decoded = fusion_decoding(description, weights, GenerateRequest(sources, options, seeds))
        width = max(options.max_new_tokens, default=1)
        ids = _filled(decoded.ids, width, paddle.full_like(decoded.lengths, options.fill_id))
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
            request = ScoreRequest(sources, target, attentions=True)
            outputs.append(fusion_score(description, weights, request)[1])
        return list(map(without_gradient, outputs))
