"""Turns generate's keywords, over the checkpoint's defaults, into `SearchOptions`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeVar

from ..base import _checks
from ..engine import _core
from ..engine._requests import Method, PerRow, SearchOptions, Words, idle_options
from ..formats._checkpoint import ALL_LACKING, LACKING, OPTIONS, SWITCHES, Profile
from ._unknown_options import explain

_T = TypeVar("_T")

Keywords = Mapping[str, object]  # generate's options as the caller gave them, still unchecked

# These keywords say how to read one call's inputs, so they are no part of the search.
LAYOUT = ("position_ids", "token_type_ids", "role_ids")
LANGUAGES = ("source_language", "target_language")
INPUTS = ("seed", "prefix_ids", "split_special_tokens", *LAYOUT, *LANGUAGES)


@dataclass(frozen=True)
class Resolved:
    search: SearchOptions
    copies: int  # Sampling gives the core each row so many times, for num_return_sequences.
    by_row: tuple[str, ...]  # the keywords that were given with a value for each row
    length_from: str | None  # the checkpoint's file, if the length limit comes from there


def listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def per_row(
    name: str, value: object, check: Callable[[str, object], _T], rows: int | None
) -> PerRow[_T]:
    """One checked value, or one from each entry of a list. `rows` is None if it is not known."""
    if not isinstance(value, list):
        return (check(name, value),)
    if rows is not None:
        _checks.one_for_each(name, value, rows)
    return tuple(check(f"{name}[{row}]", entry) for row, entry in enumerate(value))


def require_at_most(name: str, lows: PerRow[int], high_name: str, highs: PerRow[int]) -> None:
    for row in range(max(len(lows), len(highs)) if lows and highs else 0):
        if (low := lows[row % len(lows)]) > (high := highs[row % len(highs)]):
            raise ValueError(f"{name} is {low}; it must not exceed {high_name}, {high}")


def check_names(profile: Profile, keywords: Keywords) -> None:
    """An option of transformers that generate lacks may be given only to switch it off."""
    lacking = ALL_LACKING if profile.decoder_only else LACKING
    for name, value in keywords.items():
        switched_off = name in lacking and _checks.plain(value) in (None, lacking[name].neutral)
        if name in lacking and name in OPTIONS and not switched_off:
            raise ValueError(
                f"{name}={value!r} opens the output of a model with an encoder, and this model has "
                "none; use prefix_ids"
            )
        if name not in OPTIONS and name not in INPUTS and not switched_off:
            raise TypeError(explain(name, [*OPTIONS, *INPUTS]))


class _Values:
    """Each option's value: the caller's, or else the checkpoint's, or else the default."""

    def __init__(self, profile: Profile, keywords: Keywords, rows: int | None) -> None:
        check_names(profile, keywords)
        self.given: dict[str, object] = {
            name: OPTIONS[name] if value is None else _checks.plain(value)
            for name, value in keywords.items()
            if name in OPTIONS and (value is not None or name in SWITCHES)
        }
        self._values = {**OPTIONS, **profile.defaults, **self.given}
        self._rows = rows
        self.by_row: list[str] = []

    def __getitem__(self, name: str) -> object:
        return self._values[name]

    def per_row(self, name: str, check: Callable[[str, object], _T]) -> PerRow[_T]:
        if not isinstance(value := self._values[name], list):
            return (check(name, value),)
        self.by_row.append(name)
        return per_row(name, value, check, self._rows)


def _word_lists(values: _Values, name: str, vocabulary: int) -> PerRow[Words]:
    def check(name: str, value: object) -> Words:
        entries = enumerate(_checks.sequence(name, value))
        words = [_checks.token_ids(f"{name}[{i}]", word, vocabulary) for i, word in entries]
        if [] in words:
            raise ValueError(f"{name}[{words.index([])}] is empty; a word needs at least one id")
        return tuple(map(tuple, words))

    entries = _checks.sequence(name, values[name])
    nested = any(isinstance(e, list) and e and isinstance(e[0], list) for e in entries)
    if nested or (len(entries) > 1 and all(entry == [] for entry in entries)):
        return values.per_row(name, check)
    return (check(name, entries),)


