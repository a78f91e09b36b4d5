"""The options of transformers, PaddleNLP and CTranslate2 that generate has no name for."""

from __future__ import annotations

from collections.abc import Collection

from ..base._names import closest
from ..formats._checkpoint import LACKING

# Their names, and what does the same here.
_EQUIVALENTS = {
    "input_ids source start_tokens": "inputs",
    "max_length": "max_new_tokens, which counts only new tokens",
    "min_length": "min_new_tokens, which counts only new tokens",
    "max_dec_len max_out_len max_decoding_length": "max_new_tokens",
    "min_dec_len min_decoding_length": "min_new_tokens",
    "decode_strategy decoding_strategy": "do_sample=True to sample, or num_beams to search by beam",
    "beam_size beam_width beams": "num_beams",
    "n_best num_hypotheses": "num_return_sequences",
    "topk sampling_topk": "top_k, with do_sample=True",
    "topp sampling_topp": "top_p, with do_sample=True",
    "sampling_temperature": "temperature, with do_sample=True",
    "random_seed": "seed",
    "len_penalty alpha": "length_penalty",
    "beam_search_diversity_rate": "diversity_rate",
    "penalty_score": "repetition_penalty",
    "presence_score": "presence_penalty",
    "end_token end_id eos_id": "eos_token_id",
    "suppress_tokens suppress_sequences disable_unk bad_words_list": "bad_words_ids",
    "stop_words_list": "stop_words_ids",
    "stop": "stop_strings",
    "target_prefix decoder_input_ids forced_decoder_ids forced_bos_token_id": "prefix_ids",
    "return_attention": "output_attentions",
    "skip_special_tokens": "decode(ids, skip_special_tokens=False) for a text that has them",
    "streamer callback": "stream in place of generate",
    "pad_token_id": "attention_mask to mark the padding; results are never padded",
    "output_scores return_scores return_log_prob return_dict_in_generate": (
        "the result's scores and log_probabilities, which are always there"
    ),
    "use_fp16_decoding": 'precision="float16" in load',
    "use_cache use_fast use_faster cache_implementation": "nothing: every call is fast and cached",
    "tokenizer": "nothing: the model has its own",
}
_ADVICE = {name: ours for names, ours in _EQUIVALENTS.items() for name in names.split()}

_WITHOUT = """
    assistant_model asynchronous batch_type bos_token_id cache_static_prompt coverage_penalty
    decoder_start_token_id encoder_output encoder_outputs forced_eos_token_id frequency_penalty
    frequency_score generation_config include_prompt_in_result logits_processor logits_processors
    max_batch_size max_input_length negative_prompt_ids output_hidden_states output_logits
    past_key_values patience position_ids prefix_allowed_tokens_fn prefix_bias_beta
    prompt_lookup_num_tokens renormalize_logits replace_unknowns return_alternatives
    return_end_token return_logits_vocab min_alternative_expansion_prob seq_len static_prompt
    stopping_criteria synced_gpus token_type_ids tools use_vmap remove_invalid_values
"""
_UNSUPPORTED = {*_WITHOUT.split(), *LACKING}


def explain(name: str, known: Collection[str]) -> str:
    """The message for a name that is not among the `known` options."""
    near = closest(name, {*known, *_ADVICE, *_UNSUPPORTED})
    if near in _ADVICE:
        advice = f"use {_ADVICE[near]}"
    elif near in _UNSUPPORTED:
        advice = f"{near} is not supported"
    else:
        advice = f"did you mean {near}?" if near else f"the options are {', '.join(known)}"
    return f"there is no generation option {name!r}; {advice}"
