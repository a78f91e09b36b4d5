"""The error for a keyword that generate does not know, which is often another library's."""

from __future__ import annotations

from collections.abc import Collection

from ..base._names import SPELLINGS, closest, synonyms
from ..engine._requests import idle_options
from ..formats._checkpoint import LACKING

# What to use for a keyword that is more than another name of an option; _names.py has those.
_EQUIVALENTS = {
    "input_ids source start_tokens": "inputs",
    "max_length": "max_new_tokens, which counts only new tokens",
    "min_length": "min_new_tokens, which counts only new tokens",
    "decode_strategy decoding_strategy": "do_sample=True to sample, or num_beams to search by beam",
    "suppress_sequences disable_unk bad_words_list": "bad_words_ids",
    "stop_words_list": "stop_words_ids",
    "stop": "stop_strings",
    "src_lang": "source_language",
    "tgt_lang": "target_language",
    "target_prefix decoder_input_ids forced_decoder_ids": "prefix_ids",
    "return_attention": "output_attentions",
    "skip_special_tokens": "decode(ids, skip_special_tokens=False) for a text that has them",
    "streamer callback": "stream in place of generate",
    "pad_token_id": "attention_mask to mark the padding; results are never padded",
    "output_scores return_scores return_log_prob return_dict_in_generate": (
        "the result's scores and log_probabilities, which are always there"
    ),
    "use_fp16_decoding": 'precision="float16" in load',
    "assistant_model draft": "draft= in load",
    "cache_precision": "cache_precision= in load",
    "prompt_lookup_num_tokens": "nothing: on the CPU a lone sequence drafts from its text anyway",
    "use_cache use_fast use_faster cache_implementation": "nothing: every call is fast and cached",
    "tokenizer": "nothing: the model has its own",
}
_ADVICE = {name: ours for names, ours in _EQUIVALENTS.items() for name in names.split()}

_WITHOUT = """
    asynchronous batch_type bos_token_id cache_static_prompt coverage_penalty
    decoder_start_token_id encoder_output encoder_outputs forced_eos_token_id frequency_penalty
    frequency_score generation_config include_prompt_in_result logits_processor logits_processors
    max_batch_size max_input_length negative_prompt_ids output_hidden_states output_logits
    past_key_values patience prefix_allowed_tokens_fn prefix_bias_beta
    renormalize_logits replace_unknowns return_alternatives
    return_end_token return_logits_vocab min_alternative_expansion_prob seq_len static_prompt
    stopping_criteria synced_gpus tools use_vmap remove_invalid_values
"""
_UNSUPPORTED = {*_WITHOUT.split(), *LACKING}


def explain(name: str, known: Collection[str]) -> str:
    """The message for a name that is not among the `known` options."""
    near = closest(name, {*known, *_ADVICE, *_UNSUPPORTED, *SPELLINGS})
    if near in _ADVICE:
        advice = f"use {_ADVICE[near]}"
    elif near in _UNSUPPORTED:
        advice = f"{near} is not supported"
    elif near in known:
        advice = f"did you mean {near}?"
    elif ours := synonyms(near, known):
        samples = ours[0] in idle_options("greedy") and ours[0] not in idle_options("sampling")
        advice = f"use {ours[0]}{', with do_sample=True' if samples else ''}"
    else:
        advice = f"the options are {', '.join(known)}"
    return f"there is no generation option {name!r}; {advice}"
