"""Random Gemma and Llama models of awkward sizes, from transformers. Needs no Paddle."""

import json

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 67,
    "hidden_size": 42,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 8192,
}
_LATER = {"sliding_window": 4, "query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}

# By model_type. The caps are low enough to bend every score and logit.
FAMILIES = {
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {**_LATER, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**_LATER, "sliding_window_pattern": 3},
    "llama": {},
}


def randomise(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name and model.config.model_type == "llama"), 0.2)
    return model.eval()


def read(folder):
    """Only the eager attention applies Gemma 2's cap."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def save(family, folder, dtype=torch.float32, shard="1GB", **settings):
    """Writes a folder, and returns transformers' float32 model of it."""
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **settings})
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return read(folder)


def edit_config(folder, without=(), **settings):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps({**kept, **settings}))


def tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(0, SIZES["vocab_size"], (batch, length))


def logits(model, ids, positions=None):
    """Of one uncached, causal pass."""
    ids = torch.tensor(np.array(ids))
    placed = None if positions is None else torch.tensor(np.array(positions)).expand_as(ids)
    with torch.no_grad():
        mask = torch.ones_like(ids)  # Without it, a jump in the positions starts a new sample.
        return model(ids, attention_mask=mask, position_ids=placed).logits.numpy()
