"""generate's options: their rules, and the request that they become."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..base import _checks
from ..engine import _core
from ..formats._checkpoint import ALL_LACKING, LACKING, OPTIONS, Profile
from ._other_options import explain

# These options shape the tensors of the call, not the fields of its request.
INPUTS = ("seed", "prefix_ids", "split_special_tokens")

Words = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Search:
    fields: dict[str, Any]  # of the request
    copies: int  # Sampling decodes each input this many times.
    varying: Sequence[str] = ()  # the options that differ by row
    stop_words: Sequence[Words] = ()  # one list for all rows, or one for each
    stop_texts: Sequence[Words] = ()
    length_from: str | None = None  # the file whose length limit holds

    @property
    def sample(self) -> bool:
        return bool(self.fields.get("sample"))

    @property
    def reads_text(self) -> bool:
        """Whether the request needs the bytes of each token."""
        return "stop_texts" in self.fields


def listed(value: Any) -> list[Any]:
    """The values of a field that has one, or one for each row."""
    return value if isinstance(value, list) else [value]


def check_names(profile: Profile, options: Mapping[str, Any]) -> None:
    """An option that we lack may be given only to switch it off."""
    names, lacking = [*OPTIONS, *INPUTS], ALL_LACKING if profile.decoder_only else LACKING
    for name, value in options.items():
        switched_off = name in lacking and _checks.plain(value) in (None, lacking[name].neutral)
        if name not in names and not switched_off:
            raise TypeError(explain(name, names))


class _Values:
    """The caller's options over the checkpoint's, over the defaults."""

    def __init__(self, profile: Profile, options: Mapping[str, Any], rows: int | None) -> None:
        check_names(profile, options)
        self.given = {
            name: _checks.plain(options[name]) for name in OPTIONS if options.get(name) is not None
        }
        self._values = {**OPTIONS, **profile.defaults, **self.given}
        self._rows, self.copies = rows, 1
        self.varying: list[str] = []

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def by_row(self, name: str, check: Callable[[str, Any], Any]) -> list[Any]:
        """A checked value for each row of the request."""
        values = self[name]
        self.varying.append(name)
        if self._rows is not None:
            _checks.one_for_each(name, values, self._rows)
        checked = [check(f"{name}[{row}]", value) for row, value in enumerate(values)]
        return [value for value in checked for _ in range(self.copies)]

    def number(self, name: str, check: Callable[[str, Any], Any] = _checks.real) -> Any:
        """One number, or a list with one for each row of the request."""
        if isinstance(self[name], list):
            return self.by_row(name, check) or OPTIONS[name]  # A field cannot be an empty list.
        return check(name, self[name])

    def refuse(self, name: str, reason: str, neutral: Sequence[Any] = ()) -> None:
        if name in self.given and any(
            value not in (neutral or [OPTIONS[name]]) for value in listed(self[name])
        ):
            raise ValueError(f"{name}={self[name]!r} would have no effect: {reason}")


def word_fields(key: str, lists: Sequence[Words]) -> dict[str, list[int]]:
    """The request's fields for one list of words, or for one list in each row."""
    parts = [[number for word in words for number in (len(word), *word)] for words in lists]
    if not any(parts):
        return {}
    if len(parts) == 1:
        return {key: parts[0]}
    return {key: [n for part in parts for n in part], f"{key}.sizes": list(map(len, parts))}


def _word_lists(o: _Values, name: str, vocabulary: int) -> list[Words]:
    def check(name: str, value: Any) -> Words:
        entries = enumerate(_checks.sequence(name, value))
        words = [_checks.token_ids(f"{name}[{i}]", word, vocabulary) for i, word in entries]
        if [] in words:
            raise ValueError(f"{name}[{words.index([])}] is empty; a word needs at least one id")
        return words

    entries = _checks.sequence(name, o[name])
    nested = any(isinstance(e, list) and e and isinstance(e[0], list) for e in entries)
    if nested or (len(entries) > 1 and all(entry == [] for entry in entries)):
        return o.by_row(name, check)
    return [check(name, entries)]


