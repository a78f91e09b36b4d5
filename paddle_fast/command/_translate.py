"""Translates lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..generation import _inputs, _options, _refill
from ..generation._loaded import Loaded
from ..ops import _core


@dataclass(frozen=True)
class Translation:
    """Of one line."""

    texts: list[str]  # best first, each without line breaks
    tokens: int
    cut_off: bool  # The best one reached the length limit.


def task_prefix(model: Loaded, language: str | None) -> str:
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


def translate(
    model: Loaded, lines: Mapping[int, str], prefix: str, options: Mapping[str, Any]
) -> Iterator[dict[int, Translation]]:
    """Yields the lines, by their numbers, as they finish. Blank lines stay blank."""
    profile = model.profile
    tokenizer = _inputs.require_tokenizer(model.tokenizer, "it cannot read text")
    options = {"num_return_sequences": 1, **options}
    fields = _options.resolve(profile, options).fields
    sources = {n: tokenizer.encode(prefix + line) for n, line in lines.items() if line.strip()}
    _core.check_lengths("SOURCE", {f"line {n}": len(ids) for n, ids in sources.items()})
    for number, ids in sources.items():
        if len(ids) > (profile.max_positions or len(ids)):
            raise ValueError(
                f"line {number} has {len(ids)} tokens; the model has positions for "
                f"{profile.max_positions}, so split the line"
            )

    def translation(hypotheses: list[list[int]]) -> Translation:
        best = hypotheses[0]
        at_limit = len(best) >= fields["max_new_tokens"]
        cut_off = at_limit and (profile.last_id is not None or best[-1] not in ends)
        texts = [" ".join(tokenizer.decode(ids).splitlines()) for ids in hypotheses]
        return Translation(texts, sum(map(len, hypotheses)), cut_off)

    ends = fields["end_ids"] or []
    blank = Translation([""] * options["num_return_sequences"], 0, False)
    yield {number: blank for number in lines if number not in sources}
    for finished in _refill.decode(model, sources, options):
        yield {number: translation(hypotheses) for number, hypotheses in finished.items()}
