"""The folders of Gemma and Llama, in each form that they come in, against transformers."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import paddle_fast as pf
from tests.support import decoders
from tests.support.decoders import assert_close, edit_config, logits, tokens

IDS = tokens(2, 21)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}


def assert_same_logits(folder, theirs):
    assert_close(pf.load(folder, "float32")(IDS), logits(theirs, IDS), 1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma", {"num_key_value_heads": 6, "head_dim": 256, "dtype": "bfloat16"}),
        ("gemma", {"attention_bias": True, "tie_word_embeddings": False, "shard": "20KB"}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gemma2", {"layer_types": ["full_attention", *["sliding_attention"] * 2]}),
        ("gemma3_text", {"attn_logit_softcapping": 1.0, "sliding_window": 1, "head_dim": 48}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
        ("llama", {"tie_word_embeddings": True, "hidden_act": "gelu", "dtype": "float16"}),
    ],
    ids=str,
)
def test_switches(tmp_path, family, settings):
    assert_same_logits(tmp_path, decoders.save(family, tmp_path, **settings))


@pytest.mark.parametrize(
    ("family", "without", "settings"),
    [
        ("llama", [], {"rope_theta": 300.0, "rope_scaling": None}),
        ("llama", [], {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama", [], {"rope_scaling": {"type": "dynamic", "factor": 3.0}}),
        ("llama", [], {"rope_scaling": {"rope_type": "llama3", **LLAMA3, **TRAINED}}),
        ("llama", [], {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **TRAINED}}),
        *(
            ("llama", [], {"rope_parameters": {"rope_type": "yarn", "factor": 9.0, **more}})
            for more in [
                {"rope_theta": 5e3, "attention_factor": 0.8, "beta_fast": 99.0, "truncate": False},
                {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_slow": 4.0},
            ]
        ),
        ("gemma", ["tie_word_embeddings"], {"hidden_act": "gelu", "hidden_activation": None}),
        ("gemma2", ["layer_types", "attn_logit_softcapping", "final_logit_softcapping"], {}),
        ("gemma2", ["query_pre_attn_scalar", "sliding_window"], {"rope_theta": 50.0}),
        ("gemma3_text", ["layer_types"], {"sliding_window_pattern": 2}),
        (
            "gemma3_text",
            [],
            {
                "rope_theta": 700.0,
                "rope_local_base_freq": 30.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
    ],
    ids=str,
)
def test_rotary_scalings_and_older_configurations(tmp_path, family, without, settings):
    decoders.save(family, tmp_path)
    edit_config(tmp_path, ["rope_parameters", *without], **settings)
    assert_same_logits(tmp_path, decoders.read(tmp_path))


def test_llama_without_head_sizes_and_with_stored_frequencies(tmp_path):
    theirs = decoders.save("llama", tmp_path, hidden_size=60, num_key_value_heads=6)
    edit_config(tmp_path, ["head_dim", "num_key_value_heads"])
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(5)}
    safetensors.torch.save_file(theirs.state_dict() | extra, tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, theirs)


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_head_that_is_stored_too(tmp_path, change):
    state = decoders.save("gemma", tmp_path).state_dict()
    state["lm_head.weight"] = state["lm_head.weight"] * (1 + change)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, decoders.read(tmp_path))


def test_the_text_of_a_gemma_3_that_also_sees(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config={**decoders.SIZES, **decoders.FAMILIES["gemma3_text"]},
        vision_config={**vision, "num_attention_heads": 1, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    config.text_config.final_logit_softcapping = None
    theirs = decoders.randomise(transformers.Gemma3ForConditionalGeneration(config))
    theirs.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, theirs)


@pytest.mark.parametrize("file", ["model.safetensors", "torchtune_model_0.pt"])
def test_torchtune_names(tmp_path, file):
    theirs = decoders.save("gemma", tmp_path, num_key_value_heads=2)
    state = {
        "tok_embeddings.weight": theirs.model.embed_tokens.weight,
        "norm.scale": theirs.model.norm.weight,
    }

    def paired(weight):
        """Within a head of 10, row j goes to 2j and row j + 5 to 2j + 1."""
        order = [0, 5, 1, 6, 2, 7, 3, 8, 4, 9]
        return weight[[head + j for head in range(0, len(weight), 10) for j in order]]

    for i, layer in enumerate(theirs.model.layers):
        own = {
            "attn.q_proj.weight": paired(layer.self_attn.q_proj.weight),
            "attn.k_proj.weight": paired(layer.self_attn.k_proj.weight),
            "attn.v_proj.weight": layer.self_attn.v_proj.weight,
            "attn.output_proj.weight": layer.self_attn.o_proj.weight,
            "mlp.w1.weight": layer.mlp.gate_proj.weight,
            "mlp.w2.weight": layer.mlp.down_proj.weight,
            "mlp.w3.weight": layer.mlp.up_proj.weight,
            "sa_norm.scale": layer.input_layernorm.weight,
            "mlp_norm.scale": layer.post_attention_layernorm.weight,
        }
        state |= {f"layers.{i}.{name}": weight for name, weight in own.items()}
    (tmp_path / "model.safetensors").unlink()
    write = torch.save if file.endswith(".pt") else safetensors.torch.save_file
    write({name: weight.detach() for name, weight in state.items()}, tmp_path / file)
    assert_same_logits(tmp_path, theirs)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "rope_type .* is 'longrope'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks the setting 'factor'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor .* above 0"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling .* must be a mapping"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor .* is 0.5"),
        ("llama", {"num_key_value_heads": 4}, "is 4; it must divide num_attention_heads, 6"),
        ("llama", {"num_hidden_layers": 2}, "has no use for the weights model.layers.2"),
        ("llama", {"mlp_bias": True}, "lacks the weights model.layers.0.mlp.down_proj.bias"),
        ("gemma", {"head_dim": 9}, "is 9; rotary positions need it even"),
        ("gemma", {"tie_word_embeddings": False}, "lacks the weights lm_head.weight"),
        ("gemma2", {"layer_types": ["full_attention"]}, "1 entries; .* each of 3 layers"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 3}, "is 'chunked_attention'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, family, settings, message):
    decoders.save(family, tmp_path)
    edit_config(tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        pf.load(tmp_path)


def test_a_trained_llama_over_a_long_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = " ".join(f"{n} and {n} make {2 * n}." for n in range(20))
    ids = np.array([transformers.AutoTokenizer.from_pretrained(name).encode(text)])
    ours, expected = pf.load(name, device="cpu"), logits(decoders.read(name), ids)
    ours.setup_caches(1)
    for places in np.split(np.arange(ids.size), [ids.size - 3, ids.size - 2, ids.size - 1]):
        assert_close(ours(ids[:, places], input_pos=places), expected[:, places], 1e-3)
