"""generate's options, as flags of the command."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

from ..formats._checkpoint import ALL_LACKING, SWITCHES


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _ids(text: str) -> list[int]:
    return [whole(part.strip()) for part in text.split(",")]


def _stopping(text: str) -> bool | str:
    choices: dict[str, bool | str] = {"true": True, "false": False, "never": "never"}
    if text.lower() not in choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
    return choices[text.lower()]


def _value(
    kind: Callable[[str], object], metavar: str, meaning: str, **more: object
) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": meaning, **more}


def _repeated(kind: Callable[[str], object], metavar: str, meaning: str) -> dict[str, Any]:
    return _value(kind, metavar, f"{meaning}; may be repeated", action="append")


# Each flag is its option's name with hyphens.
_FLAGS = {
    "max_new_tokens": _value(
        positive, "N", "the length limit; default: the model's, or 256, or in a chat none"
    ),
    "min_new_tokens": _value(whole, "N", "end tokens are banned until so many are made"),
    "eos_token_id": _value(_ids, "ID,...", "the tokens that end an output"),
    "num_return_sequences": _value(positive, "N", "outputs for each input"),
    "num_beams": _value(positive, "K", "beams to search with"),
    "length_penalty": _value(float, "X", "beams are ranked by sum / length ** X"),
    "early_stopping": _value(_stopping, "WHEN", "of beam search: true, false or never"),
    "diversity_rate": _value(float, "X", "added for each rank among a beam's tokens"),
    "do_sample": {"action": argparse.BooleanOptionalAction, "help": "draw tokens at random"},
    "temperature": _value(float, "X", "divides the logits before sampling"),
    "top_k": _value(whole, "K", "sample among the K likeliest tokens; 0 for all"),
    "top_p": _value(float, "P", "sample among the likeliest tokens that add up to P"),
    "min_p": _value(float, "P", "sample among tokens at least P times as likely as the best"),
    "repetition_penalty": _value(float, "X", "scales the scores of tokens already seen"),
    "presence_penalty": _value(float, "X", "is taken from the scores of tokens already seen"),
    "no_repeat_ngram_size": _value(whole, "N", "no N tokens in a row occur twice"),
    "bad_words_ids": _repeated(_ids, "ID,...", "a run of tokens that is never made"),
    "force_words_ids": _repeated(_ids, "ID,...", "a run of tokens that each output includes"),
    "suppress_tokens": _value(_ids, "ID,...", "tokens that are never made"),
    "begin_suppress_tokens": _value(_ids, "ID,...", "tokens that no output starts with"),
    "forced_bos_token_id": _value(whole, "ID", "the first token of each output"),
    "stop_words_ids": _repeated(_ids, "ID,...", "a run of tokens that ends an output"),
    "stop_strings": _repeated(str, "TEXT", "a text that ends an output"),
    "source_language": _value(str, "CODE", "the inputs' language"),
    "target_language": _value(
        str, "CODE", "the outputs' language; T5 translates to de unless told"
    ),
}
# These flags belong to one call, so `export` does not take them.
_OF_ONE_CALL = {
    "seed": _value(whole, "N", "makes sampling repeatable"),
    "prefix_ids": _value(_ids, "ID,...", "tokens that each output must start with"),
    "split_special_tokens": {
        "action": argparse.BooleanOptionalAction,
        "help": "read a special token's name as text; default: in messages and lines to translate",
    },
}
_ALIASES = {
    "source_language": ["--from"],
    "target_language": ["--to"],
    "num_beams": ["--beam-size"],
    "num_return_sequences": ["--n-best"],
}


def _add(group: argparse._ActionsContainer, name: str, settings: dict[str, Any]) -> None:
    flags = [*_ALIASES.get(name, []), f"--{name.replace('_', '-')}"]
    group.add_argument(*flags, dest=name, **settings)


def add_languages(parser: argparse.ArgumentParser) -> None:
    for name in ("source_language", "target_language"):
        _add(parser, name, _FLAGS[name])


def add_options(parser: argparse.ArgumentParser, one_call: bool = True) -> None:
    group = parser.add_argument_group("generation options", "The defaults are the model's.")
    for name, settings in (_FLAGS | _OF_ONE_CALL if one_call else _FLAGS).items():
        _add(group, name, settings)
    meaning = "a setting of the model's, to do without"
    group.add_argument(
        "--without", choices=sorted({*ALL_LACKING, *SWITCHES}), **_repeated(str, "SETTING", meaning)
    )


def options(arguments: argparse.Namespace) -> dict[str, object]:
    """The options whose flags were given, as generate's keywords."""
    values = {name: getattr(arguments, name, None) for name in _FLAGS | _OF_ONE_CALL}
    given = {name: value for name, value in values.items() if value is not None}
    return given | dict.fromkeys(getattr(arguments, "without", None) or [])