def _stop_texts(o: _Values) -> list[Words]:
    def check(name: str, value: Any) -> Words:
        texts = [value] if isinstance(value, str) else _checks.sequence(name, value)
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{name} is {value!r}; it must be a string or a list of strings")
        if "" in texts:
            raise ValueError(f"{name} holds an empty string; a stop needs at least one character")
        return [_checks.text(name, text).encode() for text in texts]

    if any(isinstance(entry, list) for entry in listed(o["stop_strings"])):
        return o.by_row("stop_strings", check)
    return [check("stop_strings", o["stop_strings"])]


def _end_ids(value: Any, vocabulary: int) -> list[int]:
    if isinstance(value, list):
        return _checks.token_ids("eos_token_id", value, vocabulary)
    return [_checks.integer("eos_token_id", value, 0, vocabulary - 1)]


def _lengths(profile: Profile, o: _Values) -> dict[str, Any]:
    own_limit = "max_new_tokens" in o.given
    most = o.number("max_new_tokens", partial(_checks.integer, low=1))
    if not own_limit:
        if profile.max_length and "max_new_tokens" not in profile.defaults:
            most = profile.max_length
        most = min(most, profile.max_positions or most)
        if most > OPTIONS["max_new_tokens"]:  # Some folders give the whole context as their limit.
            most = min(most, _core.limit("OUTPUT"))
    least = o.number("min_new_tokens", _checks.integer)
    relative = profile.relative_length and not own_limit
    if "min_new_tokens" in o.given and not relative:
        lows, highs = listed(least), listed(most)
        for row in range(max(len(lows), len(highs))):
            if (low := lows[row % len(lows)]) > (high := highs[row % len(highs)]):
                raise ValueError(
                    f"min_new_tokens is {low}; it must not exceed max_new_tokens, {high}"
                )
    fields = {"max_new_tokens": most, "min_new_tokens": least, "relative_length": relative}
    if profile.decoder_only:
        by_total = not own_limit and "max_new_tokens" not in profile.defaults
        totals = [profile.max_positions, profile.max_length if by_total else None]
        fields["max_positions"] = min(filter(None, totals), default=None)
    return fields


def _constraints(profile: Profile, o: _Values) -> dict[str, Any]:
    size = profile.vocabulary
    ends = _end_ids(o["eos_token_id"], size)
    # As in transformers, an end token cannot be banned outright.
    bad = [
        [word for word in words if len(word) > 1 or word[0] not in ends]
        for words in _word_lists(o, "bad_words_ids", size)
    ]
    return {
        "start_id": profile.start_id,
        "fill_id": ends[0] if ends else profile.start_id or 0,
        "first_id": profile.first_id,
        "last_id": profile.last_id,
        "end_ids": ends or None,
        **word_fields("bad_words", bad),
        "no_repeat_ngram_size": o.number("no_repeat_ngram_size", _checks.integer),
        "repetition_penalty": o.number("repetition_penalty"),
        "presence_penalty": o.number("presence_penalty"),
    }


def _beam_search(rule: str, o: _Values) -> dict[str, Any]:
    fields = {"rule": rule, "diversity_rate": o.number("diversity_rate")}
    if rule == "v1":
        reason = "this model's beam search, PaddleNLP's v1, ranks by the plain sum"
        o.refuse("early_stopping", reason)
        o.refuse("length_penalty", reason, [0])  # The plain sum is what a penalty of 0 gives.
        return fields
    fields["length_penalty"] = o.number("length_penalty")
    if rule == "v2":
        o.refuse("early_stopping", "PaddleNLP's v2 beam search has its own stopping rule")
    else:
        stopping = _checks.choice("early_stopping", o["early_stopping"], [False, True, "never"])
        fields["early_stopping"] = stopping if stopping == "never" else bool(stopping)
    return fields


def _method(profile: Profile, o: _Values) -> tuple[bool, int]:
    """Whether to sample, and the beams. What the caller asks for replaces the checkpoint's."""
    sample = _checks.flag("do_sample", o["do_sample"])
    beams = _checks.integer("num_beams", o["num_beams"], 1)
    if not sample or beams == 1:
        return sample, beams
    if "do_sample" in o.given and "num_beams" in o.given:
        raise ValueError(f"do_sample=True needs num_beams=1, not {beams}")
    if "do_sample" not in o.given and "num_beams" not in o.given:
        raise ValueError(
            f"the model's {profile.defaults_file} asks for do_sample with num_beams={beams}, which "
            "is not supported; pass num_beams=1 to sample, or do_sample=False to search by beam"
        )
    return (True, 1) if "do_sample" in o.given else (False, beams)


