"""Our layers beside PaddleX, and the samples against it. `make test-paddlex` installs it."""

import json
import re
import sys

import numpy as np
import paddle
import pytest
from paddlex.inference.models.formula_recognition.modeling import PPFormulaNet
from safetensors.numpy import save_file

import paddle_fast as pf
from samples import ocr_decoder
from tests.support import SAMPLES, processes, stacks

TEXT = {"vocab_size": 90, "d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 48}
VISION = {"hidden_size": 24, "num_hidden_layers": 1, "mlp_dim": 16, "image_size": 128}


def run(*arguments):
    script = SAMPLES / "formula_decoder.py"
    return processes.run(sys.executable, script, "--turns", 1, *arguments).stdout


def assert_same_tokens(printed, count):
    assert f"decoder: {count} tokens" in printed
    assert re.findall(r"(\w+): .*x; same tokens: True", printed) == ["float32", "float16"]


def test_random_weights_at_the_real_size():
    printed = run("--steps", 4)
    assert "The weights are random" in printed
    assert_same_tokens(printed, 4)


def test_a_folder(tmp_path):
    settings = {"model_type": "pp_formulanet", "text_config": TEXT, "vision_config": VISION}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    model = stacks.randomise(PPFormulaNet(PPFormulaNet.config_class(**settings)), 0)
    transposed = model.get_transpose_weight_keys()
    stored = {
        name: np.ascontiguousarray(value.numpy().T if name in transposed else value.numpy())
        for name, value in model.get_hf_state_dict().items()
    }
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    pixels = np.random.default_rng(0).normal(size=(1, 1, 128, 128)).astype("float32")
    np.save(tmp_path / "pixels.npy", pixels)
    model.config.text_config.max_position_embeddings = 21
    count = model([paddle.to_tensor(pixels)])[0].shape[1]
    printed = run("--folder", tmp_path, "--pixels", tmp_path / "pixels.npy", "--steps", 20)
    assert "random" not in printed
    assert_same_tokens(printed, count)


def test_the_ocr_sample_with_a_folder_and_inputs(tmp_path):
    """Its weights are large, so that a wrong position changes the tokens."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "rope_theta": 10}
    vision = {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1}
    settings = ocr_decoder.SETTINGS | sizes | {"vision_config": vision | {"num_attention_heads": 2}}
    ocr_decoder.save_random_model(tmp_path, settings, spread=0.2)
    config = ocr_decoder.PaddleOCRVLForConditionalGeneration.config_class(**settings)
    np.savez(tmp_path / "inputs.npz", **ocr_decoder.noise_inputs(config, 4, 8))
    arguments = ["--folder", tmp_path, "--inputs", tmp_path / "inputs.npz", "--steps", 12]
    printed = processes.run(sys.executable, ocr_decoder.__file__, "--turns", 1, *arguments).stdout
    assert "random" not in printed
    assert re.search(r"12 tokens after 19 .*\nbfloat16: .*x; same tokens: True", printed)


@pytest.mark.filterwarnings("error:.*runs Paddle's own layers")
def test_the_swap_after_paddlex_has_replaced_paddles_forward():
    plain, rng = stacks.decoder(), np.random.default_rng(0)
    tgt, memory = stacks.normal(rng, 2, 1, 24), stacks.normal(rng, 2, 5, 24)
    found, expected = (
        stack(tgt, memory, cache=stack.gen_cache(memory), return_dict=True)
        for stack in (pf.accelerate(plain), plain)
    )
    assert type(found) is type(expected)
    stacks.assert_close(found.to_tuple(), expected.to_tuple())