def _suppressed(values: _Values, name: str, vocabulary: int) -> Words:
    return tuple((token,) for token in _checks.token_ids(name, values[name], vocabulary))


def _bad_words(values: _Values, vocabulary: int, end_ids: tuple[int, ...]) -> PerRow[Words]:
    """As in transformers, only suppress_tokens bans an end token outright."""
    suppressed = _suppressed(values, "suppress_tokens", vocabulary)
    return tuple(
        (*(word for word in words if len(word) > 1 or word[0] not in end_ids), *suppressed)
        for words in _word_lists(values, "bad_words_ids", vocabulary)
    )


def banned_part(word: Sequence[int], bad_words: Words, end_ids: Sequence[int]) -> list[int] | None:
    """Returns a banned word or an end token that lies within `word`, if there is one."""
    banned = {*bad_words, *((end,) for end in end_ids)}
    parts = {tuple(word[i : i + n]) for n in set(map(len, banned)) for i in range(len(word))}
    return min(map(list, parts & banned), default=None)


def _force_words(
    profile: Profile, values: _Values, beams: int, banned: PerRow[Words], end_ids: Sequence[int]
) -> PerRow[Words]:
    name = "force_words_ids"
    lists = _word_lists(values, name, profile.vocabulary)
    if not any(lists):
        return lists
    said = (
        name if name in values.given else f"the model's {profile.defaults_file} has {name}, which"
    )
    if name in values.by_row and name not in values.given:
        raise ValueError(f"{said} holds alternatives; these are not supported, so pass {name}=None")
    if beams == 1:
        raise ValueError(f"{said} needs num_beams above 1, and no sampling")
    for row in range(max(len(lists), len(banned))):
        for word in lists[row % len(lists)]:
            if found := banned_part(word, banned[row % len(banned)], end_ids):
                raise ValueError(
                    f"{said} holds {list(word)}, but {found} is banned or an end token"
                )
    return lists


def _first_ids(values: _Values, vocabulary: int) -> PerRow[int]:
    def check(name: str, value: object) -> int:
        return -1 if value is None else _checks.integer(name, value, 0, vocabulary - 1)

    return values.per_row("forced_bos_token_id", check)


def _stop_texts(values: _Values) -> PerRow[tuple[bytes, ...]]:
    def check(name: str, value: object) -> tuple[bytes, ...]:
        texts = [value] if isinstance(value, str) else _checks.sequence(name, value)
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{name} is {value!r}; it must be a string or a list of strings")
        if "" in texts:
            raise ValueError(f"{name} holds an empty string; a stop needs at least one character")
        return tuple(_checks.text(name, text).encode() for text in texts)

    if any(isinstance(entry, list) for entry in listed(values["stop_strings"])):
        return values.per_row("stop_strings", check)
    return (check("stop_strings", values["stop_strings"]),)


def read_end_ids(name: str, value: object, vocabulary: int) -> tuple[int, ...]:
    if isinstance(value, list):
        return tuple(_checks.token_ids(name, value, vocabulary))
    return (_checks.integer(name, value, 0, vocabulary - 1),)


def _early_stopping(value: object) -> bool | Literal["never"]:
    _checks.choice("early_stopping", value, [False, True, "never"])
    return "never" if value == "never" else bool(value)


def _asked_length(profile: Profile, values: _Values) -> tuple[PerRow[int], int | None]:
    most = values.per_row("max_new_tokens", partial(_checks.integer, low=1))
    positions = profile.max_positions
    if "max_new_tokens" not in values.given:
        if profile.max_length and "max_new_tokens" not in profile.defaults:
            most, positions = (profile.max_length,), min(profile.max_length, positions or 2**31)
        # A default is cut to fit, where the same value from the caller would be refused.
        most = tuple(min(limit, positions or limit) for limit in most)
    return most, positions if profile.decoder_only else None


def long_default(profile: Profile) -> int | None:
    """The default max_new_tokens, if it is one that each call cuts to the output limit."""
    (most,), _ = _asked_length(profile, _Values(profile, {}, None))
    return most if most > OPTIONS["max_new_tokens"] else None


