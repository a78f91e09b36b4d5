"""Small random models of the live library's own classes."""

import numpy as np
import paddle

from tests.libraries.library import IS_PADDLEFORMERS, IS_PADDLENLP_3, transformers

VOCABULARY, PAD, EOS = 23, 0, 2
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": EOS}
_T5 = {"d_model": 12, "d_kv": 4, "d_ff": 20, "num_layers": 1, "num_decoder_layers": 2}
_T5 |= {"num_heads": 3, "decoder_start_token_id": PAD}
_BART = {"d_model": 12, "max_position_embeddings": 48, "forced_eos_token_id": EOS}
_BART |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 20}
_BART |= {"decoder_layers": 2, "decoder_attention_heads": 3, "decoder_ffn_dim": 12}
_GPT = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2}
_GPT |= {"num_attention_heads": 3, "max_position_embeddings": 48}
_OPT = _GPT | {"word_embed_proj_dim": 12}
_UNIMO = _GPT | {"unk_token_id": 3, "mask_token_id": 4}
_LLAMA = _GPT | {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
_FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
_FORMERS = _LLAMA | {"head_dim": 4, "fuse_rms_norm": False}
_LLAMA_3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA_3["original_max_position_embeddings"] = 16
_YARN = {"rope_type": "yarn", "factor": 9.0, "original_max_position_embeddings": 16}

# Each case has a class and its settings. The name before a hyphen is the family's.
if IS_PADDLEFORMERS:
    CASES = {
        "llama": ("LlamaForCausalLM", _FORMERS | {"tie_word_embeddings": True}),
        "llama-untied": ("LlamaForCausalLM", _FORMERS | {"tie_word_embeddings": False}),
        "ernie": ("Ernie4_5ForCausalLM", _FORMERS),
        "ernie-idle-keys": (
            "Ernie4_5ForCausalLM",
            _FORMERS | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        ),
        "llama-yarn": ("LlamaForCausalLM", _FORMERS | {"rope_scaling": _YARN}),
        "ernie-untied": (
            "Ernie4_5ForCausalLM",
            _FORMERS | {"tie_word_embeddings": False, "use_bias": True, "head_dim": 6},
        ),
    }
else:
    CASES = {
        "t5": ("T5ForConditionalGeneration", _T5),
        "t5-gated": (
            "T5ForConditionalGeneration",
            _T5
            | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
            | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
        ),
        "bart": ("BartForConditionalGeneration", _BART),
        "mbart": ("MBartForConditionalGeneration", _BART | {"forced_bos_token_id": 7}),
        "pegasus": ("PegasusForConditionalGeneration", _BART),
        "gpt": ("GPTForCausalLM", _GPT),
        "gpt-fused": (
            "GPTForCausalLM",
            _GPT | {"fuse_attention_qkv": True, "normalize_before": False, "scale_qk_coeff": 2.0},
        ),
        "opt": ("OPTForCausalLM", _OPT),
        "opt-gelu": ("OPTForCausalLM", _OPT | {"hidden_act": "gelu"}),
        "unimo": ("UNIMOLMHeadModel", _UNIMO),
        "unified": ("UnifiedTransformerLMHeadModel", _UNIMO),
        "unified-roles": ("UnifiedTransformerLMHeadModel", _UNIMO | {"role_type_size": 3}),
        "llama": ("LlamaForCausalLM", _LLAMA),
        "llama-idle-keys": (
            "LlamaForCausalLM",
            _LLAMA | {"hidden_act": "gelu", "attention_bias": True},
        ),
        "llama-fused-heads": ("LlamaForCausalLM", _LLAMA | _FUSED | {"num_key_value_heads": 4}),
    }
if IS_PADDLENLP_3:
    CASES |= {
        "llama-fused": (
            "LlamaForCausalLM",
            _LLAMA | _FUSED | {"tie_word_embeddings": True, "rope_scaling": _LLAMA_3},
        ),
        "llama-square": ("LlamaForCausalLM", _LLAMA | {"vocab_size": 16, "intermediate_size": 16}),
        "qwen2": ("Qwen2ForCausalLM", _LLAMA | {"use_sliding_window": True, "sliding_window": 2}),
        "qwen2-fused": ("Qwen2ForCausalLM", _LLAMA | _FUSED | {"tie_word_embeddings": True}),
        "gemma": ("GemmaForCausalLM", _LLAMA | {"head_dim": 4}),
        "gemma-untied": (
            "GemmaForCausalLM",
            _LLAMA | {"head_dim": 4, "tie_word_embeddings": False},
        ),
    }

# How `save_pretrained` is called.
if IS_PADDLEFORMERS:
    _PLAIN = {"save_checkpoint_format": ""}
    FORMS = {
        "default": {},
        "torch layout": _PLAIN,
        "pdparams": _PLAIN | {"save_to_hf": False},
        "safetensors": _PLAIN | {"save_to_hf": False, "safe_serialization": True},
    }
else:
    FORMS = {
        "default": {},
        "pdparams shards": {"max_shard_size": "5KB"},
        "safetensors": {"safe_serialization": True},
        "safetensors shards": {"safe_serialization": True, "max_shard_size": "5KB"},
    }

SEARCHES = [
    {},
    {"repetition_penalty": 1.6, "no_repeat_ngram_size": 3, "min_new_tokens": 4},
    {"num_beams": 3, "num_return_sequences": 2},
    {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 2.5, "diversity_rate": 0.2},
    {"num_beams": 2, "length_penalty": 0.0, "early_stopping": True, "repetition_penalty": 1.3},
]
ROWS = [[5, 9, 3, 12, 7, 7, 14, 6, 11, 8, 10], [8], [13, 6, 11, 5], [15, 4, 9]]


def build(case, **more):
    name, settings = CASES[case]
    kind = getattr(transformers, name)
    config = kind.config_class(**_IDS | settings | more)
    config.update({key: True for key in _FUSED if key in settings})  # Some constructors reset them.
    model, random = kind(config), np.random.default_rng(0)
    assert "fused" not in case or any("qkv_proj" in name for name in model.state_dict())
    for name, tensor in model.state_dict().items():
        is_gain = "norm" in name and name.endswith("weight") and not case.startswith("gemma")
        values = random.normal(is_gain, 0.1 if is_gain else 0.4, tensor.shape)
        tensor.set_value(values.astype(np.float32))
    model.eval()
    return model


def inputs(case, model, rows=ROWS):
    """Returns the padded batch as the family's tokenizer would."""
    width, family = max(map(len, rows)), case.partition("-")[0]
    side = slice(None) if model.config.is_encoder_decoder else slice(None, None, -1)
    ids = np.array([(row[side] + [PAD] * (width - len(row)))[side] for row in rows])
    mask = (ids != PAD).astype(np.int64)
    made = {"input_ids": ids, "attention_mask": mask}
    if not model.config.is_encoder_decoder and family != "opt":
        made["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)
    if family in ("unimo", "unified"):  # The last token starts the target, and no other sees it.
        made["token_type_ids"] = np.tile(np.arange(width) == width - 1, (len(rows), 1)).astype(int)
        made["position_ids"][:, -1] = 0
        sees = np.repeat(mask[:, None, None], width, axis=2)
        sees[:, :, :-1, -1] = 0
        made["attention_mask"] = (sees - 1).astype(np.float32) * 1e4
    if case.endswith("roles"):
        made["role_ids"] = ids % 3
    return made


def tensors(arrays):
    return {name: paddle.to_tensor(array) for name, array in arrays.items()}


def as_paddlenlp(search):
    strategy = "beam_search" if "num_beams" in search else "greedy_search"
    return {"max_length": 9, "decode_strategy": strategy, **search}


def expected(case, model, search):
    """Returns the library's ids, without their padding, and scores: both [row][hypothesis]."""
    # Rows go alone where the library counts their padding: its GPT drops the mask, and its penalty
    # takes a prompt's pad id for a token that was seen.
    penalises = "repetition_penalty" in search and not model.config.is_encoder_decoder
    batches = [[row] for row in ROWS] if case.startswith("gpt") or penalises else [ROWS]
    sequences, scores = [], []
    for rows in batches:
        ids, values = model.generate(**tensors(inputs(case, model, rows)), **as_paddlenlp(search))
        for row in ids.reshape([len(rows), -1, ids.shape[1]]).tolist():
            sequences.append([each[: each.index(EOS) + 1] if EOS in each else each for each in row])
        scores += values.reshape([len(rows), -1]).tolist()
    return sequences, scores