def _refuse_lacking(profile: Profile, options: Mapping[str, Any], method: str) -> None:
    for name, value in profile.lacking.items():
        if name not in options and ALL_LACKING[name].only_in in (None, method):
            raise ValueError(
                f"the model's {profile.defaults_file} has {name}={value!r}, which is not "
                f"supported; to do without it, pass {name}={ALL_LACKING[name].neutral!r}, or "
                f"--without {name}"
            )


def resolve(profile: Profile, options: Mapping[str, Any], rows: int | None = None) -> Search:
    """An option that the caller gives takes effect or is refused; a checkpoint's may lie idle.

    An option that differs by row must have `rows` values, if that number is known.
    """
    o = _Values(profile, options, rows)
    sample, beams = _method(profile, o)
    _refuse_lacking(profile, options, "sampling" if sample else "beam search" if beams > 1 else "")
    returned = _checks.integer("num_return_sequences", o["num_return_sequences"], 1)
    o.copies = returned if sample else 1
    if o.copies > 1:
        draws = o.copies * (rows or 1)
        what = f"the logits of {draws} draws, with num_return_sequences={returned},"
        _core.check_memory(what, 4 * profile.vocabulary * draws)
    fields = {"rule": "v1", **_lengths(profile, o), **_constraints(profile, o)}
    stop_words, stop_texts = _word_lists(o, "stop_words_ids", profile.vocabulary), _stop_texts(o)
    fields |= word_fields("stop_words", stop_words) | word_fields("stop_texts", stop_texts)
    if sample:
        fields |= {"sample": True, "top_k": o.number("top_k", _checks.integer)}
        fields |= {name: o.number(name) for name in ("temperature", "top_p")}
    else:
        for name, neutral in [("temperature", [1]), ("top_k", [0, 50]), ("top_p", [1])]:
            o.refuse(name, "it needs do_sample=True", neutral)
        if returned > beams and "num_return_sequences" in o.given:
            raise ValueError(
                f"num_return_sequences is {returned}; without sampling it must not exceed "
                f"num_beams, {beams}"
            )
    if beams > 1 or (profile.rule == "v2" and not sample):
        fields |= _beam_search(profile.rule, o)
        fields["renormalize"] = profile.renormalize or None
    else:
        for name in ("length_penalty", "early_stopping", "diversity_rate"):
            o.refuse(name, "it needs num_beams above 1")
    fields |= {"beams": beams, "returned": min(returned, beams)}
    has_length = profile.max_length or "max_new_tokens" in profile.defaults
    length_from = profile.defaults_file if has_length and "max_new_tokens" not in o.given else None
    return Search(fields, o.copies, o.varying, stop_words, stop_texts, length_from)


def with_one_hypothesis(profile: Profile, options: Mapping[str, Any], user: str) -> Profile:
    """A profile that searches greedily or samples once, for a `user` that cannot revise tokens."""
    for name in ("num_beams", "num_return_sequences"):
        if options.get(name) not in (None, 1):
            raise ValueError(f"{name} is {options[name]!r}; {user} follows one hypothesis a row")
    defaults = {**profile.defaults, "num_beams": 1, "num_return_sequences": 1}
    return replace(profile, defaults=defaults, rule=profile.rule.replace("v2", "v1"))


def with_defaults(profile: Profile, options: Mapping[str, Any]) -> Profile:
    """A profile that, given no options, searches as `profile` does given these."""
    search = resolve(profile, options)
    method = {"do_sample": search.sample, "num_beams": search.fields["beams"]}
    defaults = {**profile.defaults, **_Values(profile, options, None).given, **method}
    lacking = {name: value for name, value in profile.lacking.items() if name not in options}
    relative = search.fields["relative_length"]
    return replace(profile, defaults=defaults, lacking=lacking, relative_length=relative)