def _length_limit(profile: Profile, values: _Values) -> tuple[PerRow[int], int | None]:
    """Chooses max_new_tokens and max_positions, from which the core decides each row's limit."""
    most, positions = _asked_length(profile, values)
    if "max_new_tokens" not in values.given and max(most, default=0) > OPTIONS["max_new_tokens"]:
        most = tuple(min(limit, _core.limit("OUTPUT")) for limit in most)
    return most, positions


def _method(profile: Profile, values: _Values) -> tuple[Method, int]:
    """The method and the number of beams. The caller's choice replaces the checkpoint's."""
    sample = _checks.flag("do_sample", values["do_sample"])
    beams = _checks.integer("num_beams", values["num_beams"], 1)
    if sample and beams > 1:
        if "do_sample" in values.given and "num_beams" in values.given:
            raise ValueError(f"do_sample=True needs num_beams=1, not {beams}")
        if "do_sample" not in values.given and "num_beams" not in values.given:
            raise ValueError(
                f"the model's {profile.defaults_file} asks for do_sample with num_beams={beams}, "
                "which is not supported; pass num_beams=1 to sample, or do_sample=False to search "
                "by beam"
            )
        sample = "do_sample" in values.given
    if sample:
        return "sampling", 1
    # With one beam, v2 still differs from greedy search: it goes on after the first end token.
    return profile.rule if beams > 1 or profile.rule == "v2" else "greedy", beams


def _refuse_lacking(profile: Profile, keywords: Keywords, method: Method, beams: int) -> None:
    kind = "beam search" if beams > 1 else method
    for name, value in profile.lacking.items():
        if name not in keywords and ALL_LACKING[name].only_in in (None, kind):
            raise ValueError(
                f"the model's {profile.defaults_file} has {name}={value!r}, which is not "
                f"supported; to do without it, pass {name}={ALL_LACKING[name].neutral!r}, or "
                f"--without {name}"
            )


def _refuse_idle(method: Method, given: Keywords) -> None:
    """An option that the method does not read may be given only with a neutral value."""
    for name in filter(given.__contains__, idle_options(method)):
        neutral = [OPTIONS[name]]
        if name not in idle_options("sampling"):
            reason = "it needs do_sample=True"
            neutral += [0] if name == "top_k" else []
        elif method == "v1":
            reason = "this model's beam search, PaddleNLP's v1, ranks by the plain sum"
            neutral = [0]  # The plain sum is what a length penalty of 0 gives.
        elif method == "v2":
            reason = "PaddleNLP's v2 beam search has its own stopping rule"
        else:
            reason = "it needs num_beams above 1"
        if any(value not in neutral for value in listed(given[name])):
            raise ValueError(f"{name}={given[name]!r} would have no effect: {reason}")


