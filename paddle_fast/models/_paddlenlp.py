"""A PaddleNLP translation folder: a YAML, a .pdparams file and, for text, vocabularies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import _checks
from . import _transformer as t
from ._checkpoint import Checkpoint, Profile
from ._config import Config
from ._description import Record
from ._pdparams import read_pdparams
from ._tokenizers import WordTokenizer, read_words

# The values of decoding_strategy, in a YAML and in the layers.
BEAM_RULES = {"beam_search": "v1", "beam_search_v2": "v2"}
STRATEGIES = (*BEAM_RULES, "topk_sampling", "topp_sampling", "sampling")


def sampling_cuts(topk: Any, topp: Any, named: Callable[[str], str] = str) -> tuple[int, float]:
    """generate's top_k and top_p, from PaddleNLP's pair, in which 0 turns one of them off."""
    top_k, top_p = _checks.integer(named("topk"), topk), _checks.real(named("topp"), topp)
    if not 0 <= top_p <= 1:
        raise ValueError(f"{named('topp')} is {topp}; it must be from 0 to 1")
    if bool(top_k) == bool(top_p):
        raise ValueError(
            f"{named('topk')} is {topk} and topp is {topp}; exactly one must be 0, so top-p "
            "sampling needs topk=0"
        )
    return top_k, top_p or 1.0


def _only_file(folder: Path, usual: str, *patterns: str) -> Path:
    found = sorted(path for pattern in patterns for path in folder.glob(pattern))
    if folder / usual in found:
        return folder / usual
    if not found:
        raise FileNotFoundError(f"{folder} has no {usual}")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ValueError(f"{folder} holds {names}; keep one of them, or name one {usual}")
    return found[0]


def _read_vocabulary(path: Path, size: int) -> list[str]:
    words = read_words(path)
    while len(words) > size and not words[-1]:
        words.pop()
    if len(words) > size:
        raise ValueError(
            f"{path} has {len(words)} lines, but the checkpoint has only {size} tokens"
        )
    return words


def fit_position_tables(tensors: dict[str, np.ndarray], length: int, width: int) -> None:
    """The tables are never trained, so one of another length is simply computed again."""
    for name in (t.SOURCE_POSITIONS, t.TARGET_POSITIONS):
        tensors[name] = t.fitted_positions(tensors.get(name), length, width)


def _stacks(config: Config) -> tuple[list[Record], list[Record]]:
    width = config.size("d_model", 512)
    heads = config.divisor("n_head", "d_model", width, 8)
    layer = t.LayerSettings(
        width,
        heads,
        config.size("d_inner_hid", 2048),
        config.choice("activation", ["relu", "gelu", "silu"], "relu"),
        config.flag("normalize_before", True),
    )

    def stack(side: str, settings: t.LayerSettings) -> list[Record]:
        count = config.size(f"num_{side}_layers", config.size("n_layer", 6))
        norm = t.layer_norm(f"transformer.{side}.norm", width, 1e-5)
        final_norm = norm if settings.normalize_before else None
        return t.stack(f"transformer.{side}.", [settings] * count, final_norm)

    return stack("encoder", layer), stack("decoder", replace(layer, cross_heads=heads))


def _tokenizer(config: Config, profile: Profile, bos_id: int) -> WordTokenizer | None:
    folder = config.path.parent
    paths = [folder / f"{side}_vocab.txt" for side in ("src", "trg")]
    if not any(path.exists() for path in paths):
        paths = [folder / "vocab.txt"] * 2
        if not paths[0].exists():
            return None
    source = _read_vocabulary(paths[0], profile.source_vocabulary)
    target = _read_vocabulary(paths[1], profile.vocabulary)
    unk_id = config.token("unk_idx", min(len(source), len(target)), 2)
    return WordTokenizer(source, target, bos_id, profile.defaults["eos_token_id"], unk_id)


def _strategy(config: Config) -> tuple[str, dict[str, Any]]:
    """The beam rule and any sampling defaults. The fused samples' key outranks the scripts'."""
    if config.get("decoding_strategy", None) is None:
        return config.choice("beam_search_version", BEAM_RULES.values(), "v1"), {}
    strategy = config.choice("decoding_strategy", STRATEGIES)
    if strategy in BEAM_RULES:
        return BEAM_RULES[strategy], {}
    top_k, top_p = sampling_cuts(config.get("topk", 1), config.get("topp", 0.0), config.name)
    return "v1", {"do_sample": True, "num_beams": 1, "top_k": top_k, "top_p": top_p}


def load(folder: Path) -> Checkpoint:
    config = Config(_only_file(folder, "transformer.yaml", "*.yaml", "*.yml"))
    path = _only_file(folder, "transformer.pdparams", "*.pdparams")
    tensors = read_pdparams(path)
    for name in (t.SOURCE_EMBEDDING, t.TARGET_EMBEDDING):
        if name not in tensors or tensors[name].ndim != 2:
            raise ValueError(
                f"{path} lacks the matrix {name}, so it is not a PaddleNLP Transformer"
            )
    # The scripts overwrite the YAML's vocabulary sizes, and build the model one position longer.
    source, target = len(tensors[t.SOURCE_EMBEDDING]), len(tensors[t.TARGET_EMBEDDING])
    positions = config.size("max_length", 256) + 1
    fit_position_tables(tensors, positions, config.size("d_model", 512))
    shared = config.flag("weight_sharing", True)

    rule, sampling = _strategy(config)
    fused = config.get("decoding_strategy", None) is not None
    bos_id = config.token("bos_idx", target, 0)
    pad_id = config.token("pad_idx", min(source, target), bos_id)
    profile = Profile(
        rule=rule,
        source_vocabulary=source,
        vocabulary=target,
        start_id=bos_id,
        pad_id=pad_id,
        max_positions=positions,
        defaults={
            "eos_token_id": config.token("eos_idx", target, 1),
            "num_beams": config.size("beam_size", 4),
            "num_return_sequences": config.size("n_best", 1),
            "max_new_tokens": config.size("max_out_len", 256),
            "length_penalty": config.real("alpha", 0.6),
            "diversity_rate": config.real("diversity_rate", 0.0),
            **sampling,
        },
        relative_length=(fused or rule == "v2") and config.flag("use_rel_len", False),
    )
    records = t.translation_model(*_stacks(config), (source, target), positions, shared, pad_id)
    return Checkpoint(
        records, tensors, [t.SOURCE_EMBEDDING], profile, _tokenizer(config, profile, bos_id)
    )
