"""Translates lines of text in batches of similar length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from . import _options

if TYPE_CHECKING:
    from ._model import Model

# Rows per step. Beyond about this many a CPU is bound by arithmetic, and only memory grows.
_BATCH_ROWS = 128
_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Translation:
    lines: list[str]
    tokens: int
    cut_off: list[int]  # numbers, from 1, of the lines that reached the length limit


def task_prefix(model: Model, language: str | None) -> str:
    """What goes before each line. A model that has prefixes translates to German unless told."""
    prefixes = model._profile.task_prefixes
    if language == "none" or (language is None and not prefixes):
        return ""
    if language is None:
        return prefixes.get("de", next(iter(prefixes.values())))
    if language not in prefixes:
        known = f"it must be one of {', '.join(prefixes)} or none"
        rule = known if prefixes else "this model has no task prefixes, so leave it out"
        raise ValueError(f"--to is {language!r}; {rule}")
    return prefixes[language]


def batches(sources: Mapping[int, Sequence[int]], rows: int) -> Iterator[list[int]]:
    """The keys, longest source first, so that a lack of memory shows at once."""
    order = sorted(sources, key=lambda key: -len(sources[key]))
    first = 0
    while first < len(order):
        count = max(1, min(rows, _BATCH_TOKENS // len(sources[order[first]])))
        yield order[first : first + count]
        first += count


def translate(model: Model, lines: Sequence[str], prefix: str, **options: Any) -> Translation:
    """One line out for each line in. Blank lines stay blank."""
    profile, tokenizer = model._profile, model._tokenizer
    if tokenizer is None:
        raise ValueError(
            "the model's folder has no tokenizer or vocabulary, so it cannot read text"
        )
    options["num_return_sequences"] = 1
    fields = _options.resolve(profile, options).fields
    sources = {i: tokenizer.encode(prefix + line) for i, line in enumerate(lines) if line.strip()}
    for i, ids in sources.items():
        if len(ids) > (profile.max_positions or len(ids)):
            raise ValueError(
                f"line {i + 1} has {len(ids)} tokens; the model has positions for "
                f"{profile.max_positions}, so split the line"
            )

    output, tokens, cut_off = [""] * len(lines), 0, []
    with tqdm(total=len(sources), unit="line", leave=False, disable=None) as progress:
        for batch in batches(sources, _BATCH_ROWS // fields["beams"]):
            result = model.generate([sources[i] for i in batch], **options)
            for i, (ids,) in zip(batch, result.sequences, strict=True):
                output[i] = " ".join(tokenizer.decode(ids).splitlines())
                tokens += len(ids)
                forced_end = profile.last_id is not None and len(ids) == fields["max_new_tokens"]
                if forced_end or not ids or ids[-1] not in (fields["end_ids"] or []):
                    cut_off.append(i + 1)
            progress.update(len(batch))
    return Translation(output, tokens, sorted(cut_off))