def resolve(profile: Profile, keywords: Keywords, rows: int | None = None) -> Resolved:
    """An option that the caller gives takes effect or is refused; a checkpoint's may lie idle.

    An option that differs by row must have `rows` values, if that number is known.
    """
    values = _Values(profile, keywords, rows)
    method, beams = _method(profile, values)
    _refuse_lacking(profile, keywords, method, beams)
    _refuse_idle(method, values.given)
    idle = idle_options(method)

    def unless_idle(name: str, check: Callable[[str, object], _T], neutral: _T) -> PerRow[_T]:
        return (neutral,) if name in idle else values.per_row(name, check)

    returned = _checks.integer("num_return_sequences", values["num_return_sequences"], 1)
    copies = returned if method == "sampling" else 1
    if copies > 1:
        what = f"the logits of {copies} draws, with num_return_sequences={returned},"
        _core.check_memory(what, 4 * profile.vocabulary * copies)
    elif returned > beams and "num_return_sequences" in values.given:
        raise ValueError(
            f"num_return_sequences is {returned}; without sampling it must not exceed "
            f"num_beams, {beams}"
        )
    own_limit = "max_new_tokens" in values.given
    max_new_tokens, max_positions = _length_limit(profile, values)
    end_ids = read_end_ids("eos_token_id", values["eos_token_id"], profile.vocabulary)
    bad_words = _bad_words(values, profile.vocabulary, end_ids)
    search = SearchOptions(
        method=method,
        num_beams=beams,
        returned=min(returned, beams),
        length_penalty=unless_idle("length_penalty", _checks.real, 0.0),
        diversity_rate=unless_idle("diversity_rate", _checks.real, 0.0),
        early_stopping="early_stopping" not in idle and _early_stopping(values["early_stopping"]),
        renormalize=profile.renormalize,
        temperature=unless_idle("temperature", _checks.real, 1.0),
        top_k=unless_idle("top_k", _checks.integer, 0),
        top_p=unless_idle("top_p", _checks.real, 1.0),
        min_p=unless_idle("min_p", _checks.real, 0.0),
        mean_scores=profile.rule == "paddlenlp" and method != "paddlenlp",
        max_new_tokens=max_new_tokens,
        relative_length=profile.relative_length and not own_limit,
        max_positions=max_positions,
        whole_limit=own_limit and max_positions is not None,
        min_new_tokens=values.per_row("min_new_tokens", _checks.integer),
        end_ids=end_ids,
        fill_id=end_ids[0] if end_ids else profile.start_id or 0,
        first_id=_first_ids(values, profile.vocabulary),
        last_id=profile.last_id,
        repetition_penalty=values.per_row("repetition_penalty", _checks.real),
        presence_penalty=values.per_row("presence_penalty", _checks.real),
        no_repeat_ngram_size=values.per_row("no_repeat_ngram_size", _checks.integer),
        bad_words=bad_words,
        force_words=_force_words(profile, values, beams, bad_words, end_ids),
        first_bad_words=(_suppressed(values, "begin_suppress_tokens", profile.vocabulary),),
        stop_words=_word_lists(values, "stop_words_ids", profile.vocabulary),
        stop_texts=_stop_texts(values),
    )
    if "min_new_tokens" in values.given and not search.relative_length:
        require_at_most("min_new_tokens", search.min_new_tokens, "max_new_tokens", max_new_tokens)
    has_length = profile.max_length or "max_new_tokens" in profile.defaults
    length_from = profile.defaults_file if has_length and not own_limit else None
    return Resolved(search, copies, tuple(values.by_row), length_from)


def refuse_idle_seed(options: Resolved, seed: object) -> None:
    if seed is not None and options.search.method != "sampling":
        raise ValueError(f"seed={seed!r} would have no effect: it needs do_sample=True")


def require_fixed(profile: Profile, keywords: Keywords, use: str) -> Resolved:
    """Resolves options that must serve every batch. `use` completes "so it cannot"."""
    for name in (*INPUTS, "inputs_embeds", "output_attentions"):
        if name in keywords:
            raise TypeError(f"{name} belongs to one call of generate, so it cannot {use}")
    options = resolve(profile, keywords)
    if options.by_row:
        raise ValueError(f"{options.by_row[0]} differs by row, so it cannot {use} for any batch")
    return options


def with_one_hypothesis(profile: Profile, keywords: Keywords, user: str) -> Profile:
    """A profile that searches greedily or samples once, for a `user` that cannot revise tokens."""
    for name in ("num_beams", "num_return_sequences"):
        if keywords.get(name) not in (None, 1):
            raise ValueError(f"{name} is {keywords[name]!r}; {user} follows one hypothesis a row")
    defaults = {**profile.defaults, "num_beams": 1, "num_return_sequences": 1}
    return replace(profile, defaults=defaults, rule="v1" if profile.rule == "v2" else profile.rule)


def with_defaults(profile: Profile, keywords: Keywords) -> Profile:
    """A profile whose defaults search as `profile` does when it is given these keywords."""
    search = resolve(profile, keywords).search
    method = {"do_sample": search.method == "sampling", "num_beams": search.num_beams}
    defaults = {**profile.defaults, **_Values(profile, keywords, None).given, **method}
    lacking = {name: value for name, value in profile.lacking.items() if name not in keywords}
    relative = search.relative_length
    return replace(profile, defaults=defaults, lacking=lacking, relative_length=relative)
