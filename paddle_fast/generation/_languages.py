"""source_language and target_language, for the models that mark a text with its language's code."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..base import _checks
from ..base._names import closest
from ..text._tokenizer import Languages, Tokenizer
from ._loaded import Loaded
from ._options import LANGUAGES, Keywords, per_row

_FORCED = "forced_bos_token_id"


def _codes(
    tokenizer: Tokenizer | None, keywords: Keywords, name: str, rows: int
) -> list[str | None]:
    """Returns each row's code, or None where the caller gives none."""
    if (value := _checks.plain(keywords.get(name))) is None:
        return [None] * rows
    if not (tokenizer and (languages := tokenizer.languages)):
        raise ValueError(
            f"{name}={value!r} would have no effect: it needs a tokenizer with language codes, as "
            "NLLB, M2M100 and mBART have"
        )

    def check(name: str, code: object) -> str:
        if (text := _checks.text(name, code)) not in languages.ids:
            alike = [known for known in languages.ids if known[:2] == text[:2].lower()]
            examples = alike or [closest(text, languages.ids) or next(iter(languages.ids))]
            raise ValueError(
                f"{name} is {text!r}; it must be one of the model's {len(languages.ids)} language "
                f"codes, such as {', '.join(examples[:8])}"
            )
        return text

    codes = per_row(name, value, check, rows)
    return [*codes] if isinstance(value, list) else [*codes] * rows


def readers(tokenizer: Tokenizer | None, keywords: Keywords, rows: int) -> list[Tokenizer | None]:
    """Returns the tokenizer that reads each row's texts."""
    if all(keywords.get(name) is None for name in LANGUAGES):
        return [tokenizer] * rows
    pairs = list(zip(*(_codes(tokenizer, keywords, name, rows) for name in LANGUAGES), strict=True))
    views = {pair: tokenizer and tokenizer.in_languages(*pair) for pair in set(pairs)}
    return [views[pair] for pair in pairs]


def lacks_target(model: Loaded, languages: Languages, keywords: Keywords) -> bool:
    """Says whether neither the caller nor the generation settings choose the output's language."""
    if keywords.get("target_language") is not None:
        return False
    if languages.starts_output:
        return model.profile.start_id not in languages.ids.values()
    # An export's defaults may hold None, which its options chose.
    is_forced = _FORCED in keywords or _FORCED in model.profile.defaults
    return not is_forced and keywords.get("prefix_ids") is None


def choose_targets(
    model: Loaded, keywords: Keywords, rows: int
) -> tuple[Keywords, np.ndarray | None]:
    """Turns target_language into forced first tokens or, for some mBARTs, start tokens."""
    tokenizer = model.tokenizer
    codes = _codes(tokenizer, keywords, "target_language", rows)
    if not (tokenizer and tokenizer.languages):
        return keywords, None
    if lacks_target(model, tokenizer.languages, keywords):
        codes = [tokenizer.languages.target] * rows
    if not any(codes):
        return keywords, None
    ids = [tokenizer.languages.ids[str(code)] for code in codes]
    if tokenizer.languages.starts_output:
        return keywords, np.array(ids)
    for name in (_FORCED, "prefix_ids"):
        if keywords.get(name) is not None:
            raise ValueError(
                f"target_language and {name} both choose the output's first token; give one of them"
            )
    return {**keywords, _FORCED: ids}, None


def fix(model: Loaded, keywords: Keywords) -> tuple[Loaded, Keywords]:
    """Makes the languages a part of the model and of the other options, as an export needs."""
    for name in LANGUAGES:
        if isinstance(_checks.plain(keywords.get(name)), list):
            raise ValueError(f"{name} differs by row, so it cannot be exported for any batch")
    (tokenizer,) = readers(model.tokenizer, keywords, 1)
    chosen, start_ids = choose_targets(model, keywords, 1)
    rest = {name: value for name, value in chosen.items() if name not in LANGUAGES}
    if chosen is not keywords:
        (rest[_FORCED],) = _checks.sequence(_FORCED, chosen[_FORCED])
    start_id = model.profile.start_id if start_ids is None else int(start_ids[0])
    profile = replace(model.profile, start_id=start_id)
    return replace(model, tokenizer=tokenizer, profile=profile), rest
