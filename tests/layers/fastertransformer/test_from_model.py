"""`load_from_model` leaves out nothing that changes transformers' answer."""

import numpy as np
import pytest
import torch
import transformers

import paddle_fast as pf
from tests.support import SENTENCES
from tests.support.encoder_decoders import save_t5
from tests.support.hugging_face import expected_outputs


def weights_of(model, **options):
    options = {"use_gated_activation": model.config.is_gated_act, **options}
    sides = [(pf.FTT5EncoderWeight, model.encoder), (pf.FTT5DecodingWeight, model.decoder)]
    lists = [kind(s.config, 1, 1, weight_data_type=np.float32, **options) for kind, s in sides]
    for weights in lists:
        weights.load_from_model(model)
    return lists


def layers_of(config, encoder, decoder):
    sizes = ("lib/libth_transformer.so", config.num_heads, config.d_kv, config.d_ff, config.d_model)
    shared = {"q_scaling": config.d_kv**-0.5, "activation_type": config.feed_forward_proj}
    with pytest.warns(UserWarning, match="libth_transformer.so"):
        return pf.FTT5(
            pf.FTT5Encoder(encoder.w, *sizes, True, config.num_layers, **shared),
            pf.FTT5Decoding(
                *(decoder.w, *sizes, config.d_model, config.num_decoder_layers, 0, 1),
                config.vocab_size,
                tie_word_embeddings=config.scale_decoder_outputs,
                **shared,
            ),
        )


def assert_same_search(ours, theirs, given, beams, limit, **options):
    ids, lengths = ours(given, None, beams, limit, 1, 0.0, **options)
    search = {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": limit}
    if beams > 1:
        search |= {"early_stopping": True, "length_penalty": options.get("len_penalty", 0.0)}
    search |= {name: options[name] for name in {"repetition_penalty"} & set(options)}
    for row, mask in enumerate(given["attention_mask"]):
        source = given["input_ids"][row]
        expected, _ = expected_outputs(theirs, source[mask == 1].tolist(), **search)
        assert [ids[row, k, : lengths[row, k]].tolist() for k in range(beams)] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"num_decoder_layers": 1},
        {"own_head": True, "tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"},
    ],
    ids=str,
)
def test_load_from_model(tmp_path, settings):
    theirs = save_t5(tmp_path, **settings)
    encoder, decoder = weights_of(theirs)
    assert decoder.w[1].shape == [theirs.config.num_decoder_layers, 50, 3, 18]
    assert (encoder.w[10].shape, encoder.w[30].shape) == ([3, 32], [1, 1])
    ours = layers_of(theirs.config, encoder, decoder)
    ids = torch.tensor([[5, 9, 3, 1], [4, 1, 0, 0]])
    given = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    assert_same_search(ours, theirs, given, 1, 20, repetition_penalty=1.5)
    assert_same_search(ours, theirs, given, 4, 20, len_penalty=0.6, repetition_penalty=1.5)

    with pytest.raises(ValueError, match=r"lacks the weights encoder\.block\.0.*Dense\.wi"):
        weights_of(theirs, use_gated_activation=not theirs.config.is_gated_act)
    with pytest.raises(ValueError, match="reads no biases"):
        weights_of(theirs, t5_with_bias=True)
    with pytest.raises(TypeError, match="model is a FTT5; it must be a T5 of transformers"):
        encoder.load_from_model(ours)


def test_trained_model_in_float16():
    """Its encoder's residual stream passes 65,504."""
    name = "google/flan-t5-small"
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(name)
    texts = [f"translate English to German: {sentence}" for sentence in SENTENCES[:2]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    given = tokenizer(texts, padding=True, return_tensors="pt")
    weights = weights_of(theirs)
    for one in weights:
        one.to_half()
    assert_same_search(layers_of(theirs.config, *weights), theirs.half().float(), given, 3, 24)


def test_stacks_with_embeddings_of_their_own(tmp_path):
    theirs, ids = save_t5(tmp_path), torch.tensor([[5, 9, 3, 1]])
    for shift, stack in enumerate([theirs.encoder, theirs.decoder], 1):
        stack.embed_tokens = torch.nn.Embedding.from_pretrained(theirs.shared.weight.roll(shift, 0))
    ours = layers_of(theirs.config, *weights_of(theirs))
    assert_same_search(ours, theirs, {"input_ids": ids, "attention_mask": ids.sign()}, 2, 8)


def test_another_epsilon_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"config\.layer_norm_epsilon is 0\.01"):
        weights_of(save_t5(tmp_path, layer_norm_epsilon=0.01))
