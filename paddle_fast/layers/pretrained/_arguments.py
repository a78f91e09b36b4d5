"""The arguments of PaddleNLP's `generate`, as our options. Errors say what the op cannot serve."""

from __future__ import annotations

import copy
import inspect
from typing import Any, NamedTuple, cast

from paddle.utils import flatten

from ...base import _checks
from ...formats._generation_config import DECODE_STRATEGIES, paddle_lengths

_INPUTS = (
    *("input_ids", "attention_mask", "inputs_embeds", "decoder_input_ids"),
    *("position_ids", "token_type_ids", "role_ids"),
)
# The libraries accept these, and they change no result.
_WITHOUT_EFFECT = ("do_sample", "seq_len", "use_faster", "decoding_lib", "return_dict")


class Call(NamedTuple):
    inputs: dict[str, Any]  # those of _INPUTS that are given
    options: dict[str, Any]  # Model.generate's
    pad_token_id: int | None  # pads the outputs
    masks_pad: bool  # Without a mask, that id is hidden wherever it is in the input.
    start_id: int | None
    bos_token_id: int | None
    forced_bos_token_id: int | None
    forced_eos_token_id: int | None
    trunc_input: bool


def _settings(model: Any, given: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the library's GenerationConfig for this call, and the keywords that it leaves."""
    if given is None:
        given = model.generation_config
        if given is None or given._from_model_config:
            library = inspect.getmodule(model.greedy_search)
            given = cast(Any, library).GenerationConfig.from_model_config(model.config)
    settings = copy.copy(given)
    return settings, settings.update(**keywords)


def _search(settings: Any) -> dict[str, Any]:
    strategy = _checks.choice("decode_strategy", settings.decode_strategy, DECODE_STRATEGIES)
    beams = settings.num_beams if strategy == "beam_search" else 1
    returned = settings.num_return_sequences
    if settings.num_beam_groups > 1:
        raise ValueError(
            f"num_beam_groups is {settings.num_beam_groups}; the op searches one group"
        )
    if strategy == "beam_search":
        _checks.integer("num_beams", beams, 2)
        if not settings.trunc_input:
            raise ValueError("with trunc_input=False, beam search returns its unfinished beams")
    if strategy != "sampling":
        _checks.integer("num_return_sequences", returned, 1, beams)
    return {
        "do_sample": strategy == "sampling",
        "num_beams": beams,
        "num_return_sequences": returned,
        "length_penalty": settings.length_penalty,
        "diversity_rate": settings.diversity_rate,
        "early_stopping": bool(settings.early_stopping),
        "temperature": 1.0 if settings.temperature is None else settings.temperature,
        "top_k": 1 if settings.top_p == 0 else settings.top_k or 0,
        "top_p": min(settings.top_p or 1.0, 1.0),
        "repetition_penalty": 1.0
        if settings.repetition_penalty is None
        else settings.repetition_penalty,
        **paddle_lengths(vars(settings)),
    }


def read_call(model: Any, given: dict[str, Any]) -> Call:
    """`given` has the arguments under the names of the library's signature."""
    given = {name: value for name, value in given.items() if name != "self"}
    settings, rest = _settings(model, given.pop("generation_config", None), given.pop("kwargs", {}))
    rest = {name: value for name, value in (given | rest).items() if value is not None}
    inputs = {name: rest.pop(name) for name in _INPUTS if name in rest}
    rest["fast_ptq_sampling"] = settings.fast_ptq_sampling
    for name, value in rest.items():
        if name not in _WITHOUT_EFFECT and not (isinstance(value, bool | list) and not value):
            raise TypeError(f"the op takes no {name}")

    def setting(name: str) -> Any:
        value = getattr(settings, name)
        return getattr(model.config, name, None) if value is None else value

    options, eos, pad = _search(settings), setting("eos_token_id"), setting("pad_token_id")
    options["no_repeat_ngram_size"] = setting("no_repeat_ngram_size") or 0
    ends = [] if eos is None else flatten(eos)
    # The libraries' beam search compares each token with the whole list, so no list ends it.
    options["eos_token_id"] = [] if options["num_beams"] > 1 and ends != [eos] else ends
    bos, start = setting("bos_token_id"), setting("decoder_start_token_id")
    return Call(
        inputs,
        options,
        pad_token_id=ends[0] if pad is None and ends else pad,
        masks_pad=pad is not None and pad != eos,
        start_id=bos if start is None else start,
        bos_token_id=bos,
        forced_bos_token_id=setting("forced_bos_token_id"),
        forced_eos_token_id=setting("forced_eos_token_id"),
        trunc_input=settings.trunc_input,
    )
