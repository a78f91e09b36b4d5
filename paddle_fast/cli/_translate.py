"""Translates lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..engine import _core
from ..generation import _languages, _scheduler, _texts
from ..generation._decoding import Hypothesis
from ..generation._loaded import Loaded

# The warning for each problem that a line can have; the numbers of those lines fill the gap.
PROBLEMS = {
    "input": "the model cannot read some characters of {}",
    "output": "the model wrote an unknown token in {}",
    "blank": "the model wrote nothing for {}",
    "length": "the length limit cut off {}; raise it with --max-new-tokens",
}


@dataclass(frozen=True)
class Translation:
    """The translation of one line."""

    texts: list[str]  # best first, each without line breaks
    tokens: int
    problems: list[str]  # keys of PROBLEMS


def _task_prefix(model: Loaded, language: str | None) -> str:
    """What goes before each line. A model that has prefixes translates to German unless told."""
    prefixes = model.profile.task_prefixes
    if language == "none" or (language is None and not prefixes):
        return ""
    if language is None:
        return prefixes.get("de", next(iter(prefixes.values())))
    if language not in prefixes:
        known = f"it must be one of {', '.join(prefixes)} or none"
        rule = known if prefixes else "this model has no task prefixes, so leave it out"
        raise ValueError(f"--to is {language!r}; {rule}")
    return prefixes[language]


def with_target(
    model: Loaded, language: str | None, options: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Returns the task prefix and the options that make the model write `language`."""
    if not (model.tokenizer and (languages := model.tokenizer.languages)):
        return _task_prefix(model, language), options
    if language is not None and options.setdefault("target_language", language) != language:
        raise ValueError(
            f"--to is {language!r}, but --target-language is another; give one of them"
        )
    if languages.target is None and _languages.lacks_target(model, languages, options):
        raise ValueError(
            f"this model writes {len(languages.ids)} languages; choose one with --to, such as "
            f"--to {next(iter(languages.ids))}"
        )
    return "", options


def translate(
    model: Loaded, lines: Mapping[int, str], prefix: str, options: Mapping[str, Any]
) -> Iterator[dict[int, Translation]]:
    """Yields the lines, by their numbers, as they finish. Blank lines stay blank."""
    profile = model.profile
    (reader,) = _languages.readers(model.tokenizer, options, 1)
    tokenizer = _texts.require_tokenizer(reader, "it cannot read text")
    options = {"num_return_sequences": 1, **options}
    literal = _texts.is_literal(options.get("split_special_tokens"), usual=True)
    check_length = _core.length_check("SOURCE")

    def read(name: str, line: str) -> list[int]:
        ids = tokenizer.encode(prefix + _core.check_text("SOURCE", name, line), literal)
        check_length(name, len(ids))
        if len(ids) > (profile.max_positions or len(ids)):
            raise ValueError(
                f"{name} has {len(ids)} tokens; the model has positions for "
                f"{profile.max_positions}, so split the line"
            )
        return ids

    def translation(source: list[int], hypotheses: list[Hypothesis]) -> Translation:
        prompt, outputs = source if profile.decoder_only else [], [each.ids for each in hypotheses]
        texts = [" ".join(tokenizer.decode(ids, prompt).splitlines()) for ids in outputs]
        found = {
            "input": tokenizer.source_has_unknown(source),
            "output": any(map(tokenizer.has_unknown, outputs)),
            "blank": not texts[0].strip(),
            "length": any(each.finish_reason == "length" for each in hypotheses),
        }
        return Translation(texts, sum(map(len, outputs)), [key for key in found if found[key]])

    sources = {n: read(f"line {n}", line) for n, line in lines.items() if line.strip()}
    decoded = _scheduler.decode_lines(model, sources, options)
    blank = Translation([""] * options["num_return_sequences"], 0, [])
    yield {number: blank for number in lines if number not in sources}
    for finished in decoded:
        yield {n: translation(sources[n], hypotheses) for n, hypotheses in finished.items()}
