"""A PaddleNLP translation model: a YAML, a .pdparams file and, for text, vocabularies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..base import _checks
from ..base._config import Config
from ..engine._description import Record
from ..engine._requests import BeamRule, Method, idle_options
from ..formats._checkpoint import Checkpoint, Profile
from ..formats._pdparams import read_pdparams
from ..formats._training_run import (
    RunConfig,
    find_checkpoint,
    find_vocabularies,
    read_codes,
    read_config,
)
from ..formats._vocabulary import SpecialIds, read_vocabulary, special_ids, stated_ids
from ..text._word_tokenizer import WordTokenizer
from . import _transformer as t

# These are the values of decoding_strategy, in a YAML and in the layers.
BEAM_RULES: dict[str, BeamRule] = {"beam_search": "v1", "beam_search_v2": "v2"}
STRATEGIES = (*BEAM_RULES, "topk_sampling", "topp_sampling", "sampling")

# generate's name for each setting that only some methods read.
_OPTIONS = {
    "beam_size": "num_beams",
    "alpha": "length_penalty",
    "diversity_rate": "diversity_rate",
    "topk": "top_k",
    "topp": "top_p",
}


def idle_settings(method: Method, fused: bool) -> list[str]:
    """The settings that a method ignores. Only PaddleNLP's fused v1 reads a relative length."""
    idle = [name for name, option in _OPTIONS.items() if option in idle_options(method)]
    return [*idle, "rel_len", "use_rel_len"] if method == "v1" and not fused else idle


def sampling_cuts(
    topk: object, topp: object, named: Callable[[str], str] = str
) -> tuple[int, float]:
    """Returns generate's top_k and top_p for PaddleNLP's pair, in which 0 turns one of them off."""
    top_k, top_p = _checks.integer(named("topk"), topk), _checks.real(named("topp"), topp)
    if not 0 <= top_p <= 1:
        raise ValueError(f"{named('topp')} is {topp}; it must be from 0 to 1")
    if bool(top_k) == bool(top_p):
        raise ValueError(
            f"{named('topk')} is {topk} and topp is {topp}; exactly one must be 0, so top-p "
            "sampling needs topk=0"
        )
    return top_k, top_p or 1.0


def _stacks(config: Config) -> tuple[list[Record], list[Record]]:
    width = config.size("d_model", 512)
    # No weight shows the number of heads, so a wrong default would pass unnoticed.
    heads = config.divisor("n_head", "d_model", width)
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


def _words(
    config: RunConfig, checkpoint: Path, in_folder: bool, embeddings: list[np.ndarray], shared: bool
) -> tuple[SpecialIds, WordTokenizer | None]:
    rows = [len(embedding) for embedding in embeddings]
    if (paths := find_vocabularies(config, checkpoint, in_folder)) is None:
        config.refuse(["bpe_codes", "src_lang", "trg_lang"], "it needs a vocabulary, as vocab_file")
        return stated_ids(config, embeddings[0], rows[1]), None
    source, target = (read_vocabulary(*both, config) for both in zip(paths, rows, strict=True))
    if shared and source.words != target.words:
        raise ValueError(
            f"{source.path} and {target.path} differ; with weight_sharing they must be the same"
        )
    ids = special_ids(config, source, target, embeddings[0])
    # YAML reads Norwegian's code, no, as False.
    pair = [config.get(key, None) for key in ("src_lang", "trg_lang")]
    pair = ["no" if code is False else code and str(code) for code in pair]
    codes = read_codes(config, checkpoint, paths[0])
    return ids, WordTokenizer(source.words, target.words, *ids, pair, codes)


def _strategy(config: Config) -> tuple[BeamRule, dict[str, float]]:
    """Returns the beam rule and sampling defaults. decoding_strategy beats beam_search_version."""
    if config.get("decoding_strategy", None) is None:
        return config.choice("beam_search_version", BEAM_RULES.values(), "v1"), {}
    strategy = config.choice("decoding_strategy", STRATEGIES)
    if strategy in BEAM_RULES:
        return BEAM_RULES[strategy], {}
    top_k, top_p = sampling_cuts(config.get("topk", 1), config.get("topp", 0.0), config.name)
    return "v1", {"do_sample": True, "num_beams": 1, "top_k": top_k, "top_p": top_p}


def _refuse_unused(config: RunConfig, method: Method, fused: bool) -> None:
    idle = idle_settings(method, fused)
    if method == "sampling":
        config.refuse(idle, "this decoding_strategy samples")
    else:
        config.refuse(idle_settings("v2", fused), "it needs a decoding_strategy that samples")
        config.refuse(idle, "it needs beam search v2")
        if "n_best" in config.given:
            _checks.integer("n_best", config.get("n_best"), 1, config.size("beam_size", 4))
    if fused:
        config.refuse(["beam_search_version"], "decoding_strategy outranks it")
    if all(config.get(f"num_{side}_layers", None) for side in ("encoder", "decoder")):
        config.refuse(["n_layer"], "num_encoder_layers and num_decoder_layers outrank it")


def load(location: Path, settings: Mapping[str, object]) -> Checkpoint:
    """`location` is a folder or a YAML, and `settings` outrank the YAML's."""
    config = read_config(location, settings)
    stacks = _stacks(config)
    path = find_checkpoint(config, location.is_dir())
    tensors = dict(read_pdparams(path))
    for name in (t.SOURCE_EMBEDDING, t.TARGET_EMBEDDING):
        if name not in tensors or tensors[name].ndim != 2:
            raise ValueError(
                f"{path} lacks the matrix {name}, so it is not a PaddleNLP Transformer"
            )
    # The scripts overwrite the YAML's vocabulary sizes, and build the model one position longer.
    embeddings = [tensors[t.SOURCE_EMBEDDING], tensors[t.TARGET_EMBEDDING]]
    source, target = map(len, embeddings)
    positions, width = config.size("max_length", 256) + 1, config.size("d_model", 512)
    for name in (t.SOURCE_POSITIONS, t.TARGET_POSITIONS):
        tensors[name] = t.fitted_positions(tensors.get(name), positions, width)
    shared = config.flag("weight_sharing", True)
    if shared and not np.array_equal(embeddings[0], embeddings[1], equal_nan=True):
        raise ValueError(
            f"{config.name('weight_sharing')} is true, or left out, but the two embeddings in "
            f"{path} differ; set it to false"
        )
    ids, tokenizer = _words(config, path, location.is_dir(), embeddings, shared)

    rule, sampling = _strategy(config)
    fused = config.get("decoding_strategy", None) is not None
    method: Method = "sampling" if sampling else rule
    _refuse_unused(config, method, fused)
    reads_rel_len = "rel_len" not in idle_settings(method, fused)
    profile = Profile(
        rule=rule,
        source_vocabulary=source,
        vocabulary=target,
        start_id=ids.bos,
        pad_id=ids.pad,
        max_positions=positions,
        defaults={
            "eos_token_id": ids.eos,
            "num_beams": config.size("beam_size", 4),
            "num_return_sequences": config.size("n_best", 1),
            "max_new_tokens": config.size("max_out_len", 256),
            "length_penalty": config.real("alpha", 0.6),
            "diversity_rate": config.real("diversity_rate", 0.0),
            **sampling,
        },
        relative_length=reads_rel_len and config.flag("use_rel_len", False),
    )
    records = t.translation_model(*stacks, (source, target), positions, shared, ids.pad)
    spare = [t.SOURCE_EMBEDDING, *t.SCRIPT_POSITIONS]
    return Checkpoint(records, tensors, spare, profile, tokenizer)
