"""Random models of T5, BART and their kin, of awkward sizes, from transformers."""

import torch
import transformers

T5_SOURCES = [[5, 9, 3, 1], [1], [7] * 3 + [0] + list(range(2, 30)) * 5]
_T5_SIZES = {"vocab_size": 37, "d_model": 50, "d_kv": 6, "d_ff": 70, "num_heads": 3}
_T5_SIZES |= {"num_layers": 2, "decoder_start_token_id": 0}
SWITCH = {"family": "SwitchTransformers", "num_experts": 4, "expert_capacity": 2}
_BART_SIZES = {
    "vocab_size": 37,
    "d_model": 30,
    "max_position_embeddings": 40,
    **{"encoder_layers": 1, "encoder_attention_heads": 5, "encoder_ffn_dim": 70},
    **{"decoder_layers": 2, "decoder_attention_heads": 3, "decoder_ffn_dim": 45},
}
BART_CLASSES = {
    "bart": transformers.BartForConditionalGeneration,
    "marian": transformers.MarianMTModel,
    "mbart": transformers.MBartForConditionalGeneration,
    "pegasus": transformers.PegasusForConditionalGeneration,
    "m2m_100": transformers.M2M100ForConditionalGeneration,
}


def save_t5(folder, own_head=False, dtype=torch.float32, family="T5", **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**_T5_SIZES | settings)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("layer_norm" in name), 0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    return model.float()


def save_bart(folder, family, **settings):
    """Writes a model with generation settings like those of the published ones."""
    torch.manual_seed(0)
    settings = {**_BART_SIZES, **settings}
    last = min(settings["vocab_size"], settings.get("decoder_vocab_size", 999)) - 1
    if family == "marian":
        ids = {"pad_token_id": last, "decoder_start_token_id": last, "eos_token_id": 0}
        shipped = {"bad_words_ids": [[last]], "forced_eos_token_id": 0, "renormalize_logits": True}
        settings = {"activation_function": "swish", "scale_embedding": True, **ids, **settings}
    else:
        settings = {"decoder_start_token_id": 2, "scale_embedding": family != "bart", **settings}
        shipped = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "min_length": 9}
        shipped |= {"no_repeat_ngram_size": 3, "length_penalty": 2.0, "early_stopping": True}
    if family == "m2m_100":  # A trained one never makes its pad id, which would have no position.
        shipped["suppress_tokens"] = [settings.get("pad_token_id", 1)]
    model = BART_CLASSES[family](BART_CLASSES[family].config_class(**settings)).eval()
    with torch.no_grad():
        if family != "m2m_100":
            model.final_logits_bias.normal_()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.normal_(float("norm" in name and name.endswith("weight")), 0.2)
    model.generation_config.update(num_beams=4, max_length=40, **shipped)
    model.save_pretrained(folder)
    return model
