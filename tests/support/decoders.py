"""Random models of Llama and its kin, of awkward sizes, from transformers. Needs no Paddle."""

import json

import numpy as np
import pytest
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

# The keys are model types. The soft caps are low enough to change every score and logit.
FAMILIES = {
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {**_LATER, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**_LATER, "sliding_window_pattern": 3},
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": {"attention_bias": True, "tie_word_embeddings": True},
    "ernie4_5": {"use_bias": True},
}


def randomise(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name and "gemma" not in model.config.model_type), 0.2)
    return model.eval()


def read(folder):
    """Loads transformers' model with eager attention, since no other applies Gemma 2's cap."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def save(family, folder, dtype="float32", shard="1GB", **settings):
    """Writes a folder, and returns transformers' float32 model of it."""
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **settings})
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return read(folder)


def save_gpt2(folder, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 67, "n_embd": 42, "n_layer": 3, "n_head": 6, "n_positions": 64}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, **settings)
    model = transformers.GPT2LMHeadModel(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("ln_" in name and name.endswith("weight")), 0.2)
    model.save_pretrained(folder)
    return read(folder)


def edit_config(folder, without=(), file="config.json", **settings):
    path = folder / file
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps({**kept, **settings}))


def tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(0, SIZES["vocab_size"], (batch, length))


def logits(model, ids, positions=None):
    """Returns the logits of one causal pass without a cache."""
    ids = torch.tensor(np.array(ids))
    placed = None if positions is None else torch.tensor(np.array(positions)).expand_as(ids)
    with torch.no_grad():
        mask = torch.ones_like(ids)  # Without a mask, a jump in the positions starts a new sample.
        return model(ids, attention_mask=mask, position_ids=placed).logits.numpy()


def assert_close(ours, expected, tolerance=3e-5):
    ours = np.asarray(ours)
    assert (ours.shape, ours.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(ours, expected, atol=tolerance, rtol=0)


def packed(lengths):
    """Returns the mask and the positions of samples that are packed end to end in one row."""
    sample = np.repeat(np.arange(len(lengths)), lengths)
    return np.tril(sample[:, None] == sample), np.concatenate([np.arange(n) for n in lengths])


def check_own_loop(ours, theirs, batch):
    """Compares the logits of uncached, packed and cached calls, also beyond the window."""
    ids = tokens(batch, 11)
    assert_close(ours(ids), logits(theirs, ids))

    cuts = [[6, 4, 1], [2, 9], [1, 3, 7]][:batch]
    masks, positions = map(np.stack, zip(*map(packed, cuts), strict=True))
    together = np.asarray(ours(ids, mask=masks, input_pos=positions))
    for row, lengths, ours_of_row in zip(ids, cuts, together, strict=True):
        alone = [logits(theirs, [part])[0] for part in np.split(row, np.cumsum(lengths)[:-1])]
        assert_close(ours_of_row, np.concatenate(alone))
    for other_rank in (masks[0], masks[:, None], masks[None, None]):
        with pytest.raises(ValueError, match=rf"mask has the shape .* \[{batch}, 11, 11\]"):
            ours(ids, mask=other_rank)

    ours.setup_caches(batch, max_seq_len=13)
    for ids, prompt in [(tokens(batch, 11), 3), (tokens(batch, 12, seed=1), 9)]:
        expected = logits(theirs, ids)
        for places in [np.arange(prompt), *np.arange(prompt, ids.shape[1])[:, None]]:
            assert_close(ours(ids[:, places], input_pos=places), expected[:, places])
        ours.reset_caches()
