"""Finds the right name for a setting that was given under another library's, or misspelt."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])

# Each line has the names that different libraries give to one setting.
_OF_A_SEARCH = """
    beam_size num_beams beam_width beams beam
    topk top_k sampling_topk
    topp top_p sampling_topp
    temperature sampling_temperature
    max_out_len max_new_tokens max_dec_len max_output_length max_decoding_length max_len
    min_new_tokens min_dec_len min_decoding_length
    repetition_penalty penalty_score
    presence_penalty presence_score
    alpha length_penalty len_penalty
    rel_len use_rel_len
    diversity_rate beam_search_diversity_rate diversity_penalty
    decoding_strategy decode_strategy beam_search_version
    decoding_strategy do_sample
    n_best num_return_sequences nbest num_hypotheses
    bos_id bos_idx bos_token_id start_id
    eos_id eos_idx eos_token_id end_id end_token
    pad_id pad_idx pad_token_id
    unk_idx unk_id unk_token_id
"""
_OTHERS = """
    n_head num_heads nhead n_heads heads head_num num_attention_heads
    d_model hidden_size embed_dim emb_dim model_dim
    d_inner_hid dim_feedforward intermediate_size d_ff ffn_dim inter_size d_inner
    n_layer num_layers n_layers num_layer num_hidden_layers
    num_encoder_layers encoder_layers
    num_decoder_layers decoder_layers
    max_length max_position_embeddings max_positions max_len
    normalize_before norm_first pre_norm pre_layer_norm encoder_normalize_before
    normalize_before decoder_normalize_before
    activation activation_function activation_type activation_fn hidden_act act act_fn
    weight_sharing tie_word_embeddings tie_weights share_embeddings
    use_fp16_decoding use_fp16_decoder
    decoding_lib decoder_lib
    precision torch_dtype dtype compute_type
    seed random_seed
    threads intra_threads num_threads cpu_threads
    device device_map
"""
_SYNONYMS = [line.split() for line in (_OF_A_SEARCH + _OTHERS).splitlines()]
SPELLINGS = frozenset(name for group in _SYNONYMS for name in group)

# The names that a user may expect a search to read, whether or not a class has the setting.
SEARCH_NAMES = frozenset([*_OF_A_SEARCH.split(), "min_length", "output_time_major"])


def closest(name: str, spellings: Collection[str]) -> str | None:
    """Returns `name` if it is among the spellings, or else the one that was probably meant."""
    near = difflib.get_close_matches(name.lower().replace("-", "_"), spellings, 1, 0.85)
    return near[0] if near else None


def synonyms(name: str | None, known: Collection[str]) -> list[str]:
    """The `known` names for the setting that `name` stands for."""
    same = (other for group in _SYNONYMS if name in group for other in group if other in known)
    return list(dict.fromkeys(same))


def right_name(name: str, known: Collection[str]) -> str | None:
    """The `known` names that `name` may stand for, quoted for a message."""
    near = closest(name, {*known, *SPELLINGS})
    return " or ".join(map(repr, [near] if near in known else synonyms(near, known))) or None


def unknown(owner: str, name: str, known: Collection[str]) -> str:
    """The message for a name that `owner` does not have."""
    if right := right_name(name, known):
        advice = f"its name is {right}"
    elif right_name(name, ["topk", "topp", "decoding_strategy"]) and "beam_size" in known:
        advice = "it searches by beam, and FasterTransformer samples"
    else:
        advice = f"it has {', '.join(known)}"
    return f"{owner} has no setting {name!r}; {advice}"


def names_keywords(constructor: _F) -> _F:
    """Makes the error for an unknown keyword give the right one."""
    known = list(inspect.signature(constructor).parameters)[1:]
    owner = constructor.__qualname__.partition(".")[0]

    @functools.wraps(constructor)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name not in known:
                raise TypeError(unknown(owner, name, known))
        return constructor(*arguments, **keywords)

    return cast(_F, checked)
