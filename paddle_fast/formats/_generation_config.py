"""A save_pretrained folder's generation settings, as a Profile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..base import _checks
from ..base._config import Config
from ..engine._description import Record
from ._checkpoint import ALL_LACKING, LACKING, OPTIONS, Profile

_LEAST_ID = -(2**31)  # An id that is never looked up may be negative.
DECODE_STRATEGIES = ("greedy_search", "sampling", "beam_search")


def read_settings(config: Config) -> Config:
    """Returns generation_config.json or, in a folder without one, the model's own settings."""
    path = config.path.with_name("generation_config.json")
    return Config(path) if path.exists() else config


def paddle_lengths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Reads PaddleNLP's limits, of which max_length and min_length count new tokens too.

    Each of those two gives way to the newer key, unless that has the library's default.
    """
    lengths = {}
    for end, default in [("max", 20), ("min", 0)]:
        new = settings.get(f"{end}_new_tokens")
        old = settings.get(f"{end}_length") if new in (None, default) else None
        lengths[f"{end}_new_tokens"] = old or new
    return lengths


def _as_paddle_means(config: Config, given: Config) -> Config:
    """Rewrites PaddleNLP's or PaddleFormers' settings under transformers' keys."""
    # These libraries make such settings anew from the model's, which may have changed since.
    source = config if given.flag("_from_model_config", False) else given
    values = {"max_length": given.get("max_length", None)} | source.values
    settings = Config.of(values, source.path)
    for key in ("forced_bos_token_id", "forced_eos_token_id", "no_repeat_ngram_size"):
        values[key] = settings.get(key, config.get(key, None))
    values |= paddle_lengths(values) | {"max_length": None, "min_length": None}
    beams, samples = settings.get("num_beams", 1), settings.flag("do_sample", False)
    usual = "beam_search" if beams != 1 else "sampling" if samples else "greedy_search"
    strategy = settings.choice("decode_strategy", DECODE_STRATEGIES, usual)
    values["do_sample"] = strategy == "sampling"
    values["num_beams"] = beams if strategy == "beam_search" else 1
    values["early_stopping"] = bool(settings.get("early_stopping", False))
    return settings


def _defaults(settings: Config, decoder_only: bool, vocabulary: int) -> dict[str, Any]:
    defaults = {key: settings.get(key) for key in OPTIONS if settings.values.get(key) is not None}
    ends, name = defaults.get("eos_token_id", []), settings.name("eos_token_id")
    listed = ends if isinstance(ends, list) else [ends]
    ends = [_checks.integer(name, i, _LEAST_ID) for i in listed]
    # An id outside the vocabulary is never made, so it ends nothing.
    defaults["eos_token_id"] = [i for i in ends if 0 <= i < vocabulary]
    for key in ("suppress_tokens", "begin_suppress_tokens"):  # Nor need such an id be banned.
        if isinstance(ids := defaults.get(key), list):
            defaults[key] = [i for i in ids if _checks.integer(settings.name(key), i) < vocabulary]
    if decoder_only:
        defaults.pop("forced_bos_token_id", None)
    else:  # These two count the start token.
        for total, new in [("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")]:
            if length := settings.get(total, 0):
                defaults.setdefault(new, _checks.integer(settings.name(total), length) - 1)
    return defaults


def _lacking(settings: Config, decoder_only: bool) -> dict[str, Any]:
    kinds = ALL_LACKING if decoder_only else LACKING
    found = {key: settings.get(key, kind.neutral) for key, kind in kinds.items()}
    # Every prompt has one token, and min_new_tokens outranks min_length.
    if found.get("min_length") == 1 or settings.get("min_new_tokens", None) is not None:
        found.pop("min_length", None)
    return {key: value for key, value in found.items() if value != kinds[key].neutral}


def read_profile(
    config: Config, settings: Config, records: list[Record], paddle_library: bool
) -> Profile:
    """The `settings` have transformers' meanings or, for a `paddle_library`, PaddleNLP's."""
    settings = _as_paddle_means(config, settings) if paddle_library else settings
    sizes = [fields["vocabulary"] for _, fields in records if "vocabulary" in fields]
    source, vocabulary = sizes[0], sizes[-1]
    decoder_only = sum(kind == "stack" for kind, _ in records) == 1

    def special(key: str) -> Any:
        return settings.get(key, config.get(key, None))

    def token(key: str) -> int | None:
        if isinstance(value := settings.get(key, None), list) and len(value) == 1:
            settings.values[key] = value[0]
        return None if value is None else settings.token(key, vocabulary)

    bos, pad, start = map(special, ("bos_token_id", "pad_token_id", "decoder_start_token_id"))
    settings.values["eos_token_id"] = special("eos_token_id")
    settings.values["decoder_start_token_id"] = bos if start is None else start
    if settings.flag("force_bos_token_to_be_generated", False):  # transformers 3's key
        settings.values["forced_bos_token_id"] = bos
    if not decoder_only:
        settings.values["forced_bos_token_id"] = token("forced_bos_token_id")
    if pad is not None:  # The pad id is never looked up, so it may lie outside the vocabulary.
        pad = _checks.integer(settings.name("pad_token_id"), pad, _LEAST_ID)
    has_total_limit = decoder_only and settings.get("max_length", 0)
    return Profile(
        rule="paddlenlp" if paddle_library else "hugging_face",
        source_vocabulary=source,
        vocabulary=vocabulary,
        start_id=None if decoder_only else settings.token("decoder_start_token_id", vocabulary),
        pad_id=pad,
        max_positions=None,
        defaults=_defaults(settings, decoder_only, vocabulary),
        last_id=token("forced_eos_token_id"),
        renormalize=settings.flag("renormalize_logits", False),
        max_length=settings.size("max_length") if has_total_limit else None,
        bos_id=bos,
        lacking=_lacking(settings, decoder_only),
        defaults_file=settings.path.name,
    )
