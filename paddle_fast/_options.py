"""generate's options: their defaults, their rules, and the request that they become."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from . import _checks
from .models._checkpoint import Profile

# With the value that each has when neither the caller nor the checkpoint gives one.
OPTIONS: dict[str, Any] = {
    "max_new_tokens": 256,
    "min_new_tokens": 0,
    "eos_token_id": [],
    "num_return_sequences": 1,
    "num_beams": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "diversity_rate": 0.0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "stop_words_ids": [],
}

MAX_BEAMS = 1024


@dataclass(frozen=True)
class Search:
    fields: dict[str, Any]  # of the request
    copies: int  # Sampling decodes each input this many times.

    @property
    def sample(self) -> bool:
        return bool(self.fields.get("sample"))


def _words(name: str, value: Any, vocabulary: int) -> list[list[int]]:
    listed = enumerate(_checks.sequence(name, value))
    words = [_checks.token_ids(f"{name}[{i}]", word, vocabulary) for i, word in listed]
    if [] in words:
        raise ValueError(f"{name}[{words.index([])}] is empty; a word needs at least one id")
    return words


def _flat(words: list[list[int]]) -> list[int] | None:
    return [number for word in words for number in (len(word), *word)] or None


def _refuse(given: Mapping[str, Any], names: list[str], reason: str) -> None:
    for name in names:
        neutral = [OPTIONS[name], 0] if name == "top_k" else [OPTIONS[name]]
        if name in given and given[name] not in neutral:
            raise ValueError(f"{name}={given[name]!r} would have no effect: {reason}")


def _lengths(profile: Profile, given: Mapping[str, Any], o: Mapping[str, Any]) -> dict[str, Any]:
    own_limit = "max_new_tokens" in given
    most = _checks.integer("max_new_tokens", o["max_new_tokens"], 1)
    if not own_limit:
        most = min(most, profile.max_positions or most)
    least = _checks.integer("min_new_tokens", o["min_new_tokens"])
    relative = profile.relative_length and not own_limit
    if "min_new_tokens" in given and least > most and not relative:
        raise ValueError(f"min_new_tokens is {least}; it must not exceed max_new_tokens, {most}")
    return {"max_new_tokens": most, "min_new_tokens": least, "relative_length": relative}


def _constraints(profile: Profile, o: Mapping[str, Any]) -> dict[str, Any]:
    size, ends = profile.vocabulary, o["eos_token_id"]
    if hasattr(ends, "__len__"):
        end_ids = _checks.token_ids("eos_token_id", ends, size)
    else:
        end_ids = [_checks.integer("eos_token_id", ends, 0, size - 1)]
    # As in transformers, an end token cannot be banned outright.
    bad = _words("bad_words_ids", o["bad_words_ids"], size)
    return {
        "start_id": profile.start_id,
        "fill_id": end_ids[0] if end_ids else profile.start_id,
        "first_id": profile.first_id,
        "last_id": profile.last_id,
        "end_ids": end_ids or None,
        "bad_words": _flat([word for word in bad if len(word) > 1 or word[0] not in end_ids]),
        "stop_words": _flat(_words("stop_words_ids", o["stop_words_ids"], size)),
        "no_repeat_ngram_size": _checks.integer("no_repeat_ngram_size", o["no_repeat_ngram_size"]),
        "repetition_penalty": _checks.real("repetition_penalty", o["repetition_penalty"]),
        "presence_penalty": _checks.real("presence_penalty", o["presence_penalty"]),
    }


def _beam_search(rule: str, given: Mapping[str, Any], o: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"rule": rule, "diversity_rate": _checks.real("diversity_rate", o["diversity_rate"])}
    if rule == "v1":
        reason = "this model's beam search, PaddleNLP's v1, ranks by the plain sum"
        _refuse(given, ["early_stopping"], reason)
        if given.get("length_penalty", 0) != 0:  # The plain sum is what a penalty of 0 gives.
            raise ValueError(
                f"length_penalty={o['length_penalty']!r} would have no effect: {reason}"
            )
        return fields
    fields["length_penalty"] = _checks.real("length_penalty", o["length_penalty"])
    if rule == "v2":
        _refuse(given, ["early_stopping"], "PaddleNLP's v2 beam search has its own stopping rule")
    elif o["early_stopping"] == "never":
        fields["early_stopping"] = "never"
    else:
        stopping = _checks.choice("early_stopping", o["early_stopping"], [False, True, "never"])
        fields["early_stopping"] = bool(stopping)
    return fields


def resolve(profile: Profile, options: Mapping[str, Any]) -> Search:
    """An option that the caller gives takes effect or is refused; a checkpoint's may lie idle."""
    for name in options:
        if name not in OPTIONS:
            close = difflib.get_close_matches(name, OPTIONS, 1, 0.4)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(OPTIONS)}"
            raise TypeError(f"there is no generation option {name!r}; {hint}")
    given = {name: value for name, value in options.items() if value is not None}
    o = {**OPTIONS, **profile.defaults, **given}
    sample = _checks.flag("do_sample", o["do_sample"])
    beams = _checks.integer("num_beams", o["num_beams"], 1, MAX_BEAMS)
    returned = _checks.integer("num_return_sequences", o["num_return_sequences"], 1)
    fields = {"rule": "v1", **_lengths(profile, given, o), **_constraints(profile, o)}

    # A method that the caller asks for replaces the checkpoint's.
    if sample and beams > 1:
        if ("do_sample" in given) == ("num_beams" in given):
            raise ValueError(f"do_sample=True needs num_beams=1, not {beams}")
        sample, beams = (True, 1) if "do_sample" in given else (False, beams)

    if sample:
        fields["sample"] = True
        fields["top_k"] = _checks.integer("top_k", o["top_k"])
        fields |= {name: _checks.real(name, o[name]) for name in ("temperature", "top_p")}
    else:
        _refuse(given, ["temperature", "top_k", "top_p"], "it needs do_sample=True")
        if returned > beams and "num_return_sequences" in given:
            raise ValueError(
                f"num_return_sequences is {returned}; without sampling it must not exceed "
                f"num_beams, {beams}"
            )
    if beams > 1 or (profile.rule == "v2" and not sample):
        fields |= _beam_search(profile.rule, given, o)
        fields["renormalize"] = profile.renormalize or None
    else:
        unused = ["length_penalty", "early_stopping", "diversity_rate"]
        _refuse(given, unused, "it needs num_beams above 1")
    fields |= {"beams": beams, "returned": min(returned, beams)}
    return Search(fields, returned if sample else 1)


def with_defaults(profile: Profile, options: Mapping[str, Any]) -> Profile:
    """A profile that, given no options, searches as `profile` does given these."""
    search = resolve(profile, options)
    given = {name: value for name, value in options.items() if value is not None}
    method = {"do_sample": search.sample, "num_beams": search.fields["beams"]}
    defaults = {**profile.defaults, **given, **method}
    return replace(profile, defaults=defaults, relative_length=search.fields["relative_length"])
