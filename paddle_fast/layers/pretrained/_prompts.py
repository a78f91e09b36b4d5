"""The inputs of PaddleNLP's `generate`. Each family reads masks and positions in its own way."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...base import _checks
from ...generation import _inputs, _layout
from ...generation._inputs import Padded
from ...generation._loaded import Loaded
from ...generation._results import Generation
from ...generation._shipped import is_paddleformers
from ._arguments import Call


def _masked(kind: str, model: Loaded, call: Call) -> Padded:
    ids, embeds = call.inputs.get("input_ids"), call.inputs.get("inputs_embeds")
    # PaddleNLP's GPT drops the mask, so its padding counts as tokens.
    mask, whole = None if kind == "gpt" else call.inputs.get("attention_mask"), None
    if mask is not None and len(mask.shape) != 2:
        if kind == "t5" or (model.profile.decoder_only and not model.facts.bidirectional_prompts):
            raise ValueError(
                f"attention_mask has {len(mask.shape)} axes; the op needs 2 for {kind}"
            )
        mask, whole = _layout.split_mask(mask)
    if embeds is not None:
        if model.profile.decoder_only:
            raise TypeError(
                "the op takes a prompt of inputs_embeds only from paddle_fast.load's model"
            )
        sources = _inputs.read_embeddings(embeds, mask)
    else:
        ids = _checks.array("input_ids", [[call.bos_token_id]] if ids is None else ids)
        if mask is None:
            hides = call.masks_pad and kind != "gpt"
            mask = ids != call.pad_token_id if hides else np.ones(ids.shape, bool)
        sources = _inputs.read_ids(ids, mask, model, {})
    if not sources.mask.size:
        raise ValueError(f"the input has the shape {list(sources.source.shape)}, and no tokens")
    if model.profile.decoder_only:
        return sources._replace(bidirectional=whole)
    if whole is not None and (whole != sources.mask.sum(1)).any():
        raise ValueError("attention_mask keeps a source's tokens from seeing each other")
    return sources


def _columns(sources: Padded) -> np.ndarray:
    batch, width = sources.mask.shape
    return np.tile(np.arange(width), (batch, 1))


def _source(kind: str, sources: Padded, call: Call) -> Padded:
    starts = np.full(len(sources.mask), call.start_id)
    if (given := call.inputs.get("decoder_input_ids")) is not None:
        if list(given.shape) != [len(starts), 1]:
            raise ValueError(f"decoder_input_ids is {list(given.shape)}; the op takes one id a row")
        starts = _checks.array("decoder_input_ids", given)[:, 0]
    if kind != "t5":  # Padding takes up positions.
        return sources._replace(start_ids=starts, positions=_columns(sources))
    if (np.diff(sources.mask, axis=1, prepend=0) == 1).sum(1).max() > 1:
        raise ValueError(
            "a source has padding between its tokens, which T5 counts in their distance"
        )
    return sources._replace(start_ids=starts)


def _prompt(layer: Any, sources: Padded, model: Loaded, call: Call) -> Padded:
    if not sources.mask[:, -1].all():
        raise ValueError("a prompt ends with padding; pad it on the left")
    kind, given = layer.config.model_type, dict(call.inputs)
    if model.facts.bidirectional_prompts:
        pads = (sources.source == layer.config.pad_token_id).sum(1, keepdims=True)
        given.setdefault("position_ids", np.maximum(_columns(sources) - pads, 0))
    else:
        given = {"position_ids": None if kind == "opt" else given.get("position_ids")}
        # The others count only the tokens, as we do.
        if given["position_ids"] is None and kind != "opt" and not is_paddleformers(layer):
            given["position_ids"] = _columns(sources)
    return _layout.with_places(sources, model.profile, given)


def read_inputs(layer: Any, model: Loaded, call: Call) -> Padded:
    kind = layer.config.model_type
    sources = _masked(kind, model, call)
    if model.profile.decoder_only:
        return _prompt(layer, sources, model, call)
    return _source(kind, sources, call)


def padding_ids(prompts: Padded) -> tuple[int, ...]:
    """Returns each row's pad id, or -1. The libraries' repetition penalty counts it as seen."""
    found = [np.unique(ids[keep == 0]) for ids, keep in zip(*prompts[:2], strict=True)]
    if any(len(ids) > 1 for ids in found):
        raise ValueError("a prompt has several ids under its mask, which repetition_penalty counts")
    return tuple(int(ids[0]) if len(ids) else -1 for ids in found)


def _repeats_padding(prompt: list[int], pads: int, output: list[int], size: int, part: int) -> bool:
    """Says whether a new n-gram has the first `part` tokens of one that starts in the padding."""
    tokens = [*prompt, *output]
    ngrams = [tokens[at : at + part] for at in range(len(tokens) - size + 1)]
    new = range(max(len(prompt) - size + 1, 0), len(ngrams))
    return any(ngrams[at] in ngrams[: min(pads, at)] for at in new)


def refuse_ngrams_of_padding(prompts: Padded, made: Generation, options: dict[str, Any]) -> None:
    """The libraries' n-grams take in a prompt's padding, and the op's do not."""
    size = options["no_repeat_ngram_size"]
    # A ban changes greedy search only if it hits the chosen token. The others normalise after it.
    part = size - (options["do_sample"] or options["num_beams"] > 1)
    for ids, keep, outputs in zip(*prompts[:2], made.sequences, strict=True):
        pads = int((keep == 0).sum())
        repeats = (_repeats_padding(ids.tolist(), pads, output, size, part) for output in outputs)
        if pads and (keep[:pads].any() or any(repeats)):
            raise ValueError("no_repeat_ngram_size would count a prompt's padding")
