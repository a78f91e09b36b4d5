"""The trained decoder of Whisper, on Paddle's layers and FasterGenerator, against transformers."""

import copy

import numpy as np
import paddle
import pytest
import torch
from paddle import nn
from transformers import GenerationConfig, GenerationMixin, WhisperForConditionalGeneration

import paddle_fast as pf

START, END = 50258, 50257

NAMES = {
    "self_attn_layer_norm": "norm1",
    "encoder_attn_layer_norm": "norm2",
    "final_layer_norm": "norm3",
    "encoder_attn": "cross_attn",
    "fc1": "linear1",
    "fc2": "linear2",
    "layer_norm": "norm",
}


@pytest.fixture(scope="module")
def whisper():
    return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()


@pytest.fixture(scope="module")
def search(whisper):
    layer = nn.TransformerDecoderLayer(384, 6, 1536, activation="gelu", normalize_before=True)
    decoder, state = nn.TransformerDecoder(layer, 4, nn.LayerNorm(384)), {}
    for name, value in whisper.model.decoder.state_dict().items():
        ours = ".".join(NAMES.get(part, part) for part in name.split("."))
        state[ours] = value.numpy().T if name.startswith("layers") else value.numpy()
    words, positions = (state.pop(f"embed_{n}.weight") for n in ("tokens", "positions"))
    for each in decoder.layers:
        each.self_attn.k_proj.bias = each.cross_attn.k_proj.bias = None
    assert decoder.set_state_dict(state) == ([], [])
    words, positions = paddle.to_tensor(words), paddle.to_tensor(positions)
    return pf.FasterGenerator(decoder, words, words, positions, START, END)


@pytest.fixture(scope="module")
def encoded(whisper):
    """Two spectrograms of changing sounds, in which the model hears words of its own."""
    sounds = np.random.default_rng(0).normal(size=(2, 10, 150)).repeat(8, 1).repeat(20, 2)
    with torch.no_grad():
        return whisper.model.encoder(torch.tensor(0.5 * sounds, dtype=torch.float32))


@pytest.mark.parametrize(("beams", "ngram"), [(1, 0), (1, 2), (3, 2)])
def test_gives_the_ids_of_transformers(whisper, search, encoded, beams, ngram):
    options = {"min_new_tokens": 12, "max_new_tokens": 16}
    options |= {"num_beams": beams, "no_repeat_ngram_size": ngram}
    # Whisper's own generate, and its stored settings, add rules for timestamps and banned tokens.
    whisper.generation_config = GenerationConfig(decoder_start_token_id=START)
    expected = GenerationMixin.generate(
        whisper, encoder_outputs=copy.copy(encoded), eos_token_id=END, pad_token_id=END, **options
    ).tolist()
    found = search.generate(encoded.last_hidden_state.numpy(), **options).sequences
    for (ids,), row in zip(found, expected, strict=True):
        assert [START, *ids] + [END] * (len(row) - 1 - len(ids)) == row
